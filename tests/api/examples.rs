//! Runs every example. Each asserts its own result.

use std::path::Path;
use std::process::Command;

#[test]
fn every_example_succeeds() {
    // `cargo test` has built them already, unless it was asked for this test alone.
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let profile = if cfg!(debug_assertions) {
        "dev"
    } else {
        "release"
    };
    let arguments = [
        "build",
        "--quiet",
        "--workspace",
        "--examples",
        "--profile",
        profile,
    ];
    assert!(
        Command::new(env!("CARGO"))
            .args(arguments)
            .current_dir(root)
            .status()
            .unwrap()
            .success()
    );

    let built = std::env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples");
    let sources = root
        .join("examples")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let sources = Vec::from_iter(sources.filter(|path| path.is_file()));
    assert!(sources.len() >= 6);
    for source in sources {
        let output = Command::new(built.join(source.file_stem().unwrap()))
            .output()
            .unwrap();
        let [printed, errors] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            output.status.success() && !printed.is_empty(),
            "{}:\n{printed}{errors}",
            source.display()
        );
        if std::fs::read_to_string(&source)
            .unwrap()
            .contains("memory::choose")
        {
            let has_gpu = ringfold::cuda::device_count().is_ok_and(|count| count > 0);
            let place = if has_gpu {
                "tensors are on the GPU"
            } else {
                "tensors are on the host"
            };
            assert!(printed.contains(place), "{}:\n{printed}", source.display());
        }
    }
}
