//! Building the kernels, and keeping them on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use ringfold::{Communicator, Sum};

use crate::support::{Gpu, paths, processes};

fn builds_without_spills(architecture: u32) {
    let reports = ringfold::cuda::precompile(architecture).unwrap();
    assert!(reports.len() > 50);
    for report in reports {
        let spills = Vec::from_iter(report.log.lines().filter(|line| line.contains("spill")));
        let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        assert!(
            report.cubin_bytes > 1000 && report.log.contains(&format!("sm_{architecture}")),
            "{report:?}"
        );
        assert!(
            !spills.is_empty() && spills.iter().all(|line| line.ends_with(clean)),
            "{report:?}"
        );
        assert!(!report.log.contains("warning"), "{report:?}");
    }
}

#[test]
fn all_build_for_sm_75() {
    builds_without_spills(75);
}

#[test]
fn all_build_for_sm_80() {
    builds_without_spills(80);
}

#[test]
fn all_build_for_sm_90() {
    builds_without_spills(90);
}

#[test]
fn all_build_for_sm_120() {
    builds_without_spills(120);
}

#[test]
fn the_cache_is_private_survives_damage_and_is_not_needed() {
    let home =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("cache-{}", std::process::id()));
    let sum = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1_u32, 2]);
        comm.all_reduce(&mut values, Sum)
            .and_then(|()| comm.synchronize())
            .unwrap();
        assert_eq!(
            gpu.get(&values),
            [1, 2].map(|value| value * comm.size() as u32)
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

    run(8, &home);
    let built = Vec::from_iter(
        files()
            .into_iter()
            .map(|file| (fs::read(&file).unwrap(), file)),
    );
    if is_parent {
        assert_eq!(built.len(), 2, "the copy and the sum, and no draft");
        assert_eq!(
            fs::metadata(&directory).unwrap().permissions().mode() & 0o777,
            0o700
        );
        fs::write(&built[0].1, &built[0].0[..10]).unwrap();
        fs::write(&built[1].1, &built[0].0).unwrap();
    }
    run(1, &home);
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
