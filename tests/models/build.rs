//! Copies the real `src/transport/shm/queue.rs` with loom's types for the standard ones, a queue short enough to wrap around,
//! and each ordered operation numbered so that a test can weaken it.

const SOURCE: &str = "../../src/transport/shm/queue.rs";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut copy = String::new();
    let mut sites = Vec::new();
    for line in std::fs::read_to_string(SOURCE)
        .unwrap()
        .lines()
        .filter(|it| !it.trim().starts_with("//"))
    {
        let mut line = match line {
            _ if line.starts_with("use std::") => line.replace("use std::", "use crate::checked::"),
            _ if line.starts_with("const CELLS") => "const CELLS: usize = 4;".to_owned(),
            _ if line.starts_with("#[repr(C") => "#[derive(Default)]".to_owned(),
            _ => line.replace("[u8; INLINE_BYTES]", "u32"),
        };
        let original = line.trim().to_owned();
        for ordering in ["AcqRel", "Acquire", "Release", "SeqCst"] {
            if line.contains(ordering) && !line.starts_with("use ") {
                line = line.replace(
                    ordering,
                    &format!("crate::checked::site({}, {ordering})", sites.len()),
                );
            }
        }
        sites.extend(line.contains("checked::site").then_some(original));
        copy += &(line + "\n");
    }
    copy += &format!("pub const SITES: &[&str] = &{sites:?};\n");
    std::fs::write(std::env::var("OUT_DIR").unwrap() + "/queue.rs", copy).unwrap();
}
