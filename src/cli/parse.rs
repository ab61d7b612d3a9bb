//! Numbers as people type them.

pub use ringfold::raw::parse_bytes as bytes;

/// Parses a whole number from `MIN` to `MAX`.
pub fn number<const MIN: usize, const MAX: usize>(text: &str) -> Result<usize, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (MIN..=MAX).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, size) in [
            ("0", 0),
            ("8B", 8),
            (" 64k\r\n", 65536),
            ("1.5 MiB", 3 << 19),
            ("1_000", 1000),
            ("2GB", 2 << 30),
        ] {
            assert_eq!(bytes(text), Ok(size), "{text}");
        }
        for text in ["", "M", "-1", "1e3", "1,5M", "4 pages", "2T"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
