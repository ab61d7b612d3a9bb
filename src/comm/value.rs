//! Values that serde can serialise, as bytes in postcard's format.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::types::names::fnv1a;

/// What the calls on values take: anything that serde can write, and read back without a description of
/// its shape (so no `untagged` or `flatten`).
///
/// A value may take up to [`Config::message_limit`](crate::Config) bytes. If one is longer or cannot be
/// serialised, that is an error which leaves the communicator usable. Its type must have the same name on
/// every rank.
pub trait Value: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Value for T {}

/// The name of a type without its modules, which may differ between programs that share the type.
pub(super) fn type_name<T>() -> impl Iterator<Item = &'static str> {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let parts = std::any::type_name::<T>().split_inclusive("::");
    parts.map(move |part| match part.strip_suffix("::") {
        Some(ends_in_module) => ends_in_module.trim_end_matches(is_in_name),
        None => part,
    })
}

fn type_hash<T>() -> [u8; 8] {
    fnv1a(type_name::<T>().flat_map(str::bytes)).to_le_bytes()
}

/// `None` unless the bytes hold exactly one `T`.
pub(super) fn decode<T: Value>(bytes: &[u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Some(value),
        _ => None,
    }
}

/// postcard's bytes do not say what type they are, so a message begins with a hash of the type's name.
pub(super) fn encode_with_type<T: Value>(value: &T) -> postcard::Result<Vec<u8>> {
    postcard::to_extend(value, type_hash::<T>().to_vec())
}

pub(super) fn decode_with_type<T: Value>(bytes: &[u8]) -> Option<T> {
    decode(bytes.strip_prefix(&type_hash::<T>())?)
}
