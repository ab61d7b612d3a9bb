//! Reads the text of a configuration file, such as `~/.nccl.conf`.

/// One `NAME=value` line.
#[derive(Debug, PartialEq, Eq)]
pub struct Assignment {
    /// The line's number, from 1.
    pub line: usize,
    pub name: String,
    pub value: String,
}

/// A line that is not an assignment.
#[derive(Debug, PartialEq, Eq)]
pub struct BadLine {
    pub line: usize,
    pub problem: &'static str,
    /// Whether it seems meant to set something, so that going on without it would be wrong.
    pub names_a_variable: bool,
}

/// The lines that are neither blank nor comments. The text is UTF-8, or UTF-16 with a byte order mark.
pub fn parse(bytes: &[u8]) -> Vec<Result<Assignment, BadLine>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim));
    let meant = lines.filter(|(_, text)| !text.is_empty() && !text.starts_with(['#', ';']));
    let parse_line = |(line, text): (usize, &str)| match assignment(text) {
        Ok((name, value)) => Ok(Assignment {
            line,
            name: name.to_uppercase(),
            value: value.into(),
        }),
        Err(problem) => Err(BadLine {
            line,
            problem,
            names_a_variable: names_a_variable(text),
        }),
    };
    meant.map(parse_line).collect()
}

fn names_a_variable(text: &str) -> bool {
    let text = text.replace('\0', "").to_uppercase();
    text.contains("NCCL_") || text.contains("RINGFOLD_")
}

/// Reads a line as a shell would, except that it allows spaces around `=` and within the value.
fn assignment(text: &str) -> Result<(&str, &str), &'static str> {
    if text.contains('\0') {
        return Err("it has zero bytes; save the file as UTF-8");
    }
    const EXPECTED: &str = "expected NAME=value";
    let (left, right) = text.split_once('=').ok_or(EXPECTED)?;
    let name = match Vec::from_iter(left.split_whitespace())[..] {
        [name] => name,
        [keyword, name] if keyword.eq_ignore_ascii_case("export") => name,
        _ => return Err(EXPECTED),
    };
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(EXPECTED);
    }
    Ok((name, value(right)?))
}

fn value(text: &str) -> Result<&str, &'static str> {
    if let Some(quote) = text
        .trim_start()
        .chars()
        .next()
        .filter(|c| "\"'".contains(*c))
    {
        let quoted = text.trim_start()[1..].split_once(quote);
        let (value, rest) = quoted.ok_or("a quote is not closed")?;
        let rest = rest.trim_start_matches([' ', '\t', ';']);
        return match rest.is_empty() || rest.starts_with('#') {
            true => Ok(value),
            false => Err("there is text after the closing quote"),
        };
    }
    let value = match text.split_once('#') {
        None => text,
        Some((value, _)) if value.ends_with(char::is_whitespace) => value,
        Some(_) => {
            return Err("put a space before a comment's #, or quotes around a value with one");
        }
    };
    if value.contains(['“', '”', '‘', '’']) {
        return Err("it has typographic quotes; use plain ones");
    }
    let mut later_words = value.split([' ', '\t', ';', ',']).skip(1);
    if later_words.any(|word| names_a_variable(word) && word.contains('=')) {
        return Err("give each variable a line of its own");
    }
    Ok(value.trim().trim_end_matches(';'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_is_read_as_people_write_it() {
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for text in [
            "\u{feff}# NCCL_DEBUG=INFO\r\n nccl_socket_ifname = ^=lo\r\n".into(),
            "\nexport NCCL_SOCKET_IFNAME=^=lo".into(),
            "\rNCCL_SOCKET_IFNAME=^=lo\t# not loopback\r".into(),
            "\nexport  NCCL_SOCKET_IFNAME=\"^=lo\"; # quoted".into(),
            "\nNCCL_SOCKET_IFNAME='^=lo'".into(),
            utf16("\u{feff}\r\nNCCL_SOCKET_IFNAME=^=lo\r\n"),
        ] {
            let expected = Assignment {
                line: 2,
                name: "NCCL_SOCKET_IFNAME".into(),
                value: "^=lo".into(),
            };
            assert_eq!(parse(&text), [Ok(expected)], "{text:?}");
        }
        assert_eq!(
            assignment("RINGFOLD_TOKEN='a #b'"),
            Ok(("RINGFOLD_TOKEN", "a #b"))
        );
    }

    #[test]
    fn a_line_that_could_be_misread_is_refused() {
        for (text, problem) in [
            ("NCCL_SOCKET_IFNAME eth0", "NAME=value"),
            ("NCCL_SOCKET_IFNAME: =eth0", "NAME=value"),
            ("set NCCL_SOCKET_IFNAME=eth0", "NAME=value"),
            ("NCCL_SOCKET_IFNAME=^lo#comment", "space before"),
            ("NCCL_SOCKET_IFNAME=\"eth0", "not closed"),
            ("NCCL_SOCKET_IFNAME=“^lo”", "typographic"),
            ("export NCCL_DEBUG=INFO NCCL_ALGO=Ring", "its own"),
            ("N\0C\0C\0L\0_\0A\0=\0x\0", "UTF-8"),
        ] {
            let bad = parse(text.as_bytes()).remove(0).unwrap_err();
            assert!(
                bad.names_a_variable && bad.problem.contains(problem),
                "{text}"
            );
        }
        assert!(!parse(b"[network]").remove(0).unwrap_err().names_a_variable);
    }
}
