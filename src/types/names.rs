//! Parses names and sizes as people type them, and hashes names.

use super::call::{Algorithm, Collective, Composite, Memory};
use super::element::{ElementType, Operator};
use super::error::{Error, Result};

macro_rules! parse_by_name {
    ($($enum:ident: $what:literal,)*) => {$(
        impl std::str::FromStr for $enum {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let names = Vec::from_iter(Self::ALL.iter().map(|variant| variant.name()));
                position(text, $what, &names).map(|at| Self::ALL[at])
            }
        }
    )*};
}

parse_by_name! {
    Algorithm: "an algorithm",
    Collective: "a collective",
    Composite: "a composite call",
    ElementType: "an element type",
    Memory: "a kind of memory",
    Operator: "an operator",
}

/// Finds `text` among `names`, whatever its case, spaces, hyphens and underscores.
pub(crate) fn position(text: &str, what: &str, names: &[&str]) -> Result<usize> {
    let plain = |word: &str| word.trim().replace(['-', '_', ' '], "").to_lowercase();
    names
        .iter()
        .position(|name| plain(name) == plain(text))
        .ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not {what}; choose from {}",
                names.join(", ")
            ))
        })
}

/// Parses a size such as `4096`, `64k`, `1.5 MiB` or `1GB`. Units are powers of 1024, as in nccl-tests.
pub fn bytes(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let scale = match unit.trim() {
        "" | "b" => Some(1_u64),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    };
    match digits
        .parse::<f64>()
        .ok()
        .zip(scale)
        .map(|(count, scale)| count * scale as f64)
    {
        Some(total) if total <= (1_u64 << 40) as f64 => Ok(total as usize),
        Some(_) => Err("the largest size is 1T".into()),
        None => Err("expected a size such as 4096, 64K or 1.5GiB".into()),
    }
}

/// The FNV-1a hash of a name or a text. It is the same on every machine.
pub(crate) fn fnv1a(bytes: impl Iterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.fold(0xcbf2_9ce4_8422_2325, step)
}
