//! Element types, operators and their arithmetic.

mod kind;

pub use kind::{ElementType, Form, Format, Operator};
