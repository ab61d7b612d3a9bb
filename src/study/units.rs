//! Numbers as people read them.

/// A number of bytes, such as `1.5 MiB`.
pub fn size(bytes: usize) -> String {
    let power = bytes.max(1).ilog(1024).min(5);
    let count = format!("{:.2}", bytes as f64 / 1024_f64.powi(power as i32));
    format!(
        "{} {}",
        count.trim_end_matches('0').trim_end_matches('.'),
        ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize]
    )
}

/// A number of seconds, to three digits, such as `12.5 µs`.
pub fn duration(seconds: f64) -> String {
    let (count, unit) = match seconds {
        1.0.. => (seconds, "s"),
        1e-3.. => (seconds * 1e3, "ms"),
        _ => (seconds * 1e6, "µs"),
    };
    let decimals = usize::from(count < 100.0) + usize::from(count < 10.0);
    format!("{count:.decimals$} {unit}")
}

/// A count with its noun, such as `1 rank` or `3 processes`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') || noun.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}
