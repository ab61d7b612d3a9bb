//! What the test files share. They use whichever driver the loader finds.
#![allow(dead_code, unused_imports)]

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Output};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use memmap2::MmapRaw;

/// Makes a raw driver call, and returns its `CUresult`.
macro_rules! status {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: the tests pass live host pointers; device addresses and handles are checked by the driver.
        unsafe { cudarc::driver::sys::$name($($argument),*) }
    }};
}

/// Makes a raw driver call that must succeed.
macro_rules! call {
    ($name:ident $arguments:tt) => {
        $crate::support::status!($name $arguments).result().expect(stringify!($name))
    };
}

pub(crate) use {call, status};

pub fn library(name: &str) -> libloading::Library {
    // SAFETY: the CUDA libraries are sound to load.
    let library = unsafe { libloading::Library::new(name) };
    library.unwrap_or_else(|_| panic!("no {name}: run `eval \"$(scripts/stand-in-env)\"` first"))
}

/// A counter of the stand-in; `None` on a real driver.
pub fn counter(name: &CStr) -> Option<u64> {
    let driver = library("libcuda.so.1");
    // SAFETY: this is the symbol's type, and `name` is a C string.
    unsafe {
        Some(driver
            .get::<unsafe extern "C" fn(*const c_char) -> u64>("standInCounter")
            .ok()?(name.as_ptr()))
    }
}

/// A context and a non-blocking stream, with none of cudarc's own ordering.
pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
}

pub const ELEMENTS: usize = 1000;
pub const BYTES: usize = 4 * ELEMENTS;

impl Gpu {
    pub fn new(ordinal: usize) -> Self {
        let _driver = library("libcuda.so.1");
        let context = CudaContext::new(ordinal).unwrap();
        // SAFETY: each test orders its own work.
        unsafe { context.disable_event_tracking() };
        Self {
            stream: context.new_stream().unwrap(),
            context,
        }
    }

    pub fn raw(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    /// Compiles `source` and returns its kernel, which is called `kernel`.
    pub fn compile(&self, source: &str, arch: &'static str) -> CudaFunction {
        let options = CompileOptions {
            arch: Some(arch),
            ..Default::default()
        };
        let ptx = compile_ptx_with_opts(source, options).unwrap_or_else(|error| panic!("{error}"));
        self.context
            .load_module(ptx)
            .unwrap()
            .load_function("kernel")
            .unwrap()
    }

    /// Launches a kernel whose parameters are all 8 bytes wide.
    pub fn launch(&self, kernel: &CudaFunction, blocks: u32, threads: u32, arguments: &[u64]) {
        let mut launch = self.stream.launch_builder(kernel);
        arguments
            .iter()
            .for_each(|argument| _ = launch.arg(argument));
        let config = LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (threads, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the callers pass the kernel's parameters.
        unsafe { launch.launch(config) }.unwrap();
    }

    pub fn step(&self) -> Step {
        let source = r#"extern "C" __global__ void kernel(unsigned *to, const unsigned *from, unsigned n) {
            unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) to[i] = 3 * from[i] + i;
        }"#;
        Step(self.compile(source, "compute_75"))
    }

    /// Memory from `cuMemAlloc` that holds `values`. It lasts as long as the context.
    pub fn upload(&self, values: &[u32]) -> u64 {
        let mut address = 0;
        self.context.bind_to_thread().unwrap();
        call!(cuMemAlloc_v2(&mut address, size_of_val(values)));
        call!(cuMemcpyHtoDAsync_v2(
            address,
            values.as_ptr().cast(),
            size_of_val(values),
            self.raw()
        ));
        self.stream.synchronize().unwrap();
        address
    }

    pub fn download(&self, address: u64) -> Vec<u32> {
        let mut values = vec![0_u32; ELEMENTS];
        call!(cuMemcpyDtoHAsync_v2(
            values.as_mut_ptr().cast(),
            address,
            BYTES,
            self.raw()
        ));
        self.stream.synchronize().unwrap();
        values
    }

    pub fn wait(&self, flag: u64, value: u32) {
        call!(cuStreamWaitValue32_v2(self.raw(), flag, value, 0));
    }

    pub fn write(&self, flag: u64, value: u32) {
        call!(cuStreamWriteValue32_v2(self.raw(), flag, value, 0));
    }
}

/// The first GPU, for one test at a time. Tests share its context, so one's blocked wait may hold up another.
pub fn take_gpu() -> (MutexGuard<'static, ()>, Gpu) {
    static TURN: Mutex<()> = Mutex::new(());
    (
        TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        Gpu::new(0),
    )
}

/// The IPC handle of an allocation, as text.
pub fn export(address: u64) -> String {
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    call!(cuIpcGetMemHandle(&mut handle, address));
    handle.reserved.map(|byte| byte.to_string()).join(" ")
}

pub fn import(text: &str) -> u64 {
    let mut bytes = text.split(' ').map(|byte| byte.parse().unwrap());
    let handle = sys::CUipcMemHandle {
        reserved: [(); 64].map(|()| bytes.next().unwrap()),
    };
    let mut address = 0;
    call!(cuIpcOpenMemHandle_v2(&mut address, handle, 1));
    address
}

/// The kernel `to[i] = 3 * from[i] + i`.
pub struct Step(CudaFunction);

impl Step {
    pub fn launch(&self, stream: &CudaStream, to: u64, from: u64, count: usize) {
        let count = count as u32;
        let mut launch = stream.launch_builder(&self.0);
        // SAFETY: these are the kernel's parameters. Only tests on the stand-in pass bad addresses.
        unsafe {
            launch
                .arg(&to)
                .arg(&from)
                .arg(&count)
                .launch(LaunchConfig::for_num_elems(count))
        }
        .unwrap();
    }
}

/// A starting pattern after so many steps.
pub fn after(steps: u32) -> Vec<u32> {
    let element =
        |i: u32| (0..steps).fold(i * i + 7, |value, _| value.wrapping_mul(3).wrapping_add(i));
    (0..ELEMENTS as u32).map(element).collect()
}

/// A page of shared memory, registered with the current context. Its first word is a flag.
pub struct SharedFlag {
    file: File,
    page: MmapRaw,
    pub address: u64,
}

impl SharedFlag {
    pub fn new() -> Self {
        let file =
            File::from(rustix::fs::memfd_create("flag", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(4096).unwrap();
        Self::register(file)
    }

    pub fn open(path: &str) -> Self {
        Self::register(File::options().read(true).write(true).open(path).unwrap())
    }

    fn register(file: File) -> Self {
        let page = MmapRaw::map_raw(&file).unwrap();
        let mut address = 0;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        call!(cuMemHostRegister_v2(
            page.as_mut_ptr().cast(),
            page.len(),
            flags
        ));
        call!(cuMemHostGetDevicePointer_v2(
            &mut address,
            page.as_mut_ptr().cast(),
            0
        ));
        Self {
            file,
            page,
            address,
        }
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// Waits until the child has set the flag.
    pub fn await_child(&self, child: &mut Child) {
        while self.word().load(std::sync::atomic::Ordering::Acquire) == 0 {
            assert_eq!(
                child.try_wait().unwrap(),
                None,
                "the child ended before it was ready"
            );
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn word(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned, lives as long as `self`, and is only used atomically.
        unsafe { AtomicU32::from_ptr(self.page.as_mut_ptr().cast()) }
    }
}

impl Drop for SharedFlag {
    fn drop(&mut self) {
        // A test that failed may have left a stream waiting, and unregistering waits for the context.
        self.word()
            .store(i32::MAX as u32, std::sync::atomic::Ordering::Release);
        status!(cuMemHostUnregister(self.page.as_mut_ptr().cast()));
    }
}

/// A command that runs the calling test again, in a process where `message()` returns `message`.
pub fn again(message: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current()
        .name()
        .expect("a test's thread has its name")
        .to_owned();
    command
        .args([&test, "--exact", "--nocapture", "--test-threads=2"])
        .env("RINGFOLD_TEST_CHILD", message);
    command
}

pub fn message() -> Option<String> {
    std::env::var("RINGFOLD_TEST_CHILD").ok()
}

/// Runs `case` in a child with these `STAND_IN_*` or `CUDA_*` settings. In the child it does not return.
pub fn child(settings: &[(&str, &str)], case: impl FnOnce(Gpu)) -> Output {
    if message().is_some() {
        let gpu = Gpu::new(0);
        assert!(
            counter(c"calls").is_some(),
            "not the stand-in: run `eval \"$(scripts/stand-in-env)\"` first"
        );
        case(gpu);
        std::process::exit(0);
    }
    let mut command = again("case");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("STAND_IN_"))
    {
        command.env_remove(name);
    }
    command
        .envs(
            settings
                .iter()
                .map(|(name, value)| match name.starts_with("CUDA_") {
                    true => (name.to_string(), value),
                    false => (format!("STAND_IN_{name}"), value),
                }),
        )
        .output()
        .unwrap()
}

/// The case must pass, and the stand-in must print `expected`.
pub fn check(settings: &[(&str, &str)], expected: &str, case: impl FnOnce(Gpu)) {
    let output = child(settings, case);
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && printed.contains(expected),
        "expected {expected:?} in:\n{printed}"
    );
}

pub fn is_blocked(gpu: &Gpu) -> bool {
    std::thread::sleep(Duration::from_millis(100));
    status!(cuStreamQuery(gpu.raw())) == sys::CUresult::CUDA_ERROR_NOT_READY
}
