//! Runs queued work late, on a background thread, in a seeded random order among queues.
//!
//! A kernel runs in short turns and stays first in its queue until it ends, so kernels of different
//! queues are interleaved. When all kernels spin and all waits are blocked, the thread mostly sleeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::driver::{self, Locked};
use crate::handles::{Device, QueueId};
use crate::ptx::{Grid, Launch, Machine, Turn};
use crate::queues::{LONG, WORK_ARRIVED};
use crate::races::Footprint;
use crate::settings::{BLOCKS_PER_MULTIPROCESSOR, THREADS_PER_MULTIPROCESSOR};
use crate::status::{Fault, Status};
use crate::work::Work;
use crate::{exit, host_functions};

/// The bounds of one sleep between polls.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Kernels that spin get this share of the time, so that they still reach their checks of an abort word.
const SPIN_SHARE: u32 = 10;

/// They poll this often before the first sleep, because a poll of weak memory may be stale.
const POLLS_BEFORE_SLEEP: u32 = 3;

/// After a hook has fired, they spin at full speed for this long.
const FULL_SPEED: Duration = Duration::from_millis(200);

struct RunningKernel {
    grid: Grid,
    started: Instant,
    is_idle: bool,
}

/// A stretch of time in which nothing has made progress.
struct Stall {
    start: Instant,
    polls: u32,
    reported: bool,
}

struct Scheduler {
    driver: Locked,
    machine: Machine,
    kernels: BTreeMap<QueueId, RunningKernel>,
    stall: Option<Stall>,
    /// The thread does not sleep for kernels that spin before this time.
    spins_until: Instant,
}

pub fn start() {
    spawn("stand-in", move || {
        let driver = driver::lock();
        let machine = Machine::new(driver.settings.seed, driver.settings.weak_memory);
        let scheduler = Scheduler {
            driver,
            machine,
            kernels: BTreeMap::new(),
            stall: None,
            spins_until: Instant::now(),
        };
        scheduler.run()
    });
    spawn("stand-in-host", || host_functions::run(end_host_function));
}

/// A panic in the stand-in ends the process, which would otherwise hang.
fn end_host_function(queue: QueueId) {
    let mut driver = driver::lock();
    driver.queues.in_host_function = None;
    driver.finish(queue, Footprint::default());
    WORK_ARRIVED.notify_one();
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    let guarded = || {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
            .map_err(|_| std::process::abort())
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(guarded)
        .expect("a thread for the stand-in");
}

impl Scheduler {
    fn run(mut self) {
        let mut previous = None;
        while !exit::has_shut_down() {
            let is_awake = |id: &QueueId| self.kernels.get(id).is_none_or(|kernel| !kernel.is_idle);
            let ready: Vec<_> = self.driver.ready_queues().filter(is_awake).collect();
            if ready.is_empty() {
                self.wait();
                continue;
            }
            // Mostly stay with one queue, so that it gets far ahead of the others.
            let random = &mut self.machine.random;
            let id = match previous {
                Some(id) if ready.contains(&id) && random.u8(..8) > 0 => id,
                _ => ready[random.usize(..ready.len())],
            };
            previous = Some(id);
            if self.advance(id) {
                self.stall = None;
                if self.machine.random.u8(..8) == 0 {
                    self.wake_kernels();
                }
            }
        }
    }

    /// Runs the first task of a queue, or one turn of it. Returns whether that was progress.
    fn advance(&mut self, id: QueueId) -> bool {
        let (device, _) = id;
        let outcome = match self.driver.first_work(id) {
            _ if self.driver.contexts[device].fault.is_some() => Ok(Footprint::default()),
            Work::Host(function) => {
                self.driver.queues.in_host_function = Some(id);
                host_functions::call(function, Some(id));
                return true;
            }
            Work::Kernel(launch) => match self.kernel_turn(id, launch) {
                Ok(Turn::Ended) => Ok(Footprint::default()),
                Ok(turn) => return turn == Turn::Progressed,
                Err(fault) => Err(fault),
            },
            work => work.run(&mut self.driver, device),
        };
        let mut footprint = outcome.unwrap_or_else(|Fault(status, reason)| {
            let status = status.because(format!("fault on device {device}: {reason}"));
            self.driver.contexts[device].fault = Some(status);
            Footprint::default()
        });
        if let Some(kernel) = self.kernels.remove(&id) {
            footprint = kernel.grid.finish(&mut self.machine);
        }
        self.driver.finish(id, footprint);
        true
    }

    fn kernel_turn(&mut self, id: QueueId, launch: Arc<Launch>) -> Result<Turn, Fault> {
        let (device, _) = id;
        let has_room = self.has_room(device, &launch);
        let Self {
            driver, machine, ..
        } = self;
        let kernel = self.kernels.entry(id).or_insert_with(|| RunningKernel {
            grid: Grid::new(launch, device, machine),
            started: Instant::now(),
            is_idle: false,
        });
        if let Some(limit) = driver.settings.watchdog
            && kernel.started.elapsed() > limit
        {
            let name = &kernel.grid.launch.kernel.name;
            let reason = format!("the display watchdog ended kernel {name} after {limit:?}");
            return Err(Fault(Status::LaunchTimeout, reason));
        }

        let reach = |address, len| Ok(driver::lock().reach(device, address, len)?.region);
        let fuel = driver.hook.as_ref().map(|hook| hook.instructions);
        machine.fuel = fuel.unwrap_or(u64::MAX);
        let turn = driver.unlocked(|| kernel.grid.turn(machine, has_room, &reach))?;
        kernel.is_idle = turn == Turn::Idle;

        if let Some((hook, fuel)) = driver.hook.as_mut().zip(fuel) {
            hook.instructions = hook.instructions.saturating_sub(fuel - machine.fuel);
        }
        if let Some(hook) = driver.hook.take_if(|hook| hook.instructions == 0) {
            driver.unlocked(|| hook.fire());
            self.spins_until = Instant::now() + FULL_SPEED;
        }
        Ok(turn)
    }

    /// Whether a device can hold another block of `launch` beside those that are resident.
    fn has_room(&self, device: Device, launch: &Launch) -> bool {
        let mut blocks = 1;
        let mut threads = launch.threads();
        for (_, RunningKernel { grid, .. }) in self.kernels.range((device, 0)..(device + 1, 0)) {
            blocks += grid.resident_blocks();
            threads += grid.resident_blocks() as u32 * grid.launch.threads();
        }
        let settings = &self.driver.settings;
        blocks <= settings.resident_blocks
            && blocks as u32 <= settings.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
            && threads <= settings.multiprocessors * THREADS_PER_MULTIPROCESSOR
    }

    fn wake_kernels(&mut self) {
        for kernel in self.kernels.values_mut() {
            kernel.is_idle = false;
            kernel.grid.wake();
        }
    }

    /// Called when nothing can run. The host or another process may store to a flag at any time, so
    /// flags are polled, less often the longer nothing happens.
    fn wait(&mut self) {
        if !self.driver.has_work() {
            self.driver.sleep(&WORK_ARRIVED, LONG);
            // Let the caller run ahead, so that there is an order to choose.
            let delay = Duration::from_micros(self.machine.random.u64(50..300));
            self.driver.unlocked(|| thread::sleep(delay));
            self.stall = None;
            return;
        }
        let now = Instant::now();
        let stall = self.stall.get_or_insert(Stall {
            start: now,
            polls: 0,
            reported: false,
        });
        let waited = now - stall.start;
        stall.polls = stall.polls.saturating_add(1);
        if !stall.reported && waited > Duration::from_millis(self.driver.settings.stall_ms) {
            self.driver
                .report_stall(|id| Some(self.kernels.get(&id)?.grid.describe_spins()));
            stall.reported = true;
        }
        let spins = stall.polls <= POLLS_BEFORE_SLEEP || now < self.spins_until;
        if self.kernels.is_empty() || !spins {
            let sleep = (waited / 4).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
            self.driver.sleep(&WORK_ARRIVED, sleep);
            self.spins_until = self.spins_until.max(Instant::now() + sleep / SPIN_SHARE);
        }
        self.wake_kernels();
    }
}
