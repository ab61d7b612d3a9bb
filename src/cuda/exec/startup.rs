//! Making a rank's executor at join.
//!
//! That runs work on the GPU, which cannot overtake another communicator's receive in the same hardware queue. The
//! sender may be waiting for the join to return. So if any rank has such work pending, all ranks finish on a thread.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::executor::{Executor, spawn};
use crate::control::World;
use crate::cuda::control_block::ControlBlock;
use crate::cuda::driver::api::lock;
use crate::cuda::driver::device::Device;
use crate::cuda::transport::connect::Opened;
use crate::types::error::{Error, Result};

/// How long the join waits for the thread. Pending work seldom holds it up, and errors then come from the join.
const JOIN_LIMIT: Duration = Duration::from_secs(1);
/// How often a caller that waits for the thread looks whether the world has failed.
const TICK: Duration = Duration::from_millis(25);

pub(crate) enum Startup {
    Done(Box<Executor>),
    Unfinished(Unfinished),
}

/// An executor that a thread is making.
pub(crate) struct Unfinished {
    world: Arc<World>,
    outcome: Mutex<Receiver<Result<Box<Executor>>>>,
}

impl Startup {
    /// Every rank of the world must call it, each with a device.
    pub fn new(world: &Arc<World>, ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let opened = Opened::new(world, ControlBlock::any_awaits_a_peer(ordinal))?;
        if !opened.any_is_busy() {
            return Ok(Self::Done(Box::new(Executor::new(world, device, opened)?)));
        }
        let (sender, outcome) = mpsc::channel();
        let unfinished = Unfinished {
            world: Arc::clone(world),
            outcome: Mutex::new(outcome),
        };
        let world = Arc::clone(world);
        spawn("ringfold-set-up", move || {
            let why = "meanwhile its process is setting up the GPU for a new communicator, which cannot overtake \
                       this wait in a hardware queue; use the new communicator after this call has its peer";
            let make = || Executor::new(&world, Arc::clone(&device), opened);
            let made = device.behind_pending_work(why, make);
            let _ = sender.send(made.map(Box::new).map_err(|error| world.fail(error)));
        })?;
        match unfinished.wait_for(JOIN_LIMIT) {
            Some(made) => made.map(Self::Done),
            None => Ok(Self::Unfinished(unfinished)),
        }
    }
}

impl Unfinished {
    /// Waits for the executor, or until the world fails. It can be had only once.
    pub fn wait(&self) -> Result<Box<Executor>> {
        loop {
            self.world.check()?;
            if let Some(made) = self.wait_for(TICK) {
                return made;
            }
        }
    }

    fn wait_for(&self, limit: Duration) -> Option<Result<Box<Executor>>> {
        match lock(&self.outcome).recv_timeout(limit) {
            Ok(made) => Some(made),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(self.world.fail(Error::Lost {
                rank: self.world.rank(),
                cause: "it panicked while it set up its GPU".into(),
            }))),
        }
    }
}
