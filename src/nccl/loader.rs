//! Notices a CUDA driver that the program loads after it has made a communicator without a GPU.
//!
//! Such a communicator must refuse CUDA's memory, so every call has to ask whether the driver is loaded.

/// Tells, for the buffers of one call, whether the driver has to be asked what memory they are in.
#[cfg(not(target_os = "linux"))]
pub struct DriverCheck(());

#[cfg(not(target_os = "linux"))]
impl DriverCheck {
    #[inline(always)]
    pub fn now() -> Self {
        Self(())
    }

    #[inline(always)]
    pub fn may_be_cuda_memory(&self, _address: usize) -> bool {
        !cfg!(target_os = "macos") && ringfold::cuda::is_driver_loaded()
    }
}

#[cfg(target_os = "linux")]
pub use linux::DriverCheck;

/// Looking a library up by name takes microseconds on Linux, which is more than a short call does.
#[cfg(target_os = "linux")]
mod linux {
    use std::cell::Cell;
    use std::ffi::{c_int, c_void};
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    /// An address that a call used while the driver was not loaded, and the coarse time of that call.
    #[derive(Clone, Copy, PartialEq)]
    struct HostAddress {
        address: usize,
        tick: u64,
    }

    const SETS: usize = 16;

    thread_local! {
        /// Each set holds two addresses, so a call's input and output never evict each other.
        static RECENT: [Cell<[HostAddress; 2]>; SETS] =
            const { [const { Cell::new([HostAddress { address: 0, tick: 0 }; 2]) }; SETS] };
    }

    /// Tells, for the buffers of one call, whether the driver has to be asked what memory they are in.
    pub struct DriverCheck {
        tick: u64,
    }

    impl DriverCheck {
        #[inline(always)]
        pub fn now() -> Self {
            Self {
                tick: coarse_clock(),
            }
        }

        /// Even the loader's counter takes a lock that all threads share. So an address that was the host's is
        /// trusted until the coarse clock ticks, at most 10 ms later. Starting the driver takes longer than that.
        #[inline(always)]
        pub fn may_be_cuda_memory(&self, address: usize) -> bool {
            let current = HostAddress {
                address,
                tick: self.tick,
            };
            let hash = (address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let set = (hash >> (u64::BITS - SETS.ilog2())) as usize;
            let [newer, older] = RECENT.with(|recent| recent[set].get());
            if newer == current || older == current {
                return false;
            }
            let is_loaded = is_driver_loaded();
            if !is_loaded {
                RECENT.with(|recent| recent[set].set([current, newer]));
            }
            is_loaded
        }
    }

    /// Looks the driver up by name only if the process has loaded a library since the last time.
    #[inline(never)]
    fn is_driver_loaded() -> bool {
        static LOADS_WITHOUT_DRIVER: AtomicU64 = AtomicU64::new(0);
        // The count is read first. If the driver is loaded in between, the next call sees a new count.
        let loads = libraries_ever_loaded();
        if loads == LOADS_WITHOUT_DRIVER.load(Relaxed) {
            return false;
        }
        let is_loaded = ringfold::cuda::is_driver_loaded();
        if !is_loaded {
            LOADS_WITHOUT_DRIVER.store(loads, Relaxed);
        }
        is_loaded
    }

    fn libraries_ever_loaded() -> u64 {
        unsafe extern "C" fn read_counter(
            library: *mut libc::dl_phdr_info,
            _size: usize,
            counter: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid description, and the pointer that it is given below.
            unsafe { *counter.cast::<u64>() = (*library).dlpi_adds };
            1 // Every library's description has the same counter, so the first is enough.
        }
        let mut counter = 0_u64;
        // SAFETY: `read_counter` gets a pointer to the type that it expects.
        unsafe { libc::dl_iterate_phdr(Some(read_counter), (&raw mut counter).cast()) };
        counter
    }

    #[inline(always)]
    fn coarse_clock() -> u64 {
        let mut now = libc::timespec::default();
        // SAFETY: `now` has room for the time, and every Linux has this clock.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
        (now.tv_sec as u64) << 32 | now.tv_nsec as u64
    }
}
