//! What CUDA's libraries are called, and where compiled kernels are kept.

use std::path::PathBuf;

pub(crate) const DRIVER: &[&str] = &["nvcuda.dll"];
/// How the file of NVRTC's built-ins begins.
pub(crate) const NVRTC_BUILTINS: &str = "nvrtc-builtins64_";
/// Where libraries lie within a toolkit, an environment or a wheel.
pub(crate) const LIBRARY_DIRECTORIES: &[&str] = &["bin", "bin/x64", "bin/x86_64", "Library/bin"];

/// The name that cudarc tries for NVRTC when it is built for CUDA `built`, with its major version.
pub(crate) fn nvrtc_names(built: u32) -> Vec<(Option<u32>, String)> {
    vec![(Some(built), format!("nvrtc64_{built}0_0.dll"))]
}

/// Whether this process has already loaded the library. It loads nothing.
pub(crate) fn is_loaded(name: &str) -> bool {
    libloading::os::windows::Library::open_already_loaded(name).is_ok()
}

/// The directory `name` in the user's local application data, which is private to the user.
pub(crate) fn private_cache(name: &str) -> Option<PathBuf> {
    let directory = PathBuf::from(std::env::var_os("LOCALAPPDATA")?).join(name);
    (directory.is_absolute() && std::fs::create_dir_all(&directory).is_ok()).then_some(directory)
}
