//! The driver's whole state, behind one lock.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use crate::capture::{Capture, Graph};
use crate::handles::{Device, Handle};
use crate::hook::Hook;
use crate::host_functions::UserObject;
use crate::memory::Memory;
use crate::queues::{Mark, Queues};
use crate::races::Races;
use crate::settings::Settings;
use crate::status::{Result, Status, require};
use crate::stream::{Event, Stream};
use crate::{counters, ptx};

#[derive(Default)]
pub struct Context {
    pub retained: usize,
    /// The devices whose memory this one has been given access to.
    pub peers: BTreeSet<Device>,
    /// The other devices whose pools it may use.
    pub pools: BTreeSet<Device>,
    /// The first fault, which every later call in the context returns.
    pub fault: Option<Status>,
    /// Whether a load or a free holds the context's lock while it waits for the device.
    pub is_locked: bool,
}

pub struct Module {
    pub device: Device,
    pub code: Arc<ptx::Module>,
}

pub struct Function {
    pub module: Handle,
    pub kernel: Arc<ptx::Kernel>,
}

#[derive(Default)]
pub struct Driver {
    pub settings: Settings,
    /// One for each device; empty before `cuInit`.
    pub contexts: Vec<Context>,
    pub memory: Memory,
    pub queues: Queues,
    pub races: Races,
    pub hook: Option<Hook>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub captures: Table<Capture>,
    pub graphs: Table<Arc<Graph>>,
    /// The caller's own references to each user object.
    pub user_objects: Table<Vec<Arc<UserObject>>>,
    /// Instantiated graphs, each with the end of its latest launch.
    pub executables: Table<(Arc<Graph>, Option<Mark>)>,
}

thread_local! {
    /// Never dropped, because the destructors of other thread-locals may call the driver.
    pub static CONTEXT_STACK: RefCell<ManuallyDrop<Vec<Device>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// The top of the calling thread's stack of contexts.
pub fn current_context() -> Option<Device> {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied())
}

impl Driver {
    /// The calling thread's context, which must be alive and free of faults.
    pub fn current(&self) -> Result<Device> {
        let Some(device) = current_context() else {
            return Err(Status::InvalidContext.because("this thread has no current context"));
        };
        self.healthy(device)
    }

    pub fn healthy(&self, device: Device) -> Result<Device> {
        let context = &self.contexts[device];
        require!(
            context.retained > 0,
            ContextIsDestroyed,
            "the context of device {device} was released"
        );
        context.fault.map_or(Ok(device), Err)
    }

    pub fn device(&self, ordinal: i32) -> Result<Device> {
        usize::try_from(ordinal)
            .ok()
            .filter(|&n| n < self.contexts.len())
            .ok_or(Status::InvalidDevice)
    }
}

/// Objects of one kind, by handle.
pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = 0x1000 + counters::add("handles", 1) as Handle;
        self.0.insert(handle, object);
        handle
    }

    pub fn find(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| Self::unknown(handle))
    }

    pub fn take(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| Self::unknown(handle))
    }

    fn unknown(handle: Handle) -> Status {
        Status::InvalidHandle.because(format!(
            "{handle:#x} is not a live {}",
            std::any::type_name::<T>()
        ))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Deref for Table<T> {
    type Target = BTreeMap<Handle, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);

/// The lock on the driver. Only the methods that sleep or run something else let go of it.
pub struct Locked(Option<MutexGuard<'static, Driver>>);

pub fn lock() -> Locked {
    Locked(Some(DRIVER.lock().unwrap()))
}

impl Locked {
    pub fn sleep(&mut self, signal: &Condvar, limit: Duration) {
        self.0 = self
            .0
            .take()
            .map(|guard| signal.wait_timeout(guard, limit).unwrap().0);
    }

    pub fn unlocked<T>(&mut self, run: impl FnOnce() -> T) -> T {
        self.0 = None;
        let result = run();
        *self = lock();
        result
    }
}

impl Deref for Locked {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.0.as_ref().unwrap()
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Driver {
        self.0.as_mut().unwrap()
    }
}
