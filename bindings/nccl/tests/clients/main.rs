//! The shared library, used as its clients use it. Each case runs in a process of its own.

mod c_programs;
mod cudarc_module;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The library that cargo built along with this test.
fn library() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libnccl.so")
}

/// A folder with that library under both its names. Those elsewhere on the loader's path may be stale.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let test = std::env::current_exe().unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test.file_name().unwrap());
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libnccl.so", "libnccl.so.2"] {
        if let Err(error) = std::os::unix::fs::symlink(library(), folder.join(name)) {
            assert_eq!(error.kind(), std::io::ErrorKind::AlreadyExists);
        }
    }
    folder
});

/// A command that finds the library first, stays on loopback, and sees none of the user's settings.
fn client(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("NCCL_"))
    {
        command.env_remove(name);
    }
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    command.env(
        "LD_LIBRARY_PATH",
        format!("{}:{inherited}", FOLDER.display()),
    );
    command
        .env("NCCL_CONF_FILE", "/dev/null")
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("RINGFOLD_TIMEOUT", "60");
    command
}

/// What a command prints, once it has succeeded.
fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [printed, complaints] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let arguments = Vec::from_iter(command.get_args());
    assert!(
        output.status.success(),
        "{arguments:?}: {}\n{printed}{complaints}",
        output.status
    );
    printed.into_owned()
}
