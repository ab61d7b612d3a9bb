//! What CUDA's libraries are called, and where compiled kernels are kept.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};

/// The driver's names, in the order in which cudarc tries them.
pub(crate) const DRIVER: &[&str] = &["libcuda.so", "libcuda.so.1"];
/// How the file of NVRTC's built-ins begins.
pub(crate) const NVRTC_BUILTINS: &str = "libnvrtc-builtins.so";
/// Where libraries lie within a toolkit, an environment or a wheel.
pub(crate) const LIBRARY_DIRECTORIES: &[&str] = &["lib64", "lib"];

/// The names that cudarc tries for NVRTC when it is built for CUDA `built`, each with its major version.
pub(crate) fn nvrtc_names(built: u32) -> Vec<(Option<u32>, String)> {
    let versioned = (12..=built)
        .rev()
        .map(|major| (Some(major), format!("libnvrtc.so.{major}")));
    [(None, "libnvrtc.so".into())]
        .into_iter()
        .chain(versioned)
        .collect()
}

/// Whether this process has already loaded the library. It loads nothing.
pub(crate) fn is_loaded(name: &str) -> bool {
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs, and closing only undoes this opening.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// The directory `name` in the user's cache, made if need be. `None` if there is none, or if it belongs
/// to someone else or others can enter it.
pub(crate) fn private_cache(name: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let directory = chosen
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
        .join(name);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .ok()?;
    let found = directory.metadata().ok()?;
    (found.uid() == super::machine::user_id() && found.mode() & 0o077 == 0).then_some(directory)
}
