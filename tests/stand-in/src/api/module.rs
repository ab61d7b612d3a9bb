//! Modules, functions and launches.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::device::{MAX_BLOCK, MAX_GRID, MAX_SHARED, MAX_THREADS};
use super::{Out, put};
use crate::driver::{Function, Locked, Module};
use crate::handles::Handle;
use crate::ptx;
use crate::status::{Result, Status, require};
use crate::work::Work;

/// The PTX version of CUDA 13.0.
const NEWEST_PTX: (u32, u32) = (9, 0);
const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = b"\x50\xed\x55\xba";

/// # Safety
/// `image` must be null, a C string, a cubin or a fatbin.
unsafe fn load(driver: &mut Locked, image: *const c_char) -> Result<Handle> {
    require!(!image.is_null(), InvalidValue, "no image");
    let device = driver.begin_load()?;
    // SAFETY: text is terminated, and the headers of both binary formats hold a zero byte.
    let image = unsafe { CStr::from_ptr(image) }.to_bytes();
    if image.starts_with(ELF_MAGIC) || image.starts_with(FATBIN_MAGIC) {
        return Err(Status::NoBinaryForGpu);
    }
    let text = String::from_utf8_lossy(image);
    let code = driver.unlocked(|| ptx::Module::parse(&text));
    let mut code = code.map_err(|reason| Status::InvalidPtx.because(reason))?;
    code.mutate(&text, driver.settings.mutation.as_ref());
    require!(
        code.version <= NEWEST_PTX,
        UnsupportedPtxVersion,
        "PTX {:?} is newer than the driver",
        code.version
    );
    Ok(driver.modules.add(Module {
        device,
        code: Arc::new(code),
    }))
}

entry_points! {
    fn cuModuleLoadData(driver, module: Out<Handle>, image: *const c_char) {
        // SAFETY: the caller passes an image.
        put(module, unsafe { load(driver, image) }?)
    }

    fn cuModuleLoadDataEx(
        driver, module: Out<Handle>, image: *const c_char, _count: u32, _options: usize, _values: usize,
    ) {
        // SAFETY: the caller passes an image.
        put(module, unsafe { load(driver, image) }?)
    }

    fn cuModuleUnload(driver, module: Handle) {
        driver.begin_load()?;
        driver.functions.retain(|_, function| function.module != module);
        driver.modules.take(module).map(drop)
    }

    /// Loading is lazy, so this is where a kernel is decoded.
    fn cuModuleGetFunction(driver, function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let loaded = driver.functions.iter().find(|(_, f)| f.module == module && f.kernel.name == name);
        if let Some((handle, _)) = loaded {
            return put(function, *handle);
        }
        driver.begin_load()?;
        let code = driver.modules.find(module)?.code.clone();
        let kernel = driver.unlocked(|| code.kernel(&name)).ok_or(Status::NotFound)?;
        let kernel = kernel.map_err(|reason| Status::InvalidPtx.because(format!("{name}: {reason}")))?;
        put(function, driver.functions.add(Function { module, kernel: Arc::new(kernel) }))
    }

    fn cuLaunchKernel(
        driver, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared: u32, stream: Handle, arguments: *const *const u8, extra: usize,
    ) {
        let stream = driver.stream(stream)?;
        let Function { module, kernel } = driver.functions.find(function)?;
        let module = *module;
        let kernel = kernel.clone();
        let name = &kernel.name;
        let home = driver.modules.find(module)?.device;
        let at_home = home == driver.current()? && home == driver.streams[&stream].device;
        require!(at_home, InvalidHandle, "{name} needs the context and a stream of device {home}");

        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let within = |size: [u32; 3], limit: [u32; 3]| (0..3).all(|i| (1..=limit[i]).contains(&size[i]));
        let fits = within(grid, MAX_GRID)
            && within(block, MAX_BLOCK)
            && block.iter().product::<u32>() <= kernel.max_threads.unwrap_or(MAX_THREADS)
            && kernel.shared_size + shared as usize <= MAX_SHARED as usize;
        require!(
            fits,
            InvalidValue,
            "{name} cannot run {grid:?} blocks of {block:?} with {shared} shared bytes"
        );
        require!(extra == 0, NotSupported, "arguments packed in `extra`");
        require!(
            !arguments.is_null() || kernel.parameters.is_empty(),
            InvalidValue,
            "{name} takes arguments"
        );

        let mut bytes = Vec::new();
        for (i, place) in kernel.parameters.iter().enumerate() {
            bytes.resize(place.start, 0);
            // SAFETY: the caller passes a pointer to a value of each parameter's size.
            bytes.extend(unsafe { std::slice::from_raw_parts(*arguments.add(i), place.len()) });
        }
        let launch = ptx::Launch { kernel, grid, block, dynamic_shared: shared as usize, arguments: bytes };
        driver.submit(stream, Work::Kernel(Arc::new(launch)))
    }
}
