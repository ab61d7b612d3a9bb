//! The kernels that nvcc embeds in a program. Start-up code registers them, and each is loaded on a device
//! when it is first launched there.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUfunction, CUmodule, CUresult, CUstream};

use crate::{Result, fatbin};

/// `__fatBinC_Wrapper_t`. Its address serves as the handle of the fatbin.
#[repr(C)]
struct Wrapper {
    magic_and_version: u64,
    fatbin: *const u8,
}

#[repr(C)]
struct Dim3(u32, u32, u32);

struct Kernel {
    wrapper: usize,
    name: &'static CStr,
}

struct Registry {
    /// By the address of the host function that stands for each.
    kernels: BTreeMap<usize, Kernel>,
    /// By wrapper and device.
    modules: BTreeMap<(usize, i32), usize>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    kernels: BTreeMap::new(),
    modules: BTreeMap::new(),
});

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: usize) -> usize {
    wrapper
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_wrapper: usize) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(_wrapper: usize) {}

/// The host cannot reach a module's variables here, so it need not know them.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar() {}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterFunction(
    wrapper: usize,
    stub: usize,
    _: usize,
    name: *const c_char,
) {
    // SAFETY: nvcc passes a string literal of the program.
    let name = unsafe { CStr::from_ptr(name) };
    REGISTRY
        .lock()
        .unwrap()
        .kernels
        .insert(stub, Kernel { wrapper, name });
}

fn function(stub: usize) -> Result<CUfunction> {
    let mut device = 0;
    driver!(cuCtxGetDevice(&mut device))?;
    let Registry { kernels, modules } = &mut *REGISTRY.lock().unwrap();
    let kernel = kernels
        .get(&stub)
        .ok_or(DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
    let module = match modules.entry((kernel.wrapper, device)) {
        Entry::Occupied(entry) => *entry.get(),
        Entry::Vacant(entry) => {
            // SAFETY: nvcc's start-up code registered this wrapper, which points to a fatbin in the program.
            let image = unsafe { fatbin::at((*(kernel.wrapper as *const Wrapper)).fatbin) };
            let ptx = fatbin::ptx(image).map_err(|reason| {
                eprintln!("mock runtime: cannot load {:?}: {reason}", kernel.name);
                DriverError(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)
            })?;
            let mut module = null_mut();
            driver!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            *entry.insert(module as usize)
        }
    };
    let mut function = null_mut();
    driver!(cuModuleGetFunction(
        &mut function,
        module as CUmodule,
        kernel.name.as_ptr()
    ))?;
    Ok(function)
}

runtime_calls! {
    fn cudaLaunchKernel(
        stub: usize, grid: Dim3, block: Dim3, arguments: *mut *mut c_void, shared: usize, stream: CUstream,
    ) {
        let function = function(stub)?;
        driver!(cuLaunchKernel(
            function, grid.0, grid.1, grid.2, block.0, block.1, block.2, shared as u32, stream, arguments,
            null_mut(),
        ))
    }
}
