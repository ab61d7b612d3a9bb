//! Building the kernels, and keeping them on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use ringfold::cuda::{KernelReport, precompile_where};
use ringfold::{Communicator, Sum};

use crate::support::{Gpu, paths, processes};

/// The sums have the most code, and use the most registers.
fn is_a_sum(name: &str) -> bool {
    name.starts_with("sum of")
}

fn assert_no_spills(report: &KernelReport, architecture: u32) {
    let KernelReport { name, log, .. } = report;
    let spills = Vec::from_iter(log.lines().filter(|line| line.contains("spill")));
    let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
    assert!(log.contains(&format!("sm_{architecture}")), "{name}: {log}");
    assert!(
        !spills.is_empty() && spills.iter().all(|line| line.ends_with(clean)),
        "{name}: {log}"
    );
    assert!(!log.contains("warning"), "{name}: {log}");
}

/// The instructions of a cubin, without their predicates.
fn disassemble(report: &KernelReport) -> Vec<String> {
    let name = format!(
        "{}-{:?}.cubin",
        std::process::id(),
        std::thread::current().id()
    );
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, &report.cubin).unwrap();
    let output = Command::new("nvdisasm")
        .arg("--print-code")
        .arg(&path)
        .output()
        .expect("nvdisasm is on the PATH");
    fs::remove_file(path).unwrap();
    assert!(output.status.success(), "{output:?}");
    let instruction = |line: &str| {
        let (_, rest) = line.trim_start().strip_prefix("/*")?.split_once("*/")?;
        let words = rest
            .split_whitespace()
            .filter(|word| !word.starts_with('@'));
        Some(Vec::from_iter(words).join(" "))
    };
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .filter_map(instruction)
        .collect()
}

/// Whether it is an access of a payload with `opcode`, 128 bits wide. Payloads have generic addresses.
fn is_wide(instruction: &str, opcode: &str) -> bool {
    let mut parts = instruction.split(' ').next().unwrap_or_default().split('.');
    parts.next() == Some(opcode) && parts.any(|part| part == "128")
}

fn registers(instruction: &str) -> impl Iterator<Item = u32> {
    instruction
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter_map(|word| word.strip_prefix('R')?.parse().ok())
}

/// The size of each burst of wide loads: loads that are all issued before an instruction uses any of them.
fn bursts(instructions: &[String]) -> Vec<usize> {
    let mut bursts = Vec::new();
    let mut pending = Vec::<u32>::new();
    for instruction in instructions {
        let is_load = is_wide(instruction, "LD");
        let mut used = registers(instruction).skip(usize::from(is_load));
        if used.any(|register| {
            pending
                .iter()
                .any(|first| (*first..first + 4).contains(&register))
        }) {
            bursts.push(std::mem::take(&mut pending).len());
        }
        pending.extend(registers(instruction).next().filter(|_| is_load));
    }
    bursts
}

/// Every kernel has two main loops: the copy and the reduction.
fn assert_is_fast(report: &KernelReport, architecture: u32) {
    let name = format!("{} on sm_{architecture}", report.name);
    let instructions = disassemble(report);
    let bursts = bursts(&instructions);
    assert!(
        bursts.iter().filter(|&&loads| loads >= 4).count() >= 2,
        "{name} issues loads in bursts of {bursts:?}"
    );
    let stores = instructions
        .iter()
        .filter(|instruction| is_wide(instruction, "ST"))
        .count();
    assert!(
        stores > 4,
        "{name} has {stores} wide stores, and the copy alone has four"
    );
}

/// Every type's sum and the utilities on each architecture, and every kernel on one. With `TEST_ALL_KERNELS` set,
/// every kernel on each.
#[test]
#[ignore = "it takes a minute and needs nvdisasm; scripts/kernel-check runs it"]
fn machine_code_is_wide_has_four_loads_in_flight_and_spills_nothing() {
    let everything = std::env::var_os("TEST_ALL_KERNELS").is_some();
    std::thread::scope(|scope| {
        for architecture in [75, 80, 90, 120] {
            let is_wanted = move |name: &str| {
                everything || architecture == 90 || is_a_sum(name) || name == "utilities"
            };
            scope.spawn(move || {
                let reports = precompile_where(architecture, is_wanted).unwrap();
                assert!(reports.len() > 14);
                for report in &reports {
                    assert_no_spills(report, architecture);
                    if report.name.contains(" of ") {
                        assert_is_fast(report, architecture);
                    }
                }
            });
        }
    });
}

#[test]
fn the_cache_is_private_survives_damage_and_is_not_needed() {
    let home =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("cache-{}", std::process::id()));
    let sum = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1.0_f32, 2.0]);
        comm.all_reduce(&mut values, Sum)
            .and_then(|()| comm.synchronize())
            .unwrap();
        assert_eq!(
            gpu.get(&values),
            [1.0, 2.0].map(|value| value * comm.size() as f32)
        );
    };
    let run = |size, home: &PathBuf| {
        processes(
            paths(size)[0],
            &[("XDG_CACHE_HOME", home.to_str().unwrap())],
            sum,
        )
    };
    let directory = home.join("ringfold/kernels");
    // The ranks' copies of this test run these lines too, and find nothing.
    let files = || {
        Vec::from_iter(
            fs::read_dir(&directory)
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().path()),
        )
    };
    let is_parent = std::env::var_os("TEST_WORLD").is_none();

    run(2, &home);
    let built = Vec::from_iter(
        files()
            .into_iter()
            .map(|file| (fs::read(&file).unwrap(), file)),
    );
    if is_parent {
        assert_eq!(
            built.len(),
            5,
            "the utilities, three sums and the general kernel, and no draft"
        );
        assert_eq!(
            fs::metadata(&directory).unwrap().permissions().mode() & 0o777,
            0o700
        );
        fs::write(&built[0].1, &built[0].0[..10]).unwrap();
        fs::write(&built[1].1, &built[0].0).unwrap();
    }
    run(2, &home);
    for (contents, file) in &built {
        let now = fs::read(file).unwrap();
        assert!(
            now.len().abs_diff(contents.len()) < 100,
            "{file:?} was not rebuilt"
        );
    }
    run(1, &PathBuf::from("/dev/null"));
    fs::remove_dir_all(home).unwrap();
}
