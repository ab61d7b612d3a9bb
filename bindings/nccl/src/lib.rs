//! Ringfold behind NCCL's C interface: `libnccl.so.2`. See `docs/nccl.md`.
//!
//! The functions are in `src/nccl/` of the main crate, because `ringfold bench` calls them too. This crate
//! compiles them against Ringfold's public API, and exports them.

/// Exports a function under its name and, for profilers, under that name after a `p`.
macro_rules! c_function {
    ($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result $body

        // The twin has a body of its own, so that it does not call a profiler's replacement of the first.
        const _: () = {
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin($($argument: $type),*) -> $result $body
        };
    };
}

#[doc(hidden)]
#[path = "../../../src/nccl/mod.rs"]
pub mod nccl;
