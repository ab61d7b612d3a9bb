//! Enums whose variants have a name for people and a code for the wire.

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
            type Err = crate::error::Error;

            fn from_str(text: &str) -> crate::error::Result<Self> {
                crate::names::position(text, $what, &[$($name,)*]).map(|at| Self::ALL[at])
            }
        }
    };
}
pub(crate) use named_enum;

/// Finds `text` among `names`, whatever its case, spaces, hyphens and underscores.
pub(crate) fn position(text: &str, what: &str, names: &[&str]) -> crate::error::Result<usize> {
    let plain = |word: &str| word.trim().replace(['-', '_', ' '], "").to_lowercase();
    names.iter().position(|name| plain(name) == plain(text)).ok_or_else(|| {
        crate::error::Error::Invalid(format!("{text:?} is not {what}; choose from {}", names.join(", ")))
    })
}
