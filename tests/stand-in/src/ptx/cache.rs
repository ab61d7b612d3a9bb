//! Weak memory: a block's own view of global memory, in which stores are late and loads are stale.
//!
//! The threads of a block share the view. It holds aligned 8-byte words, so wider accesses tear. It needs
//! nothing from other blocks, and therefore works between processes and with the host.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use fastrand::Rng;

use super::hash::FastMap;
use super::order::{Order, Piece};

/// The most words that are kept stale, and the most that are held back.
const CAPACITY: usize = 1 << 16;

struct Loaded {
    value: u64,
    /// The value of `Cache::acquires` when it was read.
    acquires: u64,
}

#[derive(Default)]
struct Stored {
    value: u64,
    /// The bits of `value` that were stored.
    bits: u64,
    is_strong: bool,
}

/// All its keys are host addresses of words in regions that the launch keeps mapped.
#[derive(Default)]
pub struct Cache {
    loaded: FastMap<usize, Loaded>,
    /// Stores that no other block can see yet.
    stored: FastMap<usize, Stored>,
    /// The words of `stored` that were stored strongly. They overtake the others.
    strong: Vec<usize>,
    /// How often the block has acquired. Words that were loaded before the latest acquire are invalid.
    acquires: u64,
    /// The value of `acquires` at the latest prefetch.
    prefetched: u64,
    has_loaded_data: bool,
}

fn memory<'a>(word: usize) -> &'a AtomicU64 {
    // SAFETY: the word is aligned and overlaps a checked access, so it lies in a page of a region that the
    // launch keeps mapped for longer than any of its caches lives.
    unsafe { AtomicU64::from_ptr(word as *mut u64) }
}

impl Cache {
    /// A plain load gives the oldest value that it may. A relaxed one does so half of the time.
    pub fn load(&mut self, piece: Piece, order: Order, random: &mut Rng) -> u64 {
        if !order.is_strong() {
            self.has_loaded_data = true;
        } else if !order.acquires {
            self.prefetch();
        }
        if self.loaded.len() >= CAPACITY {
            self.loaded.clear();
        }
        let fresh = Loaded {
            value: memory(piece.word).load(Acquire),
            acquires: self.acquires,
        };
        let mut value = fresh.value;
        let may_be_stale = !order.acquires && (!order.is_strong() || random.bool());
        match self.loaded.get(&piece.word) {
            Some(old) if may_be_stale && old.acquires == self.acquires => value = old.value,
            _ => _ = self.loaded.insert(piece.word, fresh),
        }
        if let Some(own) = self.stored.get(&piece.word) {
            value = value & !own.bits | own.value;
        }
        (value & piece.bits) >> piece.shift
    }

    /// Reads again all that the block has read, before it polls. Without an acquire after the poll, a slot
    /// that the block uses a second time then still shows its earlier contents.
    fn prefetch(&mut self) {
        if self.has_loaded_data && self.prefetched != self.acquires {
            for (&word, loaded) in &mut self.loaded {
                *loaded = Loaded {
                    value: memory(word).load(Acquire),
                    acquires: self.acquires,
                };
            }
            self.prefetched = self.acquires;
            self.has_loaded_data = false;
        }
    }

    /// Returns whether the store changes what the block itself would read.
    pub fn store(&mut self, piece: Piece, value: u64, order: Order) -> bool {
        let value = value << piece.shift & piece.bits;
        let unchanged = match self.stored.get(&piece.word) {
            Some(own) if order.is_strong() && !own.is_strong => false,
            Some(own) => own.bits & piece.bits == piece.bits && own.value & piece.bits == value,
            None => memory(piece.word).load(Acquire) & piece.bits == value,
        };
        if unchanged {
            self.loaded.remove(&piece.word);
            return false;
        }
        if self.stored.len() >= CAPACITY {
            self.release();
        }
        let stored = self.stored.entry(piece.word).or_default();
        stored.value = stored.value & !piece.bits | value;
        stored.bits |= piece.bits;
        if order.is_strong() && !stored.is_strong {
            stored.is_strong = true;
            self.strong.push(piece.word);
        }
        true
    }

    /// Makes the block's view of one word agree with memory, as an atomic operation on it needs.
    pub fn write_back(&mut self, word: usize) {
        self.loaded.remove(&word);
        if let Some(Stored { value, bits, .. }) = self.stored.remove(&word) {
            _ = memory(word).fetch_update(SeqCst, SeqCst, |old| Some(old & !bits | value));
        }
    }

    pub fn acquire(&mut self) {
        self.acquires += 1;
    }

    /// Makes all the block's stores visible.
    pub fn release(&mut self) {
        let words: Vec<_> = self.stored.keys().copied().collect();
        words.into_iter().for_each(|word| self.write_back(word));
        self.strong.clear();
    }

    /// Makes some of the strong stores visible, and returns whether there were any to choose from.
    pub fn publish_some_flags(&mut self, random: &mut Rng) -> bool {
        let mut words = std::mem::take(&mut self.strong);
        let any = !words.is_empty();
        words.retain(|&word| {
            let stays = random.u8(..4) == 0;
            if !stays {
                self.write_back(word);
            }
            stays
        });
        self.strong = words;
        any
    }

    pub fn holds_stores(&self) -> bool {
        !self.stored.is_empty()
    }
}
