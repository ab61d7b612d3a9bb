//! One step on one tile: receive, reduce and send, in a single pass over the data.

use smallvec::SmallVec;

use super::Workspace;
use super::links::Links;
use super::reduce::{self, Operand};
use super::run::{Obstacle, Run, Stop};
use super::thread_pool::ThreadPool;
use crate::control::World;
use crate::os::Interest;
use crate::plan::job::{OrderingQueue, Tile};
use crate::plan::{Form, Place, Source, Step};
use crate::transport::{Fault, Header, Link};
use crate::types::call::Collective;

/// A step and the tile that it is to run on.
pub(super) struct StepOnTile<'t> {
    pub run: &'t Run,
    pub world: &'t World,
    pub step: &'t Step,
    pub index: usize,
    pub tile: Tile,
    pub header: Header,
}

/// From this size on, a copy costs more than waiting for a loan to come back.
const LENDING_BYTES: usize = 16 << 10;

/// From this size on, a copy for each reader costs more than finding out which page they have read.
const MULTICAST_BYTES: usize = 4 << 10;

/// The form of a step's result, whether that is a mere copy, and whether it is written past the cache.
type How = (Form, bool, bool);

const NO_OPERAND: Operand = Operand {
    ptr: std::ptr::null(),
    form: Form::Term,
    own_input: false,
};
const NO_SINK: *mut u8 = std::ptr::null_mut();

impl StepOnTile<'_> {
    /// Runs the step, or changes nothing if it would have to wait.
    ///
    /// Every arm does the same. The commonest shapes get a copy of their own in which the compiler can
    /// unroll the loops, which halves the cost of a tiny message.
    #[inline(always)]
    pub fn take(&self, links: &mut Links, workspace: &mut Workspace) -> Result<(), Stop> {
        let Workspace {
            operands,
            targets,
            tiles,
        } = workspace;
        let tiles = tiles.as_mut_ptr().cast();
        match (self.step.sources.as_slice(), self.step.sinks.as_slice()) {
            (from @ [_], to @ [_]) => {
                self.pass(from, to, &mut [NO_OPERAND], &mut [NO_SINK], tiles, links)
            }
            (from @ [_], to @ [_, _]) => {
                self.pass(from, to, &mut [NO_OPERAND], &mut [NO_SINK; 2], tiles, links)
            }
            (from @ [_, _], to @ [_]) => {
                self.pass(from, to, &mut [NO_OPERAND; 2], &mut [NO_SINK], tiles, links)
            }
            (from, to) => {
                operands.resize(from.len(), NO_OPERAND);
                targets.resize(to.len(), NO_SINK);
                self.pass(from, to, operands, targets, tiles, links)
            }
        }
    }

    /// `operands` and `targets` have room for an address for each source and sink. `tiles` is the
    /// workspace's memory.
    #[inline(always)]
    fn pass(
        &self,
        sources: &[Source],
        sinks: &[Place],
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        tiles: *mut u8,
        links: &mut Links,
    ) -> Result<(), Stop> {
        let Self { run, tile, .. } = *self;
        let form = Step::form_of(sources, sinks);
        let (bytes, copies) = (tile.count * run.width(form), run.job.copies(sources, form));

        // Wait for room in every queue, and for every message.
        for &sink in sinks {
            if let Place::Peer(peer) = sink
                && !links.get(peer).is_some_and(|link| link.has_room(bytes))
            {
                return Err(Stop::At(Obstacle {
                    peer,
                    interest: Interest::Write,
                }));
            }
        }
        let page = match sinks.len() > 1 && bytes >= MULTICAST_BYTES {
            true => links
                .page_for(
                    sinks,
                    bytes,
                    run.job.call.collective == Collective::Broadcast,
                )
                .map_err(|peer| {
                    Stop::At(Obstacle {
                        peer,
                        interest: Interest::Write,
                    })
                })?,
            false => None,
        };
        for (source, operand) in sources.iter().zip(&mut *operands) {
            let ptr = match source.place {
                Place::Peer(peer) => {
                    let landing =
                        (copies && sinks[0] == Place::Output).then_some(tile.output as *mut u8);
                    self.receive(
                        links.get(peer),
                        peer,
                        tile.count * run.width(source.form),
                        landing,
                    )?
                }
                local => self.address(local, tiles),
            };
            *operand = Operand {
                ptr,
                form: source.form,
                own_input: source.place == Place::Input,
            };
        }

        let loan = if run.lending {
            self.prepare_loans(links, bytes, copies)?
        } else {
            None
        };

        // Find where the result goes. A socket has no slot, and is given the bytes from where else they
        // are: the operand of a copy, a local sink, or the staging tile.
        let (mut found, mut feeds_socket) = (0, false);
        for &sink in sinks {
            let target = match sink {
                Place::Peer(peer)
                    if loan.is_some() && links.get(peer).and_then(Link::lender).is_some() =>
                {
                    None
                }
                Place::Peer(peer) if page.is_some() && links.reads_multicast_buffer(peer) => None,
                Place::Peer(peer) => {
                    let in_place = |source: &Source| {
                        source.place == sink && run.width(source.form) == run.width(form)
                    };
                    let slot = self.claim(
                        links.get(peer),
                        peer,
                        bytes,
                        !copies && sources.iter().any(in_place),
                    )?;
                    feeds_socket |= slot.is_none();
                    slot
                }
                local => Some(self.address(local, tiles)),
            };
            if let Some(target) = target {
                targets[found] = target;
                found += 1;
            }
        }
        if let Some(page) = page {
            targets[found] = page.address;
            found += 1;
        }
        let is_kept = sinks[0].peer().is_none();
        if feeds_socket && !copies && !is_kept {
            targets[found] = tiles;
            found += 1;
        }
        let targets = &targets[..found];
        let streaming = run.streaming && sinks[0] == Place::Output && !feeds_socket;

        // SAFETY: each operand and target is a tile of a buffer that the run's maker vouched for, a tile of
        // the workspace, or a slot or a page that is ours until it is sent or released below; all hold this tile in
        // their form. A target overlaps an operand only by being equal to it, at the same width: the
        // output and the input in place, scratch, a reused slot, or a message that has landed.
        unsafe {
            match &run.thread_pool {
                _ if bytes == 0 => {}
                Some(thread_pool)
                    if !copies || targets.iter().any(|&to| to.cast_const() != operands[0].ptr) =>
                {
                    self.share(thread_pool, operands, targets, (form, copies, streaming));
                }
                _ => self.compute(operands, targets, tile.count, (form, copies, streaming)),
            }
        }
        let payload = match (copies, is_kept) {
            (true, _) => operands[0].ptr,
            (false, true) => targets[0],
            (false, false) => tiles,
        };

        for &sink in sinks {
            let Place::Peer(peer) = sink else { continue };
            if let Some(page) = page
                && links.reads_multicast_buffer(peer)
            {
                links
                    .post(peer, &self.header, page)
                    .map_err(|error| self.fail(peer, error.into()))?;
                continue;
            }
            let Some(link) = links.touch(peer) else {
                continue;
            };
            let sent = match loan.zip(link.lender()) {
                Some((tile, link)) => link.lend(&self.header, tile),
                // SAFETY: the link has room and was claimed above. If it is a socket, `payload` holds the
                // step's bytes.
                None => unsafe {
                    link.send(&self.header, (payload, bytes), || run.sends_next_to(peer))
                },
            };
            sent.map_err(|error| self.fail(peer, error.into()))?;
        }
        for source in sources {
            if let Place::Peer(peer) = source.place
                && let Some(link) = links.touch(peer)
            {
                link.release();
            }
        }
        Ok(())
    }

    /// Reduces or copies `count` elements.
    ///
    /// # Safety
    /// As for [`HostReducer::reduce`](reduce::HostReducer::reduce), and a target overlaps an operand only at the same width.
    #[inline(always)]
    unsafe fn compute(&self, operands: &[Operand], targets: &[*mut u8], count: usize, how: How) {
        let (form, copies, streaming) = how;
        // SAFETY: the caller's promise.
        unsafe {
            match &self.run.reducer {
                Some(reducer) if !copies => {
                    reducer.reduce(operands, targets, count, form, streaming)
                }
                _ => reduce::copy(
                    operands[0].ptr,
                    targets,
                    count * self.run.width(form),
                    streaming,
                ),
            }
        }
    }

    /// [`compute`](Self::compute) on the whole tile, in parts that the thread pool shares.
    ///
    /// # Safety
    /// The same.
    #[inline(never)]
    unsafe fn share(
        &self,
        thread_pool: &ThreadPool,
        operands: &[Operand],
        targets: &[*mut u8],
        how: How,
    ) {
        struct Tile<'t>(&'t StepOnTile<'t>, &'t [Operand], &'t [*mut u8]);
        // SAFETY: the threads only read the turn, and each uses its own part of what the pointers reach.
        unsafe impl Sync for Tile<'_> {}

        let (tile, size) = (
            &Tile(self, operands, targets),
            self.run.job.call.format.size(),
        );
        thread_pool.share(self.tile.count, self.run.part_len(), |start, count| {
            let &Tile(turn, operands, targets) = tile;
            let operands = SmallVec::<[_; 8]>::from_iter(operands.iter().map(|operand| {
                let width = if operand.own_input {
                    size
                } else {
                    turn.run.width(operand.form)
                };
                Operand {
                    ptr: operand.ptr.wrapping_add(start * width),
                    ..*operand
                }
            }));
            let offset = start * turn.run.width(how.0);
            let targets = SmallVec::<[_; 8]>::from_iter(
                targets.iter().map(|target| target.wrapping_add(offset)),
            );
            // SAFETY: the caller's promise, for elements that no other part has.
            unsafe { turn.compute(&operands, &targets, count, how) }
        });
    }

    /// Picks up the operands that are loans, and finds a tile that holds the step's result and can be lent:
    /// one that nothing writes before its borrowers have read it.
    #[inline(never)]
    fn prepare_loans(
        &self,
        links: &mut Links,
        bytes: usize,
        copies: bool,
    ) -> Result<Option<*const u8>, Stop> {
        let Self {
            run, step, tile, ..
        } = *self;
        for peer in step.sources.iter().filter_map(|source| source.place.peer()) {
            let picked_up = links
                .get(peer)
                .and_then(Link::lender)
                .map_or(Ok(()), |link| link.pick_up());
            picked_up.map_err(|error| self.fail(peer, error.into()))?;
        }
        // In place, the output overwrites the input. That is harmless where it puts the same bytes there, or
        // a reduction that cannot have been made before the one reader of this input had read it.
        let input_lasts = match run.job.call.collective {
            Collective::AllToAll => run.job.input != run.job.output,
            folds if folds.reduces() => {
                tile.input != tile.output || run.job.plan.passes_each_input_once()
            }
            _ => true,
        };
        Ok(if bytes < LENDING_BYTES {
            None
        } else if copies && step.reads(Place::Input) && input_lasts {
            Some(tile.input as *const u8)
        } else {
            // A streamed output is in no cache, so a slot is the quicker way to hand it on.
            (step.writes(Place::Output) && !run.streaming).then_some(tile.output as *const u8)
        })
    }

    #[inline(always)]
    fn receive(
        &self,
        link: Option<&mut Link>,
        peer: usize,
        bytes: usize,
        landing: Option<*mut u8>,
    ) -> Result<*const u8, Stop> {
        let absent = Stop::At(Obstacle {
            peer,
            interest: Interest::Read,
        });
        let Some(link) = link else { return Err(absent) };
        if self.run.lingers
            && let Link::Shared(link) = link
        {
            link.linger(bytes);
        }
        // SAFETY: the step is about to copy the message to the landing place, which is this tile of the
        // output. The run's maker has made that ours alone, and the plan no longer needs it as input.
        match unsafe { link.receive(&self.header, bytes, landing) } {
            Ok(Some(payload)) => Ok(payload),
            Ok(None) => Err(absent),
            Err(fault) => Err(self.fail(peer, fault)),
        }
    }

    #[inline(always)]
    fn claim(
        &self,
        link: Option<&mut Link>,
        peer: usize,
        bytes: usize,
        reuse: bool,
    ) -> Result<Option<*mut u8>, Stop> {
        let Some(link) = link else { return Ok(None) };
        link.claim(bytes, reuse)
            .map_err(|error| self.fail(peer, error.into()))
    }

    #[inline(always)]
    fn address(&self, local: Place, tiles: *mut u8) -> *mut u8 {
        match local {
            Place::Input => self.tile.input as *mut u8,
            Place::Output => self.tile.output as *mut u8,
            _ => tiles.wrapping_add(
                (1 + self.run.job.plan.scratch_tile(self.step.chunk, self.index))
                    * self.run.tile_bytes,
            ),
        }
    }

    #[inline(always)]
    fn fail(&self, peer: usize, fault: Fault) -> Stop {
        fail(self.world, self.run, peer, self.header, fault)
    }
}

/// Ends the world with the best account of a fault on the link to `peer`.
#[cold]
fn fail(world: &World, run: &Run, peer: usize, expected: Header, fault: Fault) -> Stop {
    let job = &run.job;
    match fault {
        Fault::Broken(error) => world.broken(peer, error),
        Fault::Unexpected(theirs) => {
            let collective = job.ordering_queue == OrderingQueue::Collective;
            crate::control::mismatch::explain(
                world,
                peer,
                job.call,
                job.sequence,
                collective,
                expected,
                theirs,
            )
        }
    };
    Stop::Failed
}
