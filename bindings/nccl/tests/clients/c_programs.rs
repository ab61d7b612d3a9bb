//! Compiles and runs the programs in `tests/c`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{FOLDER, client, library, output};

/// Compiles against Ringfold's `nccl.h`, unless `NCCL_TEST_INCLUDE` lists folders that hold another.
fn compile(source: &str) -> PathBuf {
    let program = FOLDER.join(Path::new(source).file_stem().unwrap());
    let mut compiler = Command::new("cc");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "-std=gnu11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pthread",
    ]);
    for folder in std::env::var_os("NCCL_TEST_INCLUDE")
        .iter()
        .flat_map(std::env::split_paths)
    {
        assert!(folder.is_dir(), "{folder:?}");
        compiler.arg("-isystem").arg(folder);
    }
    compiler
        .args(["-isystem", "include", source, "-o"])
        .arg(&program)
        .arg("-L")
        .arg(&*FOLDER);
    output(compiler.args(["-Wl,--as-needed", "-lnccl", "-ldl"]));
    program
}

fn run_every_case(source: &str) {
    let program = compile(source);
    let cases = output(&mut client(&program));
    assert!(!cases.is_empty());
    for case in cases.lines() {
        output(client(&program).arg(case));
    }
}

#[test]
fn calls_on_host_memory() {
    run_every_case("tests/c/calls.c");
}

#[test]
fn the_lifetime_of_a_communicator() {
    run_every_case("tests/c/lifetime.c");
}

#[test]
fn calls_on_a_gpu() {
    run_every_case("tests/c/device.c");
}

#[test]
fn the_library_has_its_soname_and_survives_dlclose() {
    let program = compile("tests/c/unload.c");
    output(
        client(&program)
            .env_remove("LD_LIBRARY_PATH")
            .arg(library()),
    );
}

#[test]
fn the_example_runs_alone_and_under_a_launcher() {
    let program = compile("examples/average.c");
    assert_eq!(
        output(&mut client(&program)),
        "the means over 1 ranks: 0 0 7\n"
    );

    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let rank = |rank: &str| {
        let place = [("RINGFOLD_RANK", rank), ("RINGFOLD_SIZE", "2")];
        output(
            client(&program)
                .envs(place)
                .env("RINGFOLD_ADDRESS", format!("127.0.0.1:{port}")),
        )
    };
    std::thread::scope(|scope| {
        scope.spawn(|| rank("1"));
        assert_eq!(rank("0"), "the means over 2 ranks: 0.5 5 7\n");
    });
}
