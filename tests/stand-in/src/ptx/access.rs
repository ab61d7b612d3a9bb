//! A kernel's loads, stores, atomics and fences. Each access is checked for alignment, bounds and reach.

use std::hash::Hasher;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{self, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use fastrand::Rng;

use super::buffer::{Buffer, Location, Window};
use super::cache::Cache;
use super::happens_before::Use;
use super::hash::FastHasher;
use super::kernel::{Access, Kind};
use super::lanes::{Lanes, Mask, WARP, lanes};
use super::order::{Order, Piece};
use super::spaces::{PARAMETERS, Spaces};
use crate::status::{Fault, Status};

/// What an access means for telling a spin from work.
pub enum Effect {
    None,
    /// It changed global memory.
    Stored,
    /// It was strong, and only read.
    Polled(Poll),
}

#[derive(Clone, Copy)]
pub struct Poll {
    /// A hash of all the addresses and values.
    pub hash: u64,
    /// Those of the first lane, for the report of a stall.
    pub address: u64,
    pub value: u64,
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

/// An access whose addresses have been checked.
struct Located {
    pointers: [*mut u8; WARP],
    active: Mask,
    /// The lanes that access global memory.
    global: Mask,
    first_address: u64,
    line: usize,
}

impl Spaces<'_> {
    pub fn fence(&mut self, order: Order) {
        self.release(order);
        atomic::fence(SeqCst);
        self.acquire(order);
        if let (Some(view), Some(detector)) = (&mut self.block.weak, &mut self.machine.detector) {
            detector.fence(&mut view.history, order);
        }
    }

    fn release(&mut self, order: Order) {
        if let Some(view) = &mut self.block.weak
            && order.releases_for_block()
        {
            view.cache.release();
        }
    }

    fn acquire(&mut self, order: Order) {
        if let Some(view) = &mut self.block.weak
            && order.acquires_for_block()
        {
            view.cache.acquire();
        }
    }
}

impl Access {
    /// The bytes that each lane accesses.
    fn size(&self) -> u64 {
        let elements = match &self.kind {
            Kind::Load(values) | Kind::Store(values) => values.len(),
            Kind::Atomic { .. } => 1,
        };
        u64::from(self.element.bits / 8) * elements as u64
    }

    fn reads(&self) -> bool {
        !matches!(self.kind, Kind::Store(_))
    }

    fn writes(&self) -> bool {
        !matches!(self.kind, Kind::Load(_))
    }

    fn address(&self, base: u64) -> u64 {
        base.wrapping_add(self.offset) & self.keep | self.space
    }

    pub fn run(
        &self,
        registers: &mut [Lanes],
        active: Mask,
        line: usize,
        local: &Buffer,
        spaces: &mut Spaces,
    ) -> Result<Effect, Fault> {
        let base = &registers[self.base];
        let mut located = Located {
            pointers: [std::ptr::null_mut(); WARP],
            active,
            global: 0,
            first_address: self.address(base[active.trailing_zeros() as usize]),
            line,
        };
        self.locate(base, &mut located, local, spaces)?;
        spaces.release(self.order);
        // SAFETY: `locate` checked each active lane's bytes for bounds and alignment, in memory that
        // `spaces` or `local` keeps alive, and the size of the word divides that of the access.
        let effect = unsafe {
            match self.size() {
                1 => self.transfer::<AtomicU8>(&located, registers, spaces),
                2 => self.transfer::<AtomicU16>(&located, registers, spaces),
                4 => self.transfer::<AtomicU32>(&located, registers, spaces),
                _ => self.transfer::<AtomicU64>(&located, registers, spaces),
            }
        };
        spaces.acquire(self.order);
        Ok(effect)
    }

    fn locate(
        &self,
        base: &Lanes,
        located: &mut Located,
        local: &Buffer,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        let size = self.size();
        let writes = self.writes();
        let is_strong = self.order.is_strong();
        let mut window = Window::EMPTY;
        for lane in lanes(located.active) {
            let address = self.address(base[lane]);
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
            located.pointers[lane] = window.pointer(address, lane);
            if window.location == Location::Private {
                continue;
            }
            located.global |= 1 << lane;
            spaces
                .grid
                .traffic
                .add(window.location, is_strong, writes, size);
            if is_strong {
                spaces.grid.footprint.uses_flags = true;
            } else if window.location != Location::Pinned {
                spaces.grid.footprint.add(address, size, writes);
            }
        }
        Ok(())
    }

    /// Moves the data in words of type `W`. A vector's elements are packed, so that no word tears.
    ///
    /// # Safety
    /// The pointer of each active lane must be valid and aligned for all the words of the access.
    unsafe fn transfer<W: Word>(
        &self,
        at: &Located,
        registers: &mut [Lanes],
        spaces: &mut Spaces,
    ) -> Effect {
        let pointer = |lane: usize, index: usize| at.pointers[lane].cast::<W>().wrapping_add(index);
        // SAFETY: it is called only for active lanes and words of the access.
        let word = |lane, index| unsafe { &*pointer(lane, index) };
        let piece = |lane, index| Piece::new(pointer(lane, index).cast(), size_of::<W>());
        let bits = self.element.bits;
        let elements_per_word = 8 * size_of::<W>() / bits as usize;
        let cached = if spaces.block.weak.is_some() {
            at.global
        } else {
            0
        };
        let uncached = at.active & !cached;

        let mut words = [0; WARP];
        let mut hash = FastHasher::default();
        let mut hash_reads = |words: &Lanes| {
            for lane in lanes(at.active) {
                hash.write_usize(at.pointers[lane] as usize);
                hash.write_u64(words[lane]);
            }
        };
        let mut changed = false;
        match &self.kind {
            Kind::Load(values) => {
                for (index, values) in values.chunks(elements_per_word).enumerate() {
                    lanes(uncached).for_each(|lane| words[lane] = word(lane, index).get());
                    for lane in lanes(cached) {
                        let piece = piece(lane, index);
                        let (cache, random) = self.cache(piece, at.line, spaces);
                        words[lane] = cache.load(piece, self.order, random);
                    }
                    for (&value, i) in values.iter().zip(0..) {
                        let value = &mut registers[value];
                        lanes(at.active).for_each(|lane| {
                            value[lane] = self.element.extend(words[lane] >> (i * bits))
                        });
                    }
                    if self.order.is_strong() {
                        hash_reads(&words);
                    }
                }
            }
            Kind::Store(values) => {
                for (index, values) in values.chunks(elements_per_word).enumerate() {
                    words = [0; WARP];
                    for (&value, i) in values.iter().zip(0..) {
                        for (word, value) in words.iter_mut().zip(&registers[value]) {
                            *word |= (value & u64::MAX >> (64 - bits)) << (i * bits);
                        }
                    }
                    for lane in lanes(uncached) {
                        changed |= word(lane, index).get() != words[lane];
                        word(lane, index).set(words[lane]);
                    }
                    for lane in lanes(cached) {
                        let piece = piece(lane, index);
                        changed |= self.cache(piece, at.line, spaces).0.store(
                            piece,
                            words[lane],
                            self.order,
                        );
                    }
                }
            }
            Kind::Atomic {
                old,
                operands: [a, b],
                update,
            } => {
                for lane in lanes(cached) {
                    let piece = piece(lane, 0);
                    self.cache(piece, at.line, spaces).0.write_back(piece.word);
                }
                for lane in lanes(at.active) {
                    let update = |held| update(held, registers[*a][lane], registers[*b][lane]);
                    words[lane] = word(lane, 0).change(update);
                    changed |= self.element.extend(update(words[lane]))
                        != self.element.extend(words[lane]);
                    if let Some(old) = old {
                        registers[*old][lane] = words[lane];
                    }
                }
                hash_reads(&words);
            }
        }
        if changed && at.global != 0 {
            Effect::Stored
        } else if !changed && self.order.is_strong() && self.reads() {
            Effect::Polled(Poll {
                hash: hash.finish(),
                address: at.first_address,
                value: words[at.active.trailing_zeros() as usize],
            })
        } else {
            Effect::None
        }
    }

    /// Shows the use of a piece of weak memory to the race detector, and returns the cache that serves it.
    fn cache<'a>(
        &self,
        piece: Piece,
        line: usize,
        spaces: &'a mut Spaces,
    ) -> (&'a mut Cache, &'a mut Rng) {
        let (Some(view), Some(detector)) = (&mut spaces.block.weak, &mut spaces.machine.detector)
        else {
            unreachable!("only a block in weak memory has a cache");
        };
        let access = Use {
            piece,
            order: self.order,
            reads: self.reads(),
            writes: self.writes(),
            line,
        };
        detector.access(&mut view.history, access);
        (&mut view.cache, &mut spaces.machine.random)
    }
}
