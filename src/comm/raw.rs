//! What bindings to other languages need: buffers and reductions whose types are known only at run time.
//!
//! A Rust program rarely needs these. It passes typed buffers and reducers, which the compiler checks.

pub use super::buffer::{Buffers, Untyped};
pub use super::joining::JoinMonitor;
pub use super::pending::wait_any_until;
pub use crate::bootstrap::config::check_variable_names;
pub use crate::types::element::{
    CustomReduction, ElementType, Factor, FactorValue, Format, HostFunction, Reduction,
};
pub use crate::types::names::bytes as parse_bytes;

pub mod host {
    //! What this host offers, as `ringfold doctor` reports it.
    pub use crate::comm::inspect::{
        advertised_addresses, allowed_cpus, host_name, instruction_sets, try_shared_memory,
    };
}

pub mod timeline {
    //! What a reader of the files that [`Config::trace`](crate::Config::trace) writes has to know.
    pub use crate::timeline::{ALL_RANKS_NEEDED, FILE_SUFFIX};
}

#[cfg(feature = "cli")]
pub mod process {
    //! What a launcher needs from the operating system.
    pub use crate::os::process_group::{ProcessGroup, describe_exit, owns_terminal};
}
