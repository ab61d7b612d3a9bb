//! What the copy of the slot queue gets in place of `std`.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

pub use loom::sync;

/// The ordering, or a weaker one if `WEAKEN` holds this number.
pub fn site(number: usize, ordering: Ordering) -> Ordering {
    static WEAKENED: LazyLock<Option<usize>> =
        LazyLock::new(|| std::env::var("WEAKEN").ok()?.parse().ok());
    match ordering {
        _ if *WEAKENED != Some(number) => ordering,
        SeqCst => AcqRel,
        _ => Relaxed,
    }
}

pub mod cell {
    /// A cell whose `get` gives what looks like a raw pointer, but reports each access to loom.
    #[derive(Default)]
    pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

    impl<T: Copy> UnsafeCell<T> {
        pub fn get(&self) -> &Self {
            self
        }

        /// The cell's own address, for the model to turn back into the cell.
        pub fn cast(&self) -> *mut u8 {
            std::ptr::from_ref(self).cast_mut().cast()
        }

        pub fn read(&self) -> T {
            // SAFETY: loom runs one thread at a time, and panics on a race before this closure runs.
            self.0.with(|value| unsafe { *value })
        }

        pub fn write(&self, new: T) {
            // SAFETY: as in `read`.
            self.0.with_mut(|value| unsafe { *value = new });
        }
    }
}
