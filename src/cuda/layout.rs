//! The constants and records that the kernels share with Rust, and the kernels' source.
//!
//! `build.rs` declares and documents them.

include!(concat!(env!("OUT_DIR"), "/layout.rs"));

const _: () = assert!(SLOTS == crate::plan::QUEUE_DEPTH);
const _: () = assert!(size_of::<Launch>() <= 4096 && size_of::<Upload>() <= 4096);
const _: () = assert!(MAILBOXES_OFFSET + SLOTS * MAILBOX_BYTES <= SHORT_OFFSET);
