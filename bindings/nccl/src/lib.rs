//! Ringfold behind NCCL's C interface: `libnccl.so.2`. See `docs/nccl.md`.
//!
//! The exported functions trust their callers as any C library does: a pointer is null or points to what
//! `include/nccl.h` says. Where a reference or an `Option` of one can say that, it is the parameter's type.

#![allow(non_snake_case, clippy::too_many_arguments)]

/// Exports each function under its name and, for profilers, under that name after a `p`. The body yields a
/// [`status::Outcome`], which becomes a result code. So does a panic.
macro_rules! api {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        raw_api!(
            $(#[$doc])*
            fn $name($($argument: $type),*) -> $crate::status::Code {
                $crate::status::answer(stringify!($name), || $body)
            }
        );
    )*};
}

/// [`api`] for functions that return something else, and cannot panic.
macro_rules! raw_api {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        const _: () = {
            #[inline]
            fn body($($argument: $type),*) -> $result $body

            $(#[$doc])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                body($($argument),*)
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin($($argument: $type),*) -> $result {
                body($($argument),*)
            }
        };
    )*};
}

mod abi;
mod call;
mod collectives;
mod create_operators;
mod exit;
mod gpu;
mod group;
mod handle;
mod init;
mod lifecycle;
mod loader;
mod log;
mod operators;
mod queries;
mod regroup;
mod settings;
mod status;
mod uneven;
mod unsupported;
