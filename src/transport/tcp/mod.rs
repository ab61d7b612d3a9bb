//! Links over TCP, between ranks that share no memory.
//!
//! From the top down: a [`link`] carries messages over a [`stream`], which cuts its bytes into
//! [`record`]s, protects them with a [`cipher`] or a checksum, and writes them to a [`socket_set`].

mod cipher;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzzing;
mod helpers;
pub(crate) mod link;
pub(crate) mod record;
mod socket_set;
pub(crate) mod stream;
#[cfg(test)]
pub(super) mod tests;
