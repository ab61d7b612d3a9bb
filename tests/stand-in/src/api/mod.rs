//! The exported C functions, with the names and arguments that cuda.h gives them.
//!
//! Callers keep cuda.h's side of the contract: each pointer is null or valid for the use it describes.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crate::driver::{self, Context, Locked};
use crate::hook::Hook;
use crate::host_functions::HostFunction;
use crate::settings::Settings;
use crate::status::{self, Result, Status, require};
use crate::{counters, exit, host_functions, scheduler};

/// Exports each function. Its body runs under the driver's lock, which its first argument names.
macro_rules! entry_points {
    ($(
        $(#[$doc:meta])*
        fn $name:ident($driver:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block
    )*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::api::enter(stringify!($name), |$driver| $body)
        }
    )*};
}

mod context;
mod copy;
mod device;
mod flags;
mod graph;
mod ipc;
mod memory;
mod module;
mod stream;

/// An argument through which a result is returned.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Status::InvalidValue)?.write(value);
    Ok(())
}

fn code(result: Result) -> u32 {
    result.map_or_else(|status| status as u32, |()| 0)
}

/// What every call goes through: it is counted, and may be refused or made to fail.
fn enter(name: &'static str, body: impl FnOnce(&mut Locked) -> Result) -> u32 {
    let mut driver = driver::lock();
    let result =
        admit(counters::without_version(name), &mut driver).and_then(|()| body(&mut driver));
    driver.wait_for_room();
    code(result)
}

fn admit(name: &'static str, driver: &mut Locked) -> Result {
    counters::add("calls", 1);
    counters::THREAD_CALLS.set(counters::THREAD_CALLS.get() + 1);
    let nth = counters::add(name, 1);
    require!(
        !host_functions::IN_HOST_FUNCTION.get(),
        NotPermitted,
        "a host function called {name}"
    );
    if exit::has_shut_down() {
        return Err(Status::Deinitialized);
    }
    if driver.contexts.is_empty() {
        match name {
            "cuInit" => initialise(driver)?,
            "cuDriverGetVersion" => {}
            _ => return Err(Status::NotInitialized),
        }
    }
    // The calls that get, set, push or pop the current context touch only the thread's own stack.
    if let Some(device) = driver::current_context()
        && !name.ends_with("Current")
    {
        driver.wait_for_context_lock(device);
    }
    let must_fail = driver
        .settings
        .fail
        .as_ref()
        .is_some_and(|(target, target_nth)| {
            counters::without_version(target).eq_ignore_ascii_case(name) && *target_nth == nth
        });
    require!(
        !must_fail,
        Unknown,
        "call {nth} of {name} fails, as STAND_IN_FAIL asks"
    );
    Ok(())
}

fn initialise(driver: &mut Locked) -> Result {
    driver.settings = Settings::from_environment()?;
    if driver.settings.devices == 0 {
        return Err(Status::NoDevice);
    }
    driver.contexts = (0..driver.settings.devices)
        .map(|_| Context::default())
        .collect();
    scheduler::start();
    Ok(())
}

entry_points! {
    fn cuInit(_driver, flags: u32) {
        require!(flags == 0, InvalidValue, "cuInit takes no flags");
        Ok(())
    }

    fn cuDriverGetVersion(_driver, version: Out<i32>) {
        put(version, 13000)
    }
}

/// NVRTC asks for the driver's private tables, and does without them.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: usize, _id: usize) -> u32 {
    Status::NotSupported as u32
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, name: Out<*const c_char>) -> u32 {
    code(
        status::name(error)
            .ok_or(Status::InvalidValue)
            .and_then(|text| put(name, text.as_ptr())),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, text: Out<*const c_char>) -> u32 {
    cuGetErrorName(error, text)
}

/// The value of a counter, or `u64::MAX` if there is none of that name.
#[unsafe(no_mangle)]
unsafe extern "C" fn standInCounter(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    match &*unsafe { CStr::from_ptr(name) }.to_string_lossy() {
        "live_allocations" => driver::lock().memory.regions().count() as u64,
        "thread_calls" => counters::THREAD_CALLS.get(),
        name => counters::get(counters::without_version(name)).unwrap_or(u64::MAX),
    }
}

/// Calls `function` once kernels have run so many more warp instructions. A null function removes the hook.
#[unsafe(no_mangle)]
extern "C" fn standInAfterInstructions(
    instructions: u64,
    function: Option<extern "C" fn(*mut c_void)>,
    data: usize,
) {
    driver::lock().hook = function.map(|function| Hook {
        instructions,
        call: HostFunction { function, data },
    });
}
