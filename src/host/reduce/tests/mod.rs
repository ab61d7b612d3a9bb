//! Every type and operator, with each set of instructions that this CPU has, against a scalar reference.

mod builtin;
mod custom;
mod machine;
#[path = "../../../../tests/common/reference.rs"]
mod reference;
mod trial;
