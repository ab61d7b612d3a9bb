//! What may run next, and who waits for it.

use std::cell::Cell;
use std::sync::{Arc, Condvar};
use std::time::Instant;

use super::state::{Driver, Locked};
use crate::handles::{Device, Handle, QueueId};
use crate::queues::{LONG, Mark, Task, WORK_ARRIVED, reached};
use crate::races::{Clock, Footprint};
use crate::status::Status;
use crate::work::Work;
use crate::{counters, exit};

static WORK_FINISHED: Condvar = Condvar::new();
static CONTEXT_UNLOCKED: Condvar = Condvar::new();

thread_local! {
    /// A queue that this thread's present call has filled past its depth.
    static OVERFILLED: Cell<Option<QueueId>> = const { Cell::new(None) };
}

impl Driver {
    /// Queues `work` to run once the marks in `after` are reached. `stream` picks the queue.
    pub fn enqueue(
        &mut self,
        device: Device,
        stream: Handle,
        mut after: Vec<Mark>,
        work: Work,
    ) -> Mark {
        if self.settings.exit_errors {
            exit::shut_down_first_at_exit();
        }
        after.retain(|mark| !reached(mark));
        let end = Mark::default();
        let clock = self.races.now();
        let id = (
            device,
            stream.checked_rem(self.settings.queues).unwrap_or(stream),
        );
        let queue = self.queues.queues.entry(id).or_default();
        queue.push_back(Task {
            work,
            device,
            stream,
            after,
            clock,
            end: end.clone(),
            asked: self.queues.asked,
        });
        if queue.len() > self.settings.depth {
            OVERFILLED.set(Some(id));
        }
        if queue.len() == 1 {
            WORK_ARRIVED.notify_one();
        }
        end
    }

    /// The marks that are reached when everything now queued on `device` has run.
    pub fn outstanding(&self, device: Device) -> Vec<Mark> {
        let queues = self.queues.queues.range((device, 0)..(device + 1, 0));
        queues
            .filter_map(|(_, queue)| Some(queue.back()?.end.clone()))
            .collect()
    }

    fn first_tasks(&self) -> impl Iterator<Item = (QueueId, &Task)> {
        self.queues
            .queues
            .iter()
            .map(|(id, queue)| (*id, &queue[0]))
    }

    /// Lets all that is queued run, which in the lazy mode it has waited for.
    pub fn release_held_work(&mut self) {
        self.queues.asked += 1;
        if self.settings.lazy {
            WORK_ARRIVED.notify_one();
        }
    }

    fn is_held(&self, task: &Task) -> bool {
        self.settings.lazy && task.asked == self.queues.asked
    }

    fn can_run(&self, task: &Task) -> bool {
        let busy = matches!(task.work, Work::Host(_)) && self.queues.in_host_function.is_some();
        let unblocked = || task.after.iter().all(reached) && task.work.is_ready(self, task.device);
        !busy && !self.is_held(task) && (self.contexts[task.device].fault.is_some() || unblocked())
    }

    pub fn has_work(&self) -> bool {
        !self.queues.queues.is_empty()
    }

    /// The queues whose first task can run, or is running.
    pub fn ready_queues(&self) -> impl Iterator<Item = QueueId> {
        self.first_tasks()
            .filter(|(_, task)| self.can_run(task))
            .map(|(id, _)| id)
    }

    pub fn first_work(&self, id: QueueId) -> Work {
        self.queues.queues[&id][0].work.clone()
    }

    /// Removes the first task of a queue, which has run.
    pub fn finish(&mut self, id: QueueId, footprint: Footprint) {
        let queue = self
            .queues
            .queues
            .get_mut(&id)
            .expect("a running task is in its queue");
        let task = queue.pop_front().expect("no queue is empty");
        if queue.is_empty() {
            self.queues.queues.remove(&id);
        }
        let clock = self.judge(&task, footprint);
        task.end.get_or_init(|| (Instant::now(), clock));
        if self.queues.awaited.iter().any(reached) {
            WORK_FINISHED.notify_all();
        }
    }

    /// Reports a race that a task has run into, and returns its clock.
    fn judge(&mut self, task: &Task, footprint: Footprint) -> Clock {
        let mut clock = task.clock.clone();
        task.after
            .iter()
            .filter_map(|mark| mark.get())
            .for_each(|(_, earlier)| clock.join(earlier));
        if let Work::Wait(flag, _) = &task.work {
            let written = self.races.flags.get(&flag.address);
            match written.filter(|(value, _)| flag.load(self, task.device).ok() == Some(*value)) {
                Some((_, writer)) => clock.join(writer),
                None => clock = self.races.now(),
            }
        }
        if let Some(race) = self.races.enter(task.stream, &mut clock, footprint) {
            counters::add("races", 1);
            if self.settings.strict {
                self.contexts[task.device].fault = Some(Status::LaunchFailed.because(race));
            } else {
                eprintln!("stand-in: {race}");
            }
        }
        if let Work::Write(flag) = &task.work {
            self.races
                .flags
                .insert(flag.address, (flag.value, clock.clone()));
        }
        clock
    }

    /// Prints what each queue waits for. `spins` describes the kernel that a queue is running.
    pub fn report_stall(&self, spins: impl Fn(QueueId) -> Option<String>) {
        counters::add("stalls", 1);
        let mut report = format!("stand-in: process {} is stalled\n", std::process::id());
        for (id, task) in self.first_tasks() {
            let obstacle = match task.work {
                _ if self.is_held(task) => "a query".into(),
                _ if !task.after.iter().all(reached) => "an event or another stream".into(),
                Work::Wait(flag, test) => {
                    let held = flag.load(self, task.device).unwrap_or_default();
                    format!(
                        "the flag at {:#x}: {test:?} {:#x}, but it holds {held:#x}",
                        flag.address, flag.value
                    )
                }
                _ => spins(id).unwrap_or_else(|| "a host function".into()),
            };
            let device = task.device;
            let stream = task.stream;
            let behind = self.queues.queues[&id].len() - 1;
            report += &format!(
                "  device {device}, stream {stream:#x} waits for {obstacle} ({behind} behind)\n"
            );
        }
        eprint!("{report}");
    }
}

impl Locked {
    /// Blocks the caller, without the lock, until every mark is reached.
    pub fn wait_for(&mut self, marks: impl IntoIterator<Item = Mark>) {
        counters::add("host_synchronisations", 1);
        self.block_on(marks);
    }

    /// Ends a call: if it overfilled a queue, the caller is held until the excess has run.
    pub fn wait_for_room(&mut self) {
        let queue = OVERFILLED.take().and_then(|id| self.queues.queues.get(&id));
        let last_in_excess = queue.and_then(|queue| queue.iter().nth_back(self.settings.depth));
        self.block_on(last_in_excess.map(|task| task.end.clone()));
    }

    fn block_on(&mut self, marks: impl IntoIterator<Item = Mark>) {
        for mark in marks {
            self.release_held_work();
            self.queues.awaited.push(mark.clone());
            while !reached(&mark) {
                self.sleep(&WORK_FINISHED, LONG);
            }
            self.queues
                .awaited
                .retain(|other| !Arc::ptr_eq(other, &mark));
        }
    }

    pub fn drain(&mut self, device: Device) {
        self.wait_for(self.outstanding(device));
    }

    /// Drains a device for a load or a free. With `STAND_IN_CONTEXT_LOCK`, other threads' calls in its
    /// context block meanwhile.
    pub fn drain_holding_context_lock(&mut self, device: Device) {
        self.wait_for_context_lock(device);
        self.contexts[device].is_locked = self.settings.context_lock;
        self.drain(device);
        self.contexts[device].is_locked = false;
        CONTEXT_UNLOCKED.notify_all();
    }

    pub fn wait_for_context_lock(&mut self, device: Device) {
        while self.contexts[device].is_locked {
            self.sleep(&CONTEXT_UNLOCKED, LONG);
        }
    }
}
