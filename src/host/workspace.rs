//! The memory that steps work in.

use super::reduce::Operand;

/// The executor keeps the workspace from call to call, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Workspace {
    pub operands: Vec<Operand>,
    pub targets: Vec<*mut u8>,
    /// The vector stays empty. Its capacity holds the staging tile, and then a plan's scratch tiles.
    pub tiles: Vec<CacheLine>,
}

// SAFETY: the pointers are written and used within one step, and mean nothing between steps.
unsafe impl Send for Workspace {}

#[repr(C, align(64))]
pub(super) struct CacheLine([u8; 64]);

impl Workspace {
    /// Makes room for `bytes` of tiles. The memory is not touched until a step writes it.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) {
        self.tiles
            .reserve_exact(bytes.div_ceil(size_of::<CacheLine>()));
    }
}
