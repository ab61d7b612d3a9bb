//! What the timing loop needs of a library.

#[cfg_attr(not(feature = "cuda"), path = "no_c_entry.rs")]
mod c_entry;
mod interface;
pub mod nccl;
mod nccl_api;
pub mod ours;

pub use interface::{Library, Offer};
