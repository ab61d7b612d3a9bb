//! NCCL's C interface, on Ringfold's public API. `bindings/nccl` exports these functions as `libnccl.so.2`,
//! and `ringfold bench --against` calls them, so that it enters Ringfold as it enters NCCL.
//!
//! The functions trust their callers as any C library does: a pointer is null or points to what `nccl.h`
//! says. Where a reference or an `Option` of one can express that, it is the parameter's type.
//!
//! The crate that holds this module defines the macro `c_function`, which decides whether names are exported.

#![allow(non_snake_case, clippy::too_many_arguments)]

/// Declares C functions whose bodies yield an [`Outcome`](status::Outcome). That becomes a result code, and
/// so does a panic.
macro_rules! api {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        c_function!(
            $(#[$doc])*
            fn $name($($argument: $type),*) -> $crate::nccl::status::Code {
                $crate::nccl::status::answer(stringify!($name), || $body)
            }
        );
    )*};
}

mod abi;
mod call;
mod exit;
pub mod exports;
mod gpu;
mod group;
pub mod handle;
mod loader;
mod operators;
mod settings;
mod status;
mod turns;
