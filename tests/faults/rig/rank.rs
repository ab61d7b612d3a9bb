//! What a process holds, and the things that it is often told to do.

use std::ops::{Deref, DerefMut};

use ringfold::{Communicator, Config, Error, Result};

use super::Call;

/// It dereferences to the communicator, which it must then have.
#[derive(Default)]
pub struct Rank {
    pub comm: Option<Communicator>,
}

impl Rank {
    /// The settings in the environment, and the GPU that `TEST_DEVICE` names.
    pub fn settings() -> Config {
        let mut config = Config::from_env().unwrap();
        config.device = std::env::var("TEST_DEVICE")
            .ok()
            .map(|nth| nth.parse::<usize>().unwrap() % devices());
        config
    }

    /// Joins the job that the environment describes.
    pub fn join(&mut self, (): ()) -> Result<()> {
        self.comm = Some(Communicator::from_launcher(&Self::settings())?);
        Ok(())
    }

    pub fn leave(&mut self, (): ()) {
        self.comm = None;
    }

    pub fn call(&mut self, call: Call) -> Result<()> {
        call.make(self)
    }

    /// Repeats a call until it fails. Whatever is tried after that must return the same error.
    pub fn call_until_failure(&mut self, call: Call) -> Error {
        let error = (0..)
            .find_map(|salt| self.call(Call { salt, ..call }).err())
            .unwrap();
        let later = [
            self.synchronize(),
            self.barrier(),
            self.call(Call::sum(1)),
            self.monitor().check(),
        ];
        assert!(
            later.iter().all(|it| it.as_ref() == Err(&error)),
            "after {error}: {later:?}"
        );
        error
    }

    /// Replaces the communicator by one of the survivors, and returns their old ranks.
    pub fn shrink_away(&mut self, (): ()) -> Result<Vec<usize>> {
        let (smaller, survivors) = self.shrink(&[])?;
        assert_eq!(survivors[smaller.rank()], self.rank());
        self.comm = Some(smaller);
        Ok(survivors)
    }

    /// Forks a child that runs `child` and exits, with status 0 if that returned true.
    pub fn fork(&mut self, child: impl FnOnce(&mut Self) -> bool) -> libc::pid_t {
        // SAFETY: the C library keeps its allocator usable in the child, which never returns from here.
        match unsafe { libc::fork() } {
            0 => {
                let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(self)));
                // SAFETY: exiting is always sound.
                unsafe { libc::_exit(i32::from(!passed.unwrap_or(false))) }
            }
            -1 => panic!("could not fork"),
            child => child,
        }
    }
}

fn devices() -> usize {
    #[cfg(feature = "cuda")]
    return ringfold::cuda::device_count().expect("run `eval \"$(scripts/stand-in-env)\"` first");
    #[cfg(not(feature = "cuda"))]
    panic!("this build has no CUDA");
}

impl Deref for Rank {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.comm.as_ref().unwrap()
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Communicator {
        self.comm.as_mut().unwrap()
    }
}
