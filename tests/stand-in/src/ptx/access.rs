//! A kernel's loads, stores and atomics, each checked for alignment, bounds and reach.
//!
//! In a generic address the top four bits name the state space; they are zero for global memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::number::Int;
use super::{Lanes, Launch, Mask, Register, WARP, lanes};
use crate::driver::Device;
use crate::memory::{POISON, Region};
use crate::races::Footprint;
use crate::status::{Fault, Status};

pub const GLOBAL: u64 = 0;
pub const LOCAL: u64 = 1 << 60;
pub const SHARED: u64 = 2 << 60;
pub const PARAMETERS: u64 = 3 << 60;
pub const STATICS: u64 = 4 << 60;
pub const SPACE: u64 = 15 << 60;

/// The shared address of the memory whose size is given at launch.
pub const DYNAMIC_SHARED: u64 = 1 << 20;

/// Finds the region of global memory that holds so many bytes at an address.
pub type Reach<'a> = &'a dyn Fn(u64, usize) -> Result<Arc<Region>, Fault>;

/// The new value of a word, from its old value and two operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub struct Access {
    /// The address is `(base + offset) & keep | space`.
    pub base: Register,
    pub offset: u64,
    pub keep: u64,
    pub space: u64,
    pub element: Int,
    pub kind: Kind,
}

pub enum Kind {
    Load(Vec<Register>),
    Store(Vec<Register>),
    Atomic {
        old: Option<Register>,
        operands: [Register; 2],
        update: Update,
    },
}

/// Bytes aligned for any element.
pub struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self {
            words: vec![0; len.div_ceil(8)],
            len,
        }
    }

    fn holding(bytes: &[u8]) -> Self {
        let mut buffer = Self::new(bytes.len());
        buffer.bytes().copy_from_slice(bytes);
        buffer
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the words cover `len` bytes, and any bytes make a word.
        unsafe { std::slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), self.len) }
    }

    pub fn poison(&mut self) {
        self.bytes().fill(POISON);
    }

    fn window(&mut self, start: u64) -> Window {
        Window {
            start,
            len: self.len as u64,
            host: self.words.as_mut_ptr().cast(),
            lane_stride: 0,
            is_on_device: false,
            is_peer: false,
        }
    }
}

/// A run of generic addresses, and the host memory behind it.
#[derive(Clone, Copy)]
struct Window {
    start: u64,
    len: u64,
    host: *mut u8,
    /// How far apart the lanes' own copies are, in local memory.
    lane_stride: usize,
    is_on_device: bool,
    is_peer: bool,
}

impl Window {
    fn holds(&self, address: u64, size: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.len && size <= self.len - offset
    }
}

/// The memory that a launch can see, apart from the local.
pub struct Spaces<'a> {
    device: Device,
    reach: Reach<'a>,
    /// The regions met so far, which stay mapped until the launch ends.
    regions: Vec<(Window, Arc<Region>)>,
    parameters: Buffer,
    shared: Buffer,
    dynamic_shared: Buffer,
    pub statics: Buffer,
    pub peer_bytes: u64,
    pub footprint: Footprint,
}

impl<'a> Spaces<'a> {
    pub fn new(launch: &Launch, statics: &[u8], device: Device, reach: Reach<'a>) -> Self {
        Self {
            device,
            reach,
            regions: Vec::new(),
            parameters: Buffer::holding(&launch.arguments),
            shared: Buffer::new(launch.kernel.shared_size),
            dynamic_shared: Buffer::new(launch.dynamic_shared),
            statics: Buffer::holding(statics),
            peer_bytes: 0,
            footprint: Footprint::default(),
        }
    }

    pub fn begin_block(&mut self) {
        self.shared.poison();
        self.dynamic_shared.poison();
    }

    /// The window that holds `size` bytes at `address`.
    fn window(&mut self, address: u64, size: u64, local: &mut Buffer) -> Result<Window, Fault> {
        let (name, window) = match address & SPACE {
            LOCAL => {
                let lane_stride = local.len / WARP;
                (
                    "local",
                    Window {
                        len: lane_stride as u64,
                        lane_stride,
                        ..local.window(LOCAL)
                    },
                )
            }
            SHARED if address < SHARED + DYNAMIC_SHARED => ("shared", self.shared.window(SHARED)),
            SHARED => (
                "dynamic shared",
                self.dynamic_shared.window(SHARED + DYNAMIC_SHARED),
            ),
            PARAMETERS => ("parameter", self.parameters.window(PARAMETERS)),
            STATICS => ("module", self.statics.window(STATICS)),
            _ => return self.global_window(address, size),
        };
        if window.holds(address, size) {
            return Ok(window);
        }
        let offset = address - window.start;
        Err(Fault(
            Status::IllegalAddress,
            format!("{size} bytes at offset {offset} overrun {name} memory"),
        ))
    }

    fn global_window(&mut self, address: u64, size: u64) -> Result<Window, Fault> {
        if let Some((window, _)) = self
            .regions
            .iter()
            .find(|(window, _)| window.holds(address, size))
        {
            return Ok(*window);
        }
        let region = (self.reach)(address, size as usize)?;
        let is_peer = region.home().is_some_and(|home| home != self.device);
        let (start, len, host) = (region.address, region.len as u64, region.host as *mut u8);
        let window = Window {
            start,
            len,
            host,
            lane_stride: 0,
            is_on_device: region.home().is_some(),
            is_peer,
        };
        self.regions.push((window, region));
        Ok(window)
    }
}

/// An atomic integer. Other threads and processes may touch the same memory, so all accesses are atomic.
trait Word {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
    fn change(&self, update: impl Fn(u64) -> u64) -> u64;
}

macro_rules! words {
    ($($atomic:ty: $plain:ty),*) => {$(
        impl Word for $atomic {
            fn get(&self) -> u64 {
                self.load(Acquire).into()
            }

            fn set(&self, value: u64) {
                self.store(value as $plain, Release);
            }

            fn change(&self, update: impl Fn(u64) -> u64) -> u64 {
                let update = |old: $plain| Some(update(old.into()) as $plain);
                let (Ok(old) | Err(old)) = self.fetch_update(SeqCst, SeqCst, update);
                old.into()
            }
        }
    )*};
}
words!(AtomicU8: u8, AtomicU16: u16, AtomicU32: u32, AtomicU64: u64);

impl Access {
    pub fn run(
        &self,
        registers: &mut [Lanes],
        mask: Mask,
        local: &mut Buffer,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        let pointers = self.locate(&registers[self.base], mask, local, spaces)?;
        // SAFETY: `locate` checked each active lane's elements for bounds and alignment, in memory that
        // `spaces` or `local` keeps alive, and the word has the element's size.
        unsafe {
            match self.element.bits {
                8 => self.transfer::<AtomicU8>(&pointers, registers, mask),
                16 => self.transfer::<AtomicU16>(&pointers, registers, mask),
                32 => self.transfer::<AtomicU32>(&pointers, registers, mask),
                _ => self.transfer::<AtomicU64>(&pointers, registers, mask),
            }
        }
        Ok(())
    }

    fn locate(
        &self,
        base: &Lanes,
        mask: Mask,
        local: &mut Buffer,
        spaces: &mut Spaces,
    ) -> Result<[*mut u8; WARP], Fault> {
        let (count, writes) = match &self.kind {
            Kind::Load(values) => (values.len(), false),
            Kind::Store(values) => (values.len(), true),
            Kind::Atomic { .. } => (1, true),
        };
        let size = u64::from(self.element.bits / 8) * count as u64;
        let mut pointers = [std::ptr::null_mut(); WARP];
        let mut window = Window {
            len: 0,
            ..local.window(0)
        };
        for lane in lanes(mask) {
            let address = base[lane].wrapping_add(self.offset) & self.keep | self.space;
            if address & (size - 1) != 0 {
                return Err(Fault(
                    Status::MisalignedAddress,
                    format!("{size} bytes at {address:#x} are misaligned"),
                ));
            }
            if !window.holds(address, size) {
                window = spaces.window(address, size, local)?;
                if writes && window.start == PARAMETERS {
                    return Err(Fault(
                        Status::IllegalAddress,
                        "a store to a kernel parameter".into(),
                    ));
                }
            }
            spaces.peer_bytes += if window.is_peer { size } else { 0 };
            if window.is_on_device {
                spaces.footprint.add(address, size, writes);
            }
            pointers[lane] = window
                .host
                .wrapping_add((address - window.start) as usize + lane * window.lane_stride);
        }
        Ok(pointers)
    }

    /// # Safety
    /// The pointer of each lane in `mask` must be valid and aligned for all the words of the access.
    unsafe fn transfer<W: Word>(
        &self,
        pointers: &[*mut u8; WARP],
        registers: &mut [Lanes],
        mask: Mask,
    ) {
        // SAFETY: it is called only for lanes in `mask` and words of the access.
        let word =
            |lane: usize, index: usize| unsafe { &*pointers[lane].cast::<W>().wrapping_add(index) };
        match &self.kind {
            Kind::Load(values) => {
                for (index, &value) in values.iter().enumerate() {
                    let value = &mut registers[value];
                    lanes(mask).for_each(|lane| {
                        value[lane] = self.element.extend(word(lane, index).get())
                    });
                }
            }
            Kind::Store(values) => {
                for (index, &value) in values.iter().enumerate() {
                    let value = &registers[value];
                    lanes(mask).for_each(|lane| word(lane, index).set(value[lane]));
                }
            }
            Kind::Atomic {
                old,
                operands: [a, b],
                update,
            } => {
                for lane in lanes(mask) {
                    let held = word(lane, 0)
                        .change(|held| update(held, registers[*a][lane], registers[*b][lane]));
                    if let Some(old) = old {
                        registers[*old][lane] = held;
                    }
                }
            }
        }
    }
}
