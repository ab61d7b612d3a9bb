//! The ordering that an access or a fence asks for, in the terms of PTX's memory model.

/// The threads with which an operation can synchronise.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Scope {
    Block,
    Device,
    System,
}

impl Scope {
    pub fn named(modifier: &str) -> Option<Self> {
        match modifier {
            // No launch here has clusters, so each block is a cluster of its own.
            "cta" | "cluster" => Some(Scope::Block),
            "gpu" | "gl" => Some(Scope::Device),
            "sys" => Some(Scope::System),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Order {
    /// `None` for a plain access, which PTX calls weak. A volatile one is relaxed, at system scope.
    pub scope: Option<Scope>,
    pub acquires: bool,
    pub releases: bool,
}

impl Order {
    pub const WEAK: Self = Self {
        scope: None,
        acquires: false,
        releases: false,
    };

    /// Whether the access is volatile, relaxed, acquiring, releasing or atomic.
    pub fn is_strong(self) -> bool {
        self.scope.is_some()
    }

    /// Whether it makes the block see what other blocks have released.
    pub fn acquires_for_block(self) -> bool {
        self.acquires && self.scope > Some(Scope::Block)
    }

    /// Whether it publishes the block's earlier accesses to other blocks.
    pub fn releases_for_block(self) -> bool {
        self.releases && self.scope > Some(Scope::Block)
    }
}

/// Part or all of an aligned 8-byte word of global memory: the widest access that never tears.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The host address of the word.
    pub word: usize,
    /// The position of the piece's lowest bit in the word.
    pub shift: u32,
    /// The bits of the word that the piece covers.
    pub bits: u64,
}

impl Piece {
    pub fn new(pointer: *mut u8, len: usize) -> Self {
        let shift = 8 * (pointer as u32 % 8);
        Self {
            word: pointer as usize & !7,
            shift,
            bits: u64::MAX >> (64 - 8 * len) << shift,
        }
    }
}
