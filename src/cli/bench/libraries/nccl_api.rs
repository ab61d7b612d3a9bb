//! NCCL's C functions, as a table of pointers.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use crate::cli::failure::{Failure, Result};

pub type Comm = *mut c_void;
/// A buffer or a stream.
pub type Pointer = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// Declares the entry points. Each becomes a method that turns a missing symbol or a status into an error.
macro_rules! api {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        pub struct Api {
            /// Whose functions they are, for messages.
            owner: &'static str,
            describe: Option<unsafe extern "C" fn(c_int) -> *const c_char>,
            last_error: Option<unsafe extern "C" fn(Comm) -> *const c_char>,
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        impl Api {
            /// # Safety
            ///
            /// `find` gives functions that have NCCL's signatures, and that stay loaded.
            pub unsafe fn resolve(owner: &'static str, find: impl Fn(&str) -> Option<*const c_void>) -> Self {
                // SAFETY: the caller's promise.
                unsafe {
                    Self {
                        owner,
                        describe: find("ncclGetErrorString").map(|address| function_at(address)),
                        last_error: find("ncclGetLastError").map(|address| function_at(address)),
                        $($name: find($symbol).map(|address| function_at(address)),)*
                    }
                }
            }

            $(#[allow(clippy::too_many_arguments)]
            #[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let missing = || Failure::new(format_args!("{} has no {}", self.owner, $symbol));
                let function = self.$name.ok_or_else(missing)?;
                // SAFETY: the caller meets what nccl.h asks of the arguments.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    status => Err(self.failure($symbol, status)),
                }
            })*
        }
    };
}

/// # Safety
///
/// `F` is the type of a pointer to the function at `address`.
unsafe fn function_at<F>(address: *const c_void) -> F {
    // SAFETY: the caller's promise, and both pointers have one size.
    unsafe { std::mem::transmute_copy(&address) }
}

api! {
    get_version = "ncclGetVersion" (version: *mut c_int);
    get_id = "ncclGetUniqueId" (id: *mut Id);
    init = "ncclCommInitRank" (comm: *mut Comm, ranks: c_int, id: Id, rank: c_int);
    destroy = "ncclCommDestroy" (comm: Comm);
    group_start = "ncclGroupStart" ();
    group_end = "ncclGroupEnd" ();
    all_reduce = "ncclAllReduce" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Pointer);
    reduce_scatter = "ncclReduceScatter" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Pointer);
    reduce = "ncclReduce" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, root: c_int, comm: Comm, stream: Pointer);
    broadcast = "ncclBroadcast" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    gather = "ncclGather" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    scatter = "ncclScatter" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    all_gather = "ncclAllGather" (from: Pointer, to: Pointer, count: usize, kind: c_int, comm: Comm, stream: Pointer);
    all_to_all = "ncclAlltoAll" (from: Pointer, to: Pointer, count: usize, kind: c_int, comm: Comm, stream: Pointer);
    send = "ncclSend" (from: Pointer, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Pointer);
    receive = "ncclRecv" (to: Pointer, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Pointer);
}

impl Api {
    /// Loads the library for the rest of the process's life, since it keeps threads of its own.
    pub fn load(path: &Path) -> Result<&'static Self> {
        let refusal = |cause: &dyn std::fmt::Display| {
            let path = path.display();
            Failure::new(format!("--against: could not load {path} as NCCL: {cause}"))
        };
        // A bare name is a file here if there is one, and is otherwise left to the system's search.
        let found = path.canonicalize().unwrap_or(path.into());
        // SAFETY: the user named this file as an NCCL, and so trusts its initialisers.
        let library = unsafe { libloading::Library::new(found) }
            .map_err(|error| refusal(&std::error::Error::source(&error).unwrap_or(&error)))?;
        let library = &*Box::leak(Box::new(library));
        let find = |name: &str| {
            // SAFETY: any symbol's address can be held as a pointer.
            let symbol = unsafe { library.get::<*const c_void>(name) };
            symbol.ok().map(|symbol| *symbol)
        };
        // SAFETY: an NCCL has these signatures, and the library is never unloaded.
        let api = unsafe { Self::resolve("the other library", find) };
        if api.describe.is_none() {
            return Err(refusal(&"it has no ncclGetErrorString"));
        }
        Ok(Box::leak(Box::new(api)))
    }

    /// Such as `2.30.4`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to an `int`.
        unsafe { self.get_version(&mut code) }?;
        let scale = if code < 10_000 { 1000 } else { 10_000 };
        Ok(format!(
            "{}.{}.{}",
            code / scale,
            code % scale / 100,
            code % 100
        ))
    }

    pub fn new_id(&self) -> Result<Id> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to an id.
        unsafe { self.get_id(&mut id) }.map(|()| id)
    }

    /// Runs `calls`, as one group if `grouped`.
    #[inline]
    pub fn group(&self, grouped: bool, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        if !grouped {
            return calls();
        }
        // SAFETY: it takes no arguments.
        unsafe { self.group_start() }?;
        let queued = calls();
        // SAFETY: a group is open, and what the calls lent outlives this function.
        queued.and(unsafe { self.group_end() })
    }

    #[cold]
    fn failure(&self, symbol: &str, status: c_int) -> Failure {
        let read = |text: Option<*const c_char>| match text.filter(|text| !text.is_null()) {
            // SAFETY: both functions below return null or a string that ends in a zero.
            Some(text) => unsafe { CStr::from_ptr(text) }.to_string_lossy(),
            None => "".into(),
        };
        // SAFETY: it takes any number.
        let meaning = read(self.describe.map(|describe| unsafe { describe(status) }));
        // SAFETY: it takes a null communicator.
        let detail = read(self.last_error.map(|last| unsafe { last(null_mut()) }));
        let message = format!(
            "{}'s {symbol} failed: {meaning}. {}",
            self.owner,
            detail.trim()
        );
        Failure::new(message.trim_end())
    }
}
