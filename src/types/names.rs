//! Words as people type them: enums whose variants have a name and a code for the wire, and sizes.

/// Declares a fieldless enum with `ALL`, `name`, `Display`, a forgiving `FromStr` and `from_code`.
/// A variant's position is its code on the wire, so new variants go last.
macro_rules! named_enum {
    ($(#[$doc:meta])* $enum:ident, $what:literal { $($(#[$vdoc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum $enum { $($(#[$vdoc])* $variant,)* }

        impl $enum {
            /// Every variant.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The name used in messages, settings and on the command line.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(crate) fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $enum {
            type Err = crate::types::error::Error;

            fn from_str(text: &str) -> crate::types::error::Result<Self> {
                crate::types::names::position(text, $what, &[$($name,)*]).map(|at| Self::ALL[at])
            }
        }
    };
}
pub(crate) use named_enum;

/// Finds `text` among `names`, whatever its case, spaces, hyphens and underscores.
pub(crate) fn position(
    text: &str,
    what: &str,
    names: &[&str],
) -> crate::types::error::Result<usize> {
    let plain = |word: &str| word.trim().replace(['-', '_', ' '], "").to_lowercase();
    names
        .iter()
        .position(|name| plain(name) == plain(text))
        .ok_or_else(|| {
            crate::types::error::Error::Invalid(format!(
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
