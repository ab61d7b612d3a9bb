//! The C functions.

mod collectives;
mod groups;
mod init;
mod lifecycle;
mod memory;
mod operators;
mod queries;
mod regroup;
mod uneven;
mod unsupported;

pub use collectives::*;
pub use groups::*;
pub use init::*;
pub use lifecycle::*;
pub use memory::*;
pub use operators::*;
pub use queries::*;
pub use regroup::*;
pub use uneven::*;
pub use unsupported::*;
