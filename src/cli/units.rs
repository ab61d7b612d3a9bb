//! Numbers as people read and type them.

pub use ringfold::raw::parse_bytes as bytes;

/// A number of bytes, for people.
pub fn size(bytes: usize) -> String {
    let power = bytes.max(1).ilog(1024).min(5);
    let count = format!("{:.2}", bytes as f64 / 1024_f64.powi(power as i32));
    format!(
        "{} {}",
        count.trim_end_matches('0').trim_end_matches('.'),
        ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize]
    )
}

/// A number of seconds, for people, to three digits.
pub fn duration(seconds: f64) -> String {
    let mut units = [(1.0, "s"), (1e-3, "ms")].into_iter();
    let (scale, unit) = units
        .find(|&(scale, _)| seconds >= scale)
        .unwrap_or((1e-6, "µs"));
    let count = seconds / scale;
    format!(
        "{count:.*} {unit}",
        usize::from(count < 100.0) + usize::from(count < 10.0)
    )
}

/// A count with its noun, such as `1 rank` or `3 processes`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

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
