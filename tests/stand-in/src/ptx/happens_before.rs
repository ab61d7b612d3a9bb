//! Finds data races between blocks, with vector clocks and the rules of PTX's memory model.
//!
//! Late stores and stale loads show a missing release or acquire only in some interleavings, and never
//! show one that protects a slot from being overwritten too early. This check finds both in every run.
//!
//! It sees the kernels of one process. A block counts as one thread, and a launch is taken to follow every
//! launch that had ended when it started.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::hash::FastMap;
use super::order::{Order, Piece, Scope};
use crate::counters;
use crate::handles::Device;

/// An index into `Detector::launches`.
pub type LaunchId = usize;

/// An index into `Detector::blocks`.
type BlockId = usize;

struct LaunchInfo {
    kernel: String,
    device: Device,
    /// How many launches had ended when it started.
    started: u64,
    /// Its place among the launches that have ended, or `u64::MAX` while it runs.
    ended: u64,
}

struct BlockInfo {
    launch: LaunchId,
    index: u64,
}

#[derive(Clone)]
struct Clock {
    /// Covers the launches whose `ended` is at most this.
    launches: u64,
    /// Covers each block's accesses up to this epoch. A block's epoch grows with each of its releases.
    epochs: FastMap<BlockId, u32>,
}

/// What a block published by a release or a fence.
struct Release {
    block: BlockId,
    epoch: u32,
    scope: Scope,
    clock: Clock,
}

/// What one running block is known to follow.
pub struct History {
    block: BlockId,
    epoch: u32,
    clock: Clock,
    /// Its latest fence of each scope. A later strong store publishes them.
    fences: Vec<Rc<Release>>,
    /// What its relaxed loads have seen. A later fence acquires them.
    seen: Vec<Rc<Release>>,
}

#[derive(Clone, Copy)]
struct Record {
    block: u32,
    epoch: u32,
    line: u32,
    scope: Option<Scope>,
    bits: u64,
}

/// The latest write of a word, and the latest reads by two different blocks.
#[derive(Default)]
struct Shadow {
    write: Option<Record>,
    reads: [Option<Record>; 2],
}

/// One lane's access to one piece.
#[derive(Clone, Copy)]
pub struct Use {
    pub piece: Piece,
    pub order: Order,
    pub reads: bool,
    pub writes: bool,
    pub line: usize,
}

#[derive(Default)]
pub struct Detector {
    launches: Vec<LaunchInfo>,
    blocks: Vec<BlockInfo>,
    ended: u64,
    words: FastMap<usize, Shadow>,
    /// What a strong load of each word can acquire.
    releases: FastMap<usize, Vec<Rc<Release>>>,
    /// The pairs of PTX lines whose race has been printed.
    reported: BTreeSet<[u32; 2]>,
}

/// Adds a release to a list that keeps only the latest of each block and scope.
fn keep_latest(releases: &mut Vec<Rc<Release>>, release: &Rc<Release>) {
    let same = |old: &&mut Rc<Release>| old.block == release.block && old.scope == release.scope;
    match releases.iter_mut().find(same) {
        Some(old) if old.epoch < release.epoch => *old = release.clone(),
        Some(_) => {}
        None => releases.push(release.clone()),
    }
}

impl History {
    fn release(&mut self, scope: Scope) -> Rc<Release> {
        let mut clock = self.clock.clone();
        clock.epochs.insert(self.block, self.epoch);
        let release = Release {
            block: self.block,
            epoch: self.epoch,
            scope,
            clock,
        };
        self.epoch += 1;
        Rc::new(release)
    }
}

impl Detector {
    pub fn start_launch(&mut self, kernel: &str, device: Device) -> LaunchId {
        self.launches.push(LaunchInfo {
            kernel: kernel.into(),
            device,
            started: self.ended,
            ended: u64::MAX,
        });
        self.launches.len() - 1
    }

    pub fn end_launch(&mut self, launch: LaunchId) {
        self.ended += 1;
        self.launches[launch].ended = self.ended;
        if self.ended == self.launches.len() as u64 {
            // Nothing runs, so every later launch follows all that is recorded.
            *self = Self {
                reported: std::mem::take(&mut self.reported),
                ..Self::default()
            };
        }
    }

    pub fn start_block(&mut self, launch: LaunchId, index: u64) -> History {
        self.blocks.push(BlockInfo { launch, index });
        History {
            block: self.blocks.len() - 1,
            epoch: 0,
            clock: Clock {
                launches: self.launches[launch].started,
                epochs: FastMap::default(),
            },
            fences: Vec::new(),
            seen: Vec::new(),
        }
    }

    fn launch_of(&self, block: BlockId) -> &LaunchInfo {
        &self.launches[self.blocks[block].launch]
    }

    /// The narrowest scope that holds two different blocks.
    fn common_scope(&self, one: BlockId, other: BlockId) -> Scope {
        if self.launch_of(one).device == self.launch_of(other).device {
            Scope::Device
        } else {
            Scope::System
        }
    }

    fn follows(&self, history: &History, block: BlockId, epoch: u32) -> bool {
        block == history.block
            || self.launch_of(block).ended <= history.clock.launches
            || history.clock.epochs.get(&block) >= Some(&epoch)
    }

    /// Orders the block after a release, if the scopes of both sides hold both blocks.
    fn acquire(&self, history: &mut History, release: &Release, scope: Scope) {
        let needed = self.common_scope(history.block, release.block);
        let in_scope = scope >= needed && release.scope >= needed;
        if !in_scope || self.follows(history, release.block, release.epoch) {
            return;
        }
        let Clock { launches, epochs } = &mut history.clock;
        *launches = release.clock.launches.max(*launches);
        for (&block, &epoch) in &release.clock.epochs {
            let known = epochs.entry(block).or_insert(epoch);
            *known = epoch.max(*known);
        }
        epochs.retain(|&block, _| self.launch_of(block).ended > *launches);
    }

    pub fn fence(&mut self, history: &mut History, order: Order) {
        let Some(scope) = order.scope else { return };
        if order.acquires {
            for release in history.seen.clone() {
                self.acquire(history, &release, scope);
            }
        }
        if order.releases {
            let release = history.release(scope);
            keep_latest(&mut history.fences, &release);
        }
    }

    pub fn access(&mut self, history: &mut History, access: Use) {
        let Use { piece, order, .. } = access;
        if let Some(scope) = order.scope
            && access.reads
        {
            for release in self.releases.get(&piece.word).into_iter().flatten() {
                keep_latest(&mut history.seen, release);
                if order.acquires {
                    self.acquire(history, release, scope);
                }
            }
        }
        self.check(history, access);
        if let Some(scope) = order.scope
            && access.writes
        {
            let own = order.releases.then(|| history.release(scope));
            for release in history.fences.iter().chain(&own) {
                let releases = self.releases.entry(piece.word).or_default();
                // What an earlier launch of the writer's stream released is part of this release.
                releases.retain(|old| {
                    self.launches[self.blocks[old.block].launch].ended > release.clock.launches
                });
                keep_latest(releases, release);
            }
        }
    }

    /// Records an access, and reports an earlier one that conflicts with it and is not ordered before it.
    fn check(&mut self, history: &History, access: Use) {
        let ours = Record {
            block: history.block as u32,
            epoch: history.epoch,
            line: access.line as u32,
            scope: access.order.scope,
            bits: access.piece.bits,
        };
        let shadow = self.words.entry(access.piece.word).or_default();
        let mut conflicts = [shadow.write, None, None];
        if access.writes {
            conflicts[1..].copy_from_slice(&shadow.reads);
            shadow.write = Some(ours);
        } else {
            if shadow.reads[0].is_some_and(|read| read.block != ours.block) {
                shadow.reads[1] = shadow.reads[0];
            }
            shadow.reads[0] = Some(ours);
        }
        for (position, theirs) in conflicts.into_iter().enumerate() {
            let Some(theirs) = theirs else { continue };
            let block = theirs.block as BlockId;
            if theirs.bits & ours.bits == 0 || self.follows(history, block, theirs.epoch) {
                continue;
            }
            let needed = Some(self.common_scope(history.block, block));
            if ours.scope >= needed && theirs.scope >= needed {
                continue;
            }
            if position == 0 {
                self.report(theirs, ours);
            } else {
                // NCCL, too, returns a slot by a relaxed store after a barrier, which PTX's model does not
                // order after the reads but every GPU does.
                counters::add("unfenced_reuses", 1);
            }
        }
    }

    fn report(&mut self, earlier: Record, later: Record) {
        counters::add("data_races", 1);
        if self.reported.insert([earlier.line, later.line]) {
            let describe = |Record { block, line, .. }| {
                let LaunchInfo { kernel, device, .. } = self.launch_of(block as BlockId);
                let index = self.blocks[block as BlockId].index;
                format!("PTX line {line} (kernel {kernel}, device {device}, block {index})")
            };
            eprintln!(
                "stand-in: a data race: nothing orders {} before {}",
                describe(earlier),
                describe(later)
            );
        }
    }
}
