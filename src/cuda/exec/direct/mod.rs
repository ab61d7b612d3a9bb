//! Direct access: ranks that are all in one process work on each other's buffers, with no queues.
//!
//! All ranks take part in a collective, and two in a send. Each posts an [`Offer`] of its buffers. The call's
//! [`FusedPlan`] has a *move* for each chunk, and a rank that launches moves is a *worker*. If all offers agree, each
//! worker's stream waits for all other ranks' streams and runs its moves, and every rank's stream waits for the
//! workers. The streams wait only on events, and a rank enqueues a wait only after the event has been recorded.
//!
//! All ranks see the same offers. If the offers do not agree, all ranks run their plans through the queues, where the
//! comparison of headers reports calls that differ.

mod fused_plan;
mod moves;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use smallvec::SmallVec;

use super::launch::Launcher;
use super::task::Task;
use crate::control::World;
use crate::cuda::control_block::ControlBlock;
use crate::cuda::driver::api::lock;
use crate::cuda::driver::device::{Device, Event, Function, Reach};
use crate::cuda::driver::stream::Stream;
use crate::cuda::layout::MAX_FAN;
use crate::cuda::resources::GrowingBuffer;
use crate::plan::job::OrderingQueue;
use crate::transport::backoff::Backoff;
use crate::types::error::Result;
use fused_plan::{FusedPlan, Shape};
use moves::{Offer, Worker};

/// The state that one rank shares with the others, for one ordering queue.
struct Participant {
    /// Its rank in the world.
    rank: usize,
    device: Arc<Device>,
    /// Its offers for odd and for even calls. No rank can get two calls ahead of another.
    offers: [RwLock<Offer>; 2],
    /// The last call that it has posted an offer for, and the last whose moves it has enqueued.
    posted: AtomicU64,
    worked: AtomicU64,
    /// The rank records `ready` where its stream has its buffers ready, and `done` after its moves.
    ready: Event,
    done: Event,
    /// A rank that has withdrawn its buffers. A worker holds this lock while it enqueues.
    withdrawn_by: Mutex<Option<usize>>,
}

/// What a rank shares with the other ranks of its process at join.
pub(super) struct SharedRank {
    pub control: Arc<ControlBlock>,
    /// One for each ordering queue, if all ranks are in this process.
    participants: BTreeMap<OrderingQueue, Arc<Participant>>,
}

impl SharedRank {
    pub fn new(world: &World, device: &Arc<Device>, control: &Arc<ControlBlock>) -> Result<Self> {
        let rank = world.rank();
        let members = world.members();
        let mut participants = BTreeMap::new();
        if members.len() > 1
            && members
                .iter()
                .all(|member| member.process == members[rank].process)
        {
            let peers = (0..members.len()).filter(|&peer| peer != rank);
            let transfers =
                peers.flat_map(|peer| [OrderingQueue::Send(peer), OrderingQueue::Receive(peer)]);
            for ordering_queue in transfers.chain([OrderingQueue::Collective]) {
                let participant = Participant {
                    rank,
                    device: Arc::clone(device),
                    offers: Default::default(),
                    posted: AtomicU64::new(0),
                    worked: AtomicU64::new(0),
                    ready: Event::new(device)?,
                    done: Event::new(device)?,
                    withdrawn_by: Mutex::new(None),
                };
                participants.insert(ordering_queue, Arc::new(participant));
            }
        }
        Ok(Self {
            control: Arc::clone(control),
            participants,
        })
    }
}

/// The participants of the calls on one ordering queue. Their GPUs have peer access to each other.
struct Participants {
    all: Vec<Arc<Participant>>,
    /// The index of this rank in `all`.
    own: usize,
}

impl Participants {
    fn own(&self) -> &Participant {
        &self.all[self.own]
    }

    fn devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.all.iter().map(|participant| &*participant.device)
    }
}

/// One rank's state for direct access.
pub(super) struct DirectAccess {
    participants: BTreeMap<OrderingQueue, Arc<Participants>>,
    send_plan: Arc<FusedPlan>,
    plans: HashMap<Shape, Option<Arc<FusedPlan>>>,
    /// Holds copies of the operands that this GPU's kernels cannot reach.
    staging: GrowingBuffer,
}

impl DirectAccess {
    /// `None` if the `ranks` have shared nothing.
    pub fn new(rank: usize, ranks: Vec<Arc<SharedRank>>) -> Option<Self> {
        let of =
            |rank: usize, ordering_queue| Arc::clone(&ranks[rank].participants[&ordering_queue]);
        let pair = |from, to| {
            vec![
                of(from, OrderingQueue::Send(to)),
                of(to, OrderingQueue::Receive(from)),
            ]
        };
        let participants = |&ordering_queue| {
            let (all, own) = match ordering_queue {
                OrderingQueue::Send(peer) => (pair(rank, peer), 0),
                OrderingQueue::Receive(peer) => (pair(peer, rank), 1),
                _ => (
                    (0..ranks.len())
                        .map(|other| of(other, ordering_queue))
                        .collect(),
                    rank,
                ),
            };
            (ordering_queue, Arc::new(Participants { all, own }))
        };
        Some(Self {
            participants: ranks
                .get(rank)?
                .participants
                .keys()
                .map(participants)
                .collect(),
            send_plan: Arc::new(FusedPlan::send()),
            plans: HashMap::new(),
            staging: GrowingBuffer::default(),
        })
    }

    /// This rank's part in running a task directly, if the task may run that way.
    pub fn call(&mut self, task: &Task, fits_a_queue: bool) -> Option<DirectCall> {
        let participants = self.participants.get(&task.job.ordering_queue)?;
        let plan = match task.job.ordering_queue {
            // A send that fits its queue need not wait for its receive.
            OrderingQueue::Send(_) if fits_a_queue => return None,
            OrderingQueue::Collective if task.steps.steps.is_empty() => return None,
            OrderingQueue::Collective => {
                let shape = Shape::of(&task.job.call, participants.all.len())?;
                let fuse = || {
                    FusedPlan::new(
                        shape,
                        &Vec::from_iter(participants.devices().map(|it| it.ordinal)),
                    )
                    .map(Arc::new)
                };
                self.plans.entry(shape).or_insert_with(fuse).clone()?
            }
            _ => Arc::clone(&self.send_plan),
        };
        Some(DirectCall {
            participants: Arc::clone(participants),
            plan,
            stage: Stage::Unposted,
            number: 0,
            offered_on: None,
        })
    }
}

/// One rank's part in one direct call.
pub(super) struct DirectCall {
    participants: Arc<Participants>,
    plan: Arc<FusedPlan>,
    stage: Stage,
    /// Counts the direct calls of the ordering queue from 1.
    number: u64,
    /// The call's stream, from when the offer is posted until the stream waits for all workers or the call is
    /// declined.
    offered_on: Option<Stream>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unposted,
    Posted,
    Agreed,
}

/// The outcome of a try at a call's next stage.
pub(super) enum Progress {
    Advanced,
    /// The peer that has yet to do its part.
    Awaits(usize),
    /// The call is enqueued.
    Done,
    /// The call must go through the queues.
    Declined,
}

impl DirectCall {
    /// Whether another rank waits for this rank's offer, or `None` once this rank has posted it.
    pub fn is_awaited(&self) -> Option<bool> {
        let own = self.participants.own().posted.load(Relaxed);
        let is_ahead = |other: &Arc<Participant>| other.posted.load(Acquire) > own;
        (self.stage == Stage::Unposted).then(|| self.participants.all.iter().any(is_ahead))
    }

    /// A rank that keeps the call from its next stage.
    pub fn awaited_rank(&self) -> Option<usize> {
        let lags = |count: &AtomicU64| count.load(Acquire) < self.number;
        let participant = match self.stage {
            Stage::Unposted => None,
            Stage::Posted => self
                .participants
                .all
                .iter()
                .find(|other| lags(&other.posted)),
            Stage::Agreed => self.other_workers().find(|other| lags(&other.worked)),
        };
        participant.map(|participant| participant.rank)
    }

    fn other_workers(&self) -> impl Iterator<Item = &Arc<Participant>> {
        let others = self
            .plan
            .workers
            .iter()
            .filter(|&&at| at != self.participants.own);
        others.map(|&at| &self.participants.all[at])
    }

    /// Goes through the next stage, if it can. The rank's context is current.
    ///
    /// # Safety
    /// As for [`Launcher::launch`], for the task, which is the one that this call was made for.
    pub unsafe fn poll(
        &mut self,
        direct: &mut DirectAccess,
        launcher: &mut Launcher,
        task: &Task,
        kernel: Function,
        stream: &Stream,
    ) -> Result<Progress> {
        if let Some(rank) = self.awaited_rank() {
            return Ok(Progress::Awaits(rank));
        }
        match self.stage {
            Stage::Unposted => self.post(task, stream)?,
            Stage::Posted => {
                let participants = Arc::clone(&self.participants);
                let offers = participants
                    .all
                    .iter()
                    .map(|it| it.offers[self.number as usize % 2].read());
                let offers = SmallVec::<[_; MAX_FAN]>::from_iter(
                    offers.map(|it| it.unwrap_or_else(PoisonError::into_inner)),
                );
                let offers =
                    SmallVec::<[_; MAX_FAN]>::from_iter(offers.iter().map(|offer| &**offer));
                if !Offer::agree(&offers, &self.plan) {
                    self.offered_on = None;
                    return Ok(Progress::Declined);
                }
                if self.plan.workers.contains(&participants.own) {
                    let withdrawn_by = lock(&participants.own().withdrawn_by);
                    if let Some(rank) = *withdrawn_by {
                        return Ok(Progress::Awaits(rank));
                    }
                    let devices = &SmallVec::<[_; MAX_FAN]>::from_iter(participants.devices());
                    let staging = &mut direct.staging;
                    // SAFETY: the caller's promise, which each rank has made for the buffers in its offer. None
                    // has withdrawn them, and one that does will wait for `done`.
                    unsafe {
                        self.work(Worker {
                            launcher,
                            staging,
                            task,
                            kernel,
                            stream,
                            devices,
                            offers: &offers,
                        })
                    }?;
                }
                self.stage = Stage::Agreed;
            }
            Stage::Agreed => {
                self.other_workers()
                    .try_for_each(|worker| worker.done.enqueue_wait(stream, 0))?;
                self.offered_on = None;
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::Advanced)
    }

    fn post(&mut self, task: &Task, stream: &Stream) -> Result<()> {
        let own = self.participants.own();
        let number = own.posted.load(Relaxed) + 1;
        let devices = self.participants.devices();
        let is_one_gpu = devices
            .clone()
            .all(|device| device.ordinal == own.device.ordinal);
        let reach = |address| {
            if is_one_gpu {
                Reach::Kernels
            } else {
                own.device.reach_of(address, devices.clone())
            }
        };
        let mut offer = own.offers[number as usize % 2]
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        offer.describe(task, &self.plan, self.participants.own, reach);
        if offer.is_usable() && self.other_workers().next().is_some() {
            own.ready.record(stream, 0)?;
        }
        drop(offer);
        self.stage = Stage::Posted;
        self.number = number;
        self.offered_on = Some(stream.clone());
        own.posted.store(number, Release);
        Ok(())
    }

    /// Enqueues this rank's moves behind the other ranks' streams.
    ///
    /// # Safety
    /// The offers agree, and their buffers stay valid until the worker's stream has passed `done`.
    unsafe fn work(&self, mut worker: Worker) -> Result<()> {
        let Participants { all, own } = &*self.participants;
        let stream = worker.stream;
        let mut others = all.iter().enumerate().filter(|(at, _)| at != own);
        let enqueued = others
            .try_for_each(|(_, other)| other.ready.enqueue_wait(stream, 0))
            .and_then(|()| {
                // SAFETY: the caller's promise.
                unsafe { worker.enqueue(&self.plan, *own) }
            });
        // Even after an error some moves may run, and the other ranks must be able to wait for them.
        let marked = all[*own]
            .done
            .record(stream, 0)
            .inspect_err(|_| _ = stream.wait());
        enqueued.and(marked)?;
        all[*own].worked.store(self.number, Release);
        Ok(())
    }
}

impl Drop for DirectCall {
    /// A rank that fails during a call may free its buffers next. So the rank withdraws its buffers from every
    /// worker, and its stream waits for the moves that are already enqueued.
    fn drop(&mut self) {
        let Some(stream) = self.offered_on.take() else {
            return;
        };
        let own = self.participants.own();
        for worker in self.other_workers() {
            *lock(&worker.withdrawn_by) = Some(own.rank);
            if own
                .device
                .within(|| worker.done.enqueue_wait(&stream, 0))
                .is_err()
            {
                let mut backoff = Backoff::polling();
                while worker.done.is_reached() == Ok(false) {
                    backoff.pause();
                }
            }
        }
    }
}
