//! The text of `nccl.conf`, and the values in it. The parsers are private to the C library, so they are included.

#![no_main]

#[path = "../../src/nccl/settings/algorithms.rs"]
mod algorithms;
#[path = "../../src/nccl/settings/file.rs"]
mod file;

use file::Assignment;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for Assignment { name, value, .. } in file::parse(bytes).into_iter().flatten() {
        _ = ringfold::Config::default().set(&name, &value);
        _ = algorithms::parse(&value);
        // Any value that was read can be written in quotes, and is then read as itself.
        if let Some(quote) = ['"', '\''].into_iter().find(|&it| !value.contains(it)) {
            let text = format!("export {name}={quote}{value}{quote} # a comment");
            let line = 1;
            let expected = Assignment { line, name, value };
            assert_eq!(file::parse(text.as_bytes()), [Ok(expected)]);
        }
    }
});
