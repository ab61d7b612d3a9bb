//! A job in progress: a state machine that runs steps until one would have to wait.

use super::fold::{self, Folder, Operand};
use super::links::Links;
use super::{Executor, Workspace};
use crate::error::{Error, Result};
use crate::job::{Job, Strand, Tile, Tiling};
use crate::link::{Fault, Header};
use crate::os::Interest;
use crate::plan::{Cursor, Place, Source, Step};
use crate::world::World;

/// An output this large would only push everything else out of the cache, so it is written past it.
const STREAMING_BYTES: usize = 8 << 20;

pub(crate) struct Run<'a> {
    pub(super) job: Job<'a>,
    words: [u64; 2],
    folder: Option<Folder>,
    tiling: Tiling,
    cursor: Cursor,
    streaming: bool,
    /// What the last poll stopped at.
    pub(super) obstacle: Obstacle,
}

/// A message that has not come (`Read`), or a queue that has no room (`Write`).
#[derive(Clone, Copy)]
pub(super) struct Obstacle {
    pub peer: usize,
    pub interest: Interest,
}

impl<'a> Run<'a> {
    /// # Safety
    /// Until the run is dropped, the job's addresses are host memory that holds what its layout says, the
    /// output is writable and used by nothing else, and the two overlap only as the collective's form in
    /// place has it. The job's plan is one that the checker accepts.
    #[inline]
    pub unsafe fn new(executor: &mut Executor, mut job: Job<'a>) -> Result<Self> {
        let folder = job
            .reduction
            .as_ref()
            .map(|how| Folder::new(job.call.format, how, executor.world.size()))
            .transpose()?;
        let tiling = job.tiling(executor.slot_bytes);
        executor.workspace.reserve(job.plan.scratch_tiles());
        job.sequence = executor.number(&job);
        let streaming = tiling.tiles > 1
            && tiling.longest * job.plan.chunks().min(executor.world.size()) * job.call.format.size()
                >= STREAMING_BYTES;
        let obstacle = Obstacle { peer: 0, interest: Interest::Read };
        Ok(Self {
            words: job.call.to_words(),
            job,
            folder,
            tiling,
            cursor: Cursor::default(),
            streaming,
            obstacle,
        })
    }

    #[inline]
    pub fn strand(&self) -> Strand {
        self.job.strand
    }

    /// Runs as many steps as it can. Says whether the job is done, and sets `progressed` if any step ran.
    #[inline]
    pub(super) fn poll(&mut self, executor: &mut Executor, progressed: &mut bool) -> Result<bool> {
        let Executor { world, lanes, workspace, .. } = executor;
        let links = &mut lanes[super::lane(self.job.strand)];
        while let Some((step, index)) = self.cursor.current(self.job.plan, self.tiling.tiles) {
            if let Some(tile) = self.job.tile(self.tiling, step.chunk, index) {
                let header =
                    Header::new(self.job.sequence, step.chunk, index, self.job.signature(self.words, tile));
                let turn = Turn { run: self, step, index, tile, header, world };
                if let Some(obstacle) = turn.gather(links, workspace)? {
                    self.obstacle = obstacle;
                    if links.get(obstacle.peer).is_none() && self.open_links(world, links)? {
                        continue;
                    }
                    return Ok(false);
                }
                turn.execute(links, workspace)?;
                *progressed = true;
            }
            self.cursor.advance();
        }
        Ok(true)
    }

    /// Asks for all the plan's links at once, so that they are made side by side. Says whether the one
    /// in the way is there now.
    #[cold]
    fn open_links(&self, world: &World, links: &mut Links) -> Result<bool> {
        for step in self.job.plan.steps() {
            for place in step.sources.iter().map(|source| &source.place).chain(&step.sinks) {
                if let Place::Peer(peer) = *place {
                    links.open(world, peer)?;
                }
            }
        }
        Ok(links.get(self.obstacle.peer).is_some())
    }
}

/// One step on one tile.
struct Turn<'t> {
    run: &'t Run<'t>,
    step: &'t Step,
    index: usize,
    tile: Tile,
    header: Header,
    world: &'t World,
}

impl Turn<'_> {
    /// Finds room for every send and an address for every operand, or the first obstacle.
    #[inline]
    fn gather(&self, links: &mut Links, workspace: &mut Workspace) -> Result<Option<Obstacle>> {
        let Self { step, tile, .. } = *self;
        let bytes = tile.count * self.run.job.width(step.form());
        for &sink in &step.sinks {
            if let Place::Peer(peer) = sink
                && !links.get(peer).is_some_and(|link| link.has_room(bytes))
            {
                return Ok(Some(Obstacle { peer, interest: Interest::Write }));
            }
        }
        workspace.operands.clear();
        for source in &step.sources {
            let ptr = match source.place {
                Place::Peer(peer) => {
                    let bytes = tile.count * self.run.job.width(source.form);
                    let landing = (self.only_copies() && step.sinks[0] == Place::Output)
                        .then_some(tile.output as *mut u8);
                    // SAFETY: the step is about to copy these bytes to this tile of the output, which
                    // `Run::new`'s caller has made ours alone, and the plan no longer needs as input.
                    let message =
                        links.get(peer).map(|link| unsafe { link.receive(&self.header, bytes, landing) });
                    match message.transpose().map_err(|fault| self.explain(peer, fault))?.flatten() {
                        Some(payload) => payload,
                        None => return Ok(Some(Obstacle { peer, interest: Interest::Read })),
                    }
                }
                local => self.address(local, workspace),
            };
            workspace.operands.push(Operand {
                ptr,
                form: source.form,
                own_input: source.place == Place::Input,
            });
        }
        Ok(None)
    }

    /// Folds the gathered operands into all sinks in one pass, sends, and releases what was received.
    #[inline]
    fn execute(&self, links: &mut Links, workspace: &mut Workspace) -> Result<()> {
        let Self { step, tile, run, .. } = *self;
        let (form, copies) = (step.form(), self.only_copies());
        let bytes = tile.count * run.job.width(form);
        let broken = |peer| move |error| self.world.broken(peer, error);

        // A socket has no slot to fold into: it is given the bytes from wherever else they are.
        let mut feeds_socket = false;
        workspace.sinks.clear();
        for &sink in &step.sinks {
            let address = match sink {
                Place::Peer(peer) => {
                    let same_width = |source: &Source| {
                        source.place == sink && run.job.width(source.form) == run.job.width(form)
                    };
                    let reuse = !copies && step.sources.iter().any(same_width);
                    links
                        .get(peer)
                        .map(|link| link.claim(bytes, reuse))
                        .transpose()
                        .map_err(broken(peer))?
                        .flatten()
                }
                local => Some(self.address(local, workspace)),
            };
            feeds_socket |= address.is_none();
            workspace.sinks.extend(address);
        }
        if feeds_socket && !copies && matches!(step.sinks[0], Place::Peer(_)) {
            let staging = workspace.staging();
            workspace.sinks.insert(0, staging);
        }
        let streaming = run.streaming && step.sinks[0] == Place::Output && !feeds_socket;

        let Workspace { operands, sinks, .. } = workspace;
        // SAFETY: each operand and sink is a tile of a buffer that `Run::new`'s caller vouched for, a tile
        // of the workspace, or a slot that is ours until it is sent or released below; all hold this
        // tile in their form. A sink overlaps an operand only by being equal to it, at the same width:
        // the output and the input in place, scratch, a reused slot, or a message that has landed.
        unsafe {
            match &run.folder {
                _ if bytes == 0 || sinks.is_empty() => {}
                Some(folder) if !copies => folder.fold(operands, sinks, tile.count, form, streaming),
                _ => fold::copy(operands[0].ptr, sinks, bytes, streaming),
            }
        }

        let payload = if copies {
            operands[0].ptr
        } else {
            sinks.first().map_or(std::ptr::null(), |&sink| sink.cast_const())
        };
        for &sink in &step.sinks {
            if let Place::Peer(peer) = sink
                && let Some(link) = links.touch(peer)
            {
                // SAFETY: `gather` found room and the link was claimed above. For a socket, `payload` is
                // the operand that was copied or a sink of our own, so it holds the step's `bytes`.
                unsafe { link.send(&self.header, payload, bytes) }.map_err(broken(peer))?;
            }
        }
        for source in &step.sources {
            if let Place::Peer(peer) = source.place
                && let Some(link) = links.touch(peer)
            {
                link.release();
            }
        }
        Ok(())
    }

    #[inline]
    fn only_copies(&self) -> bool {
        self.run.job.only_copies(self.step)
    }

    #[inline]
    fn address(&self, local: Place, workspace: &mut Workspace) -> *mut u8 {
        match local {
            Place::Input => self.tile.input as *mut u8,
            Place::Output => self.tile.output as *mut u8,
            _ => workspace.scratch(self.run.job.plan.scratch_tile(self.step.chunk, self.index)),
        }
    }

    #[cold]
    fn explain(&self, peer: usize, fault: Fault) -> Error {
        match fault {
            Fault::Broken(error) => self.world.broken(peer, error),
            Fault::Unexpected(theirs) => {
                let job = &self.run.job;
                let collective = job.strand == Strand::Collective;
                crate::mismatch::explain(
                    self.world,
                    peer,
                    job.call,
                    job.sequence,
                    collective,
                    self.header,
                    theirs,
                )
            }
        }
    }
}
