//! Finding NVRTC, and compiling with it.

use std::env;
use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::nvrtc::sys::{self, nvrtcResult};
use libloading::Library;
use serde::{Deserialize, Serialize};

use crate::cuda::driver::api::driver;
use crate::os::cuda::{LIBRARY_DIRECTORIES, NVRTC_BUILTINS, nvrtc_names};
use crate::types::cause::CudaErrorKind;
use crate::types::error::{Error, Result};

/// Proof that NVRTC is loaded, without which cudarc would panic.
pub(crate) struct Nvrtc {
    pub version: (u32, u32),
    /// Its file, or just its name if the loader found it.
    pub path: PathBuf,
    /// What it compiles for, in ascending order.
    architectures: Vec<i32>,
    _libraries: Vec<Library>,
}

/// A compiled program.
#[derive(Serialize, Deserialize)]
pub(crate) struct Image {
    pub cubin: Vec<u8>,
    /// With its terminating zero.
    pub ptx: Vec<u8>,
    pub log: String,
}

pub(crate) fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(load);
    NVRTC.as_ref().map_err(Error::clone)
}

fn load() -> Result<Nvrtc> {
    // cudarc asks the loader for these names in this order, and gets a library that is loaded already.
    // It knows no version newer than the one that it was built for.
    let names = nvrtc_names(cudarc::driver::sys::CUDA_VERSION / 1000);
    let supported = driver().map_or(u32::MAX, |driver| driver.version as u32 / 1000);
    let usable = || {
        names
            .iter()
            .filter(|(major, _)| major.is_some_and(|major| major <= supported))
    };
    let files_in = |directories: fn() -> Vec<PathBuf>| {
        usable().flat_map(move |(_, name)| {
            directories()
                .into_iter()
                .map(move |directory| directory.join(name))
        })
    };
    let Some((path, libraries)) = names
        .iter()
        .map(|(_, name)| name.into())
        .chain(files_in(usual_directories))
        .chain(files_in(directories_on_pythons_path))
        .find_map(open)
    else {
        let (major, name) = usable().next().unwrap_or(&names[0]);
        let package = if *major == Some(12) {
            "nvidia-cuda-nvrtc-cu12"
        } else {
            "nvidia-cuda-nvrtc"
        };
        return Err(Error::cuda(
            CudaErrorKind::Compiler,
            None,
            format!(
                "NVRTC, which compiles Ringfold's GPU kernels, was not found; install it with `pip install {package}`, \
             conda's cuda-nvrtc or the CUDA toolkit, or put the directory of {name} on the loader's path"
            ),
        ));
    };
    let mut major = 0;
    let mut minor = 0;
    let mut count = 0;
    // SAFETY: cudarc finds the library that is now loaded. The list has the length that NVRTC gave.
    let architectures = unsafe {
        check(sys::nvrtcVersion(&mut major, &mut minor))?;
        check(sys::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut architectures = vec![0; count as usize];
        check(sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr())).map(|()| architectures)?
    };
    Ok(Nvrtc {
        version: (major as u32, minor as u32),
        path,
        architectures,
        _libraries: libraries,
    })
}

/// Loads NVRTC, and the built-ins beside it, which it would look for only on the loader's path.
fn open(path: PathBuf) -> Option<(PathBuf, Vec<Library>)> {
    // SAFETY: these names are NVRTC's, whose initialisers ask nothing of us.
    let load = |path: &PathBuf| unsafe { Library::new(path) }.ok();
    let mut libraries = vec![load(&path)?];
    let builtins = entries(path.parent()?, NVRTC_BUILTINS);
    libraries.extend(builtins.iter().filter_map(load));
    Some((path, libraries))
}

/// Where toolkits, conda and pip put NVRTC.
fn usual_directories() -> Vec<PathBuf> {
    let variable = |name: &str| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let list =
        |name: &str| Vec::from_iter(env::split_paths(&env::var_os(name).unwrap_or_default()));
    let above = |path: PathBuf| path.parent().map(Path::to_owned);

    let mut prefixes =
        Vec::from_iter(["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].map(variable));
    // A Python that we are part of, even if its environment has not been activated.
    prefixes.push(
        env::args_os()
            .next()
            .map(PathBuf::from)
            .and_then(above)
            .and_then(above),
    );
    prefixes.push(env::current_exe().ok().and_then(above).and_then(above));
    prefixes.extend(list("PATH").into_iter().map(above));
    prefixes.push(env::home_dir().map(|home| home.join(".local")));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(|toolkit| Some(toolkit.into())));

    let roots = Vec::from_iter(prefixes.into_iter().flatten());
    let mut sites = list("PYTHONPATH");
    for prefix in &roots {
        for python in entries(&prefix.join("lib"), "python3")
            .into_iter()
            .chain([prefix.join("Lib")])
        {
            sites.extend([python.join("site-packages"), python.join("dist-packages")]);
        }
    }
    library_directories(roots, &sites)
}

/// Where pip has put NVRTC for the Python on the `PATH`. Only Python knows all of its path, such as what `.pth`
/// files add. Starting it takes a moment, so this is the last resort.
fn directories_on_pythons_path() -> Vec<PathBuf> {
    let ask = |python| {
        let mut command = Command::new(python);
        command
            .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
            .stdin(Stdio::null());
        command
            .output()
            .ok()
            .filter(|output| output.status.success())
    };
    let output = ["python3", "python"]
        .into_iter()
        .find_map(ask)
        .map(|output| output.stdout);
    let sites = Vec::from_iter(
        String::from_utf8_lossy(&output.unwrap_or_default())
            .lines()
            .map(PathBuf::from),
    );
    library_directories(Vec::new(), &sites)
}

/// The directories of libraries within the `roots` of toolkits, and within the wheels on Python's `sites`.
fn library_directories(mut roots: Vec<PathBuf>, sites: &[PathBuf]) -> Vec<PathBuf> {
    roots.extend(
        sites
            .iter()
            .flat_map(|site| ["nvidia/cu13", "nvidia/cuda_nvrtc"].map(|wheel| site.join(wheel))),
    );
    // Code is never loaded from wherever the process happens to run.
    roots.retain(|root| root.is_absolute());
    roots
        .iter()
        .flat_map(|root| {
            LIBRARY_DIRECTORIES
                .iter()
                .map(|directory| root.join(directory))
        })
        .collect()
}

fn entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect()
}

fn check(status: nvrtcResult) -> Result<()> {
    if status == nvrtcResult::NVRTC_SUCCESS {
        return Ok(());
    }
    // SAFETY: NVRTC returns a static C string for any status.
    let text = unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(status)) };
    Err(Error::cuda(
        CudaErrorKind::Compiler,
        Some(status as u32),
        format!("NVRTC failed with {}", text.to_string_lossy()),
    ))
}

impl Nvrtc {
    /// What to compile for so that a GPU can run it: if the GPU is newer than NVRTC, through the PTX.
    pub fn nearest(&self, architecture: u32) -> u32 {
        let known = self.architectures.iter().map(|&known| known as u32);
        known
            .filter(|&known| known <= architecture)
            .max()
            .unwrap_or(architecture)
    }

    /// An error carries NVRTC's log.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Image> {
        let text = |text: &str| {
            CString::new(text)
                .map_err(|_| Error::Invalid("CUDA source may not hold a zero byte".into()))
        };
        let source = text(source)?;
        let options = options
            .iter()
            .map(|option| text(option))
            .collect::<Result<Vec<_>>>()?;
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, each output is fetched into a buffer of the size that
        // NVRTC gives for it, and the program is not used after it is destroyed.
        unsafe {
            check(sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                c"ringfold".as_ptr(),
                0,
                null(),
                null(),
            ))?;
            let compiled = check(sys::nvrtcCompileProgram(
                program,
                options.len() as i32,
                options.as_ptr(),
            ));
            let fetch = |size: unsafe fn(_, *mut usize) -> _,
                         get: unsafe fn(_, *mut std::ffi::c_char) -> _| {
                let mut len = 0;
                check(size(program, &mut len))?;
                let mut bytes = vec![0_u8; len.max(1)];
                check(get(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
            };
            let log =
                fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog).unwrap_or_default();
            let log = String::from_utf8_lossy(&log)
                .trim_end_matches(['\0', '\n'])
                .to_owned();
            let image = compiled
                .map_err(|error| error.with_cuda_note(&format!(":\n{log}")))
                .and_then(|()| {
                    let cubin = fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?;
                    Ok(Image {
                        cubin,
                        ptx: fetch(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)?,
                        log,
                    })
                });
            sys::nvrtcDestroyProgram(&mut program);
            image
        }
    }
}
