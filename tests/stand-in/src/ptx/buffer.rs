//! The bytes of a private state space, and the windows through which a kernel sees any memory.

use std::sync::atomic::AtomicU64;

use crate::memory::POISON;

/// Bytes aligned for any element.
#[derive(Default)]
pub struct Buffer {
    pub words: Vec<AtomicU64>,
    pub len: usize,
}

impl Buffer {
    pub fn poisoned(len: usize) -> Self {
        let word = || AtomicU64::new(u64::from_ne_bytes([POISON; 8]));
        Self {
            words: std::iter::repeat_with(word).take(len.div_ceil(8)).collect(),
            len,
        }
    }

    pub fn holding(bytes: &[u8]) -> Self {
        let word = |chunk: &[u8]| {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            AtomicU64::new(u64::from_ne_bytes(word))
        };
        Self {
            words: bytes.chunks(8).map(word).collect(),
            len: bytes.len(),
        }
    }

    pub fn window(&self, start: u64) -> Window {
        Window {
            start,
            len: self.len as u64,
            host: self.words.as_ptr().cast_mut().cast(),
            ..Window::EMPTY
        }
    }
}

/// Where memory is, as seen from a kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    /// Not global memory: local, shared, the parameters or the module's variables.
    Private,
    OwnDevice,
    Peer,
    Pinned,
}

/// A run of generic addresses, and the host memory behind it.
#[derive(Clone, Copy)]
pub struct Window {
    pub start: u64,
    pub len: u64,
    pub host: *mut u8,
    /// How far apart the lanes' own copies are, in local memory.
    pub lane_stride: usize,
    pub location: Location,
}

impl Window {
    pub const EMPTY: Self = Self {
        start: 0,
        len: 0,
        host: std::ptr::null_mut(),
        lane_stride: 0,
        location: Location::Private,
    };

    pub fn holds(&self, address: u64, size: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.len && size <= self.len - offset
    }

    pub fn pointer(&self, address: u64, lane: usize) -> *mut u8 {
        self.host
            .wrapping_add((address - self.start) as usize + lane * self.lane_stride)
    }
}
