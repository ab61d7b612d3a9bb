//! Ringfold behind the functions of its C library. A comparison enters both libraries in this way, so that
//! neither is spared the cost of checking a C call's arguments.

use std::ffi::c_void;
use std::sync::LazyLock;

use ringfold::Communicator;
use ringfold::nccl::exports;
use ringfold::nccl::handle::Handle;

use super::nccl::{Api, Nccl};
use crate::cli::bench::calls::buffers::RankBuffers;

macro_rules! by_name {
    ($name:expr; $($function:ident)*) => {
        match $name {
            $(stringify!($function) => Some(exports::$function as *const c_void),)*
            _ => None,
        }
    };
}

static BUILT_IN: LazyLock<Api> = LazyLock::new(|| {
    let find = |name: &str| {
        by_name!(name;
            ncclGetErrorString ncclGetLastError ncclGroupStart ncclGroupEnd ncclSend ncclRecv
            ncclAllReduce ncclReduceScatter ncclReduce ncclBroadcast ncclGather ncclScatter ncclAllGather ncclAlltoAll
        )
    };
    // SAFETY: these are the functions that `libnccl.so.2` exports, with NCCL's signatures.
    unsafe { Api::resolve("Ringfold", find) }
});

/// A C handle for each of a worker's communicators.
pub struct CEntry {
    handles: Vec<&'static Handle>,
    pub library: Nccl,
}

impl CEntry {
    /// The handles hold the communicators until they are taken out.
    pub fn new(communicators: &mut Vec<Communicator>, ranks: &[RankBuffers]) -> Option<Self> {
        let handles = Vec::from_iter(communicators.drain(..).map(|it| Handle::ready(it.into())));
        let pointers = handles
            .iter()
            .map(|&it| std::ptr::from_ref(it).cast_mut().cast());
        let library = Nccl::of_handles(&BUILT_IN, pointers, ranks);
        Some(Self { handles, library })
    }

    /// Moves the communicators out of the handles, if they are there.
    pub fn take_out(&self, communicators: &mut Vec<Communicator>) {
        let taken = self.handles.iter().filter_map(|handle| handle.take_out());
        communicators.extend(taken.map(|communicator| *communicator));
    }

    pub fn put_back(&self, communicators: &mut Vec<Communicator>) {
        for (handle, communicator) in self.handles.iter().zip(communicators.drain(..)) {
            handle.put_back(communicator.into());
        }
    }
}
