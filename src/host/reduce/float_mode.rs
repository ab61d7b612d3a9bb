//! Sets the thread's floating-point mode to the default for the length of a reduction.
//!
//! A program may flush subnormals to zero or change the rounding, as `torch.set_flush_denormal` and
//! libraries built with `-ffast-math` do. Its rank would then get other bits than its peers.

/// While this lives, the thread rounds to nearest, keeps subnormals and traps on nothing.
pub(super) struct DefaultFloatMode {
    /// The mode to go back to, if it was not the default.
    saved: Option<register::Bits>,
}

impl DefaultFloatMode {
    #[inline(always)]
    pub fn enter() -> Self {
        let bits = register::read();
        let saved = (bits & register::MODE != register::DEFAULT).then_some(bits);
        if saved.is_some() {
            // SAFETY: this is the mode that Rust code expects.
            unsafe { register::write(bits & !register::MODE | register::DEFAULT) };
        }
        Self { saved }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(bits) = self.saved {
            // SAFETY: the caller had chosen this mode, and the reduction's arithmetic is done.
            unsafe { register::write(bits) };
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// All bits but the exceptions' flags.
    pub const MODE: Bits = 0xffc0;
    pub const DEFAULT: Bits = 0x1f80;

    #[inline(always)]
    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: the instruction writes the four bytes of `bits`, and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// The reserved bits are as `read` gave them, and the code that follows is fit for the mode.
    #[inline(always)]
    pub unsafe fn write(bits: Bits) {
        // SAFETY: the caller's promise.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// Flushing, rounding, the default NaN, the alternative formats and behaviours, and the traps.
    pub const MODE: Bits = 0x07c8_9f03;
    pub const DEFAULT: Bits = 0;

    #[inline(always)]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: the instruction only reads a register that every program may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// The reserved bits are as `read` gave them, and the code that follows is fit for the mode.
    #[inline(always)]
    pub unsafe fn write(bits: Bits) {
        // SAFETY: the caller's promise.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// On other processors the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) mod register {
    pub type Bits = u32;
    pub const MODE: Bits = 1;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub unsafe fn write(_: Bits) {}
}
