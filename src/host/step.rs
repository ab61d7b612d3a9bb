//! One step on one tile: wait for room, receive, reduce, and publish.
//! The third phase begins by claiming the slots that it writes. The data are passed over once.

use smallvec::SmallVec;

use super::links::Links;
use super::reduce::{self, Operand};
use super::run::{Run, Stop};
use super::workspace::Workspace;
use crate::control::World;
use crate::plan::job::Tile;
use crate::plan::{Form, Place, Source, Step};
use crate::transport::thread_pool::ThreadPool;
use crate::transport::{Fault, Header, Link, Page};

/// A multicast message of this size or more is written once. Below it, a copy for each reader costs
/// less than finding a page that all have released.
const MULTICAST_BYTES: usize = 4 << 10;

/// A step and the tile that it is to run on.
pub(super) struct StepOnTile<'t> {
    pub run: &'t Run,
    pub world: &'t World,
    pub step: &'t Step,
    pub index: usize,
    /// For a step on several chunks, their tiles joined.
    pub tile: Tile,
    pub header: Header,
}

/// The shape of a step, which each of its phases needs.
#[derive(Clone, Copy)]
struct StepShape<'t> {
    sources: &'t [Source],
    sinks: &'t [Place],
    /// The form of the result, and the size of a message that holds it.
    form: Form,
    bytes: usize,
    /// Whether the result is the only operand's bytes, unchanged.
    copies: bool,
    /// Whether those bytes are an unscaled term, which its factor follows in a message.
    has_trailer: bool,
    /// Whether the step has one chunk. Its result then lies in one piece wherever it is stored.
    is_contiguous: bool,
    /// The workspace's memory: the staging tile, and then the scratch tiles.
    workspace: *mut u8,
}

/// Where the result of a step goes.
struct Destinations<'t> {
    /// The addresses to write it to. The local sink, if there is one, comes first.
    targets: &'t mut [*mut u8],
    /// Where sockets take it from once it is written.
    payload: *const u8,
    /// Whether the first target is written past the cache.
    streaming: bool,
}

const NO_OPERAND: Operand = Operand {
    ptr: std::ptr::null(),
    form: Form::Term,
    factor: None,
};
const NO_TARGET: *mut u8 = std::ptr::null_mut();

impl StepOnTile<'_> {
    /// Runs the step, or changes nothing if it would have to wait.
    ///
    /// All arms of the match run the same phases. The commonest shapes have arms of their own, so that the
    /// compiler unrolls the loops over sources and sinks, which halves the cost of a tiny message.
    #[inline(always)]
    pub fn run(&self, links: &mut Links, workspace: &mut Workspace) -> Result<(), Stop> {
        let Workspace {
            operands,
            targets,
            tiles,
        } = workspace;
        let tiles = tiles.as_mut_ptr().cast();
        let step = self.step;
        match (step.chunks(), &step.sources[..], &step.sinks[..]) {
            ([_], from @ [_], to @ [_]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND],
                &mut [NO_TARGET],
                links,
            ),
            ([_], from @ [_], to @ [_, _]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND],
                &mut [NO_TARGET; 2],
                links,
            ),
            ([_], from @ [_, _], to @ [_]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND; 2],
                &mut [NO_TARGET],
                links,
            ),
            (chunks, from, to) => {
                operands.resize(from.len(), NO_OPERAND);
                targets.resize(to.len(), NO_TARGET);
                self.run_phases(
                    self.shape(from, to, chunks.len() == 1, tiles),
                    operands,
                    targets,
                    links,
                )
            }
        }
    }

    #[inline(always)]
    fn shape<'p>(
        &self,
        sources: &'p [Source],
        sinks: &'p [Place],
        is_contiguous: bool,
        workspace: *mut u8,
    ) -> StepShape<'p> {
        let form = Step::form_of(sources, sinks);
        let has_trailer = self.run.trailer_bytes(form) > 0;
        StepShape {
            sources,
            sinks,
            form,
            bytes: self.message_bytes(form),
            copies: has_trailer || self.run.job.copies(sources, form),
            has_trailer,
            is_contiguous,
            workspace,
        }
    }

    #[inline(always)]
    fn message_bytes(&self, form: Form) -> usize {
        self.tile.count * self.run.width(form) + self.run.trailer_bytes(form)
    }

    /// `operands` and `targets` have room for an address for each source and sink.
    #[inline(always)]
    fn run_phases(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        links: &mut Links,
    ) -> Result<(), Stop> {
        let page = self.wait_for_room(shape, links)?;
        self.receive(shape, operands, links)?;
        let mut destinations = self.claim(shape, operands, targets, page, links)?;
        if shape.has_trailer {
            for target in &*destinations.targets {
                let trailer = target
                    .wrapping_add(shape.bytes - size_of::<u64>())
                    .cast::<u64>();
                // SAFETY: a term has no local sink, so each target is a slot, a page or the staging tile, with
                // room for the whole message. A copy reuses no slot, so nothing reads these bytes.
                unsafe { trailer.write_unaligned(operands[0].factor.unwrap_or_default()) };
            }
        }
        // SAFETY: each operand and target is a tile of a buffer that `Run::start` was promised, a tile of
        // the workspace, or a slot or a page that is ours until `publish`; all hold this tile in their
        // form. A target overlaps an operand only by being equal to it, at the same width: the output and
        // the input in place, scratch, a reused slot, or a message that was received into the output.
        unsafe {
            match shape.is_contiguous {
                true => self.reduce(shape, operands, &destinations, self.tile.count),
                false => self.reduce_each_chunk(shape, operands, &mut destinations),
            }
        }
        self.publish(shape, destinations.payload, page, links)
    }

    /// Stops unless every queue to a sink has room. Returns the page that a multicast is to be written on.
    #[inline(always)]
    fn wait_for_room(&self, shape: StepShape, links: &mut Links) -> Result<Option<Page>, Stop> {
        for &sink in shape.sinks {
            if let Place::Peer(peer) = sink
                && !links
                    .get(peer)
                    .is_some_and(|link| link.has_room(shape.bytes))
            {
                return Err(Stop::for_room(peer));
            }
        }
        if shape.sinks.len() > 1 && self.step.is_multicast && shape.bytes >= MULTICAST_BYTES {
            return links
                .page_for(self.step, shape.bytes)
                .map_err(Stop::for_room);
        }
        Ok(None)
    }

    /// Finds the address of each operand, and stops if a message has not come.
    #[inline(always)]
    fn receive(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        links: &mut Links,
    ) -> Result<(), Stop> {
        // A socket can put a message that is only copied straight into the output.
        let is_for_output = shape.is_contiguous && shape.copies && shape.sinks[0] == Place::Output;
        let landing = is_for_output.then_some(self.tile.output as *mut u8);
        for (source, operand) in shape.sources.iter().zip(operands) {
            let ptr = match source.place {
                Place::Peer(peer) => self.receive_from(links, peer, source.form, landing)?,
                local => self.address(shape, local, self.step.chunks()[0], self.tile),
            };
            let factor = match source.place {
                Place::Input => self.run.factor,
                Place::Peer(_) if self.run.trailer_bytes(source.form) > 0 => {
                    let trailer = ptr.wrapping_add(self.tile.count * self.run.width(source.form));
                    // SAFETY: the message that was just received ends with its trailer.
                    Some(unsafe { trailer.cast::<u64>().read_unaligned() })
                }
                _ => None,
            };
            *operand = Operand {
                ptr,
                form: source.form,
                factor,
            };
        }
        Ok(())
    }

    #[inline(always)]
    fn receive_from(
        &self,
        links: &mut Links,
        peer: usize,
        form: Form,
        landing: Option<*mut u8>,
    ) -> Result<*const u8, Stop> {
        let bytes = self.message_bytes(form);
        let link = links.get(peer).ok_or(Stop::for_message(peer))?;
        if self.run.spins_in_step
            && let Link::Shared(link) = link
        {
            link.spin_for_message(bytes);
        }
        // SAFETY: the step is about to copy the message to the landing place, which is this tile of the
        // output. `Run::start` was promised sole use of it, and the plan no longer needs it as input.
        match unsafe { link.receive(&self.header, bytes, landing) } {
            Ok(payload) => payload.ok_or(Stop::for_message(peer)),
            Err(fault) => Err(self.fail(peer, fault)),
        }
    }

    /// Finds where the result is to be written, and claims a slot on each link that has slots.
    #[inline(always)]
    fn claim<'d>(
        &self,
        shape: StepShape,
        operands: &[Operand],
        targets: &'d mut [*mut u8],
        page: Option<Page>,
        links: &mut Links,
    ) -> Result<Destinations<'d>, Stop> {
        let mut found = 0;
        let mut push = |target| {
            targets[found] = target;
            found += 1;
        };
        let mut feeds_socket = false;
        for &sink in shape.sinks {
            match sink {
                Place::Peer(peer) if page.is_some() && links.reads_multicast_buffer(peer) => {}
                Place::Peer(peer) => match self.claim_slot(shape, peer, links)? {
                    Some(slot) => push(slot),
                    None => feeds_socket = true,
                },
                local => push(self.address(shape, local, self.step.chunks()[0], self.tile)),
            }
        }
        if let Some(page) = page {
            push(page.address);
        }

        // A socket has no slot. It takes the bytes from the operand of a copy, or from the local sink. If
        // neither holds them in one piece, the step writes them to the staging tile too.
        let is_stored = shape.sinks[0].peer().is_none();
        let payload = if !feeds_socket || shape.is_contiguous && shape.copies && !shape.has_trailer
        {
            operands[0].ptr
        } else if shape.is_contiguous && is_stored {
            targets[0]
        } else {
            push(shape.workspace);
            shape.workspace
        };
        Ok(Destinations {
            targets: &mut targets[..found],
            payload,
            streaming: self.run.streaming && shape.sinks[0] == Place::Output && !feeds_socket,
        })
    }

    /// The slot for the message to `peer`, or `None` if its link is a socket.
    #[inline(always)]
    fn claim_slot(
        &self,
        shape: StepShape,
        peer: usize,
        links: &mut Links,
    ) -> Result<Option<*mut u8>, Stop> {
        // A reduction that answers the peer can overwrite the peer's own message, which is in our cache.
        let is_overwritable = |source: &Source| {
            source.place == Place::Peer(peer)
                && self.run.width(source.form) == self.run.width(shape.form)
        };
        let reuse = !shape.copies && shape.sources.iter().any(is_overwritable);
        let slot = links
            .get(peer)
            .map_or(Ok(None), |link| link.claim(shape.bytes, reuse));
        slot.map_err(|error| self.fail(peer, error.into()))
    }

    /// Reduces or copies `count` elements, with the thread pool's help if the run has one.
    ///
    /// # Safety
    /// As for [`HostReducer::reduce`](reduce::HostReducer::reduce), and a target overlaps an operand only at the same width.
    #[inline(always)]
    unsafe fn reduce(
        &self,
        shape: StepShape,
        operands: &[Operand],
        to: &Destinations,
        count: usize,
    ) {
        let has_work = || {
            !shape.copies
                || to
                    .targets
                    .iter()
                    .any(|&to| to.cast_const() != operands[0].ptr)
        };
        // SAFETY: the caller's promise.
        unsafe {
            match &self.run.thread_pool {
                _ if count == 0 => {}
                Some(pool) if has_work() => {
                    self.reduce_in_parallel(pool, shape, operands, to, count)
                }
                _ => self.reduce_here(shape, operands, to.targets, count, to.streaming),
            }
        }
    }

    /// [`reduce`](Self::reduce) for each of the step's chunks. Messages hold the chunks' tiles one after
    /// another, and each local place has them apart.
    ///
    /// # Safety
    /// The same, for each tile.
    #[inline(never)]
    unsafe fn reduce_each_chunk(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        to: &mut Destinations,
    ) {
        let run = self.run;
        for &chunk in self.step.chunks() {
            let Some(tile) = run.job.tile(run.tiling, chunk, self.index) else {
                continue;
            };
            for (source, operand) in shape.sources.iter().zip(&mut *operands) {
                if source.place.peer().is_none() {
                    operand.ptr = self.address(shape, source.place, chunk, tile);
                }
            }
            if shape.sinks[0].peer().is_none() {
                to.targets[0] = self.address(shape, shape.sinks[0], chunk, tile);
            }
            // SAFETY: the caller's promise.
            unsafe { self.reduce(shape, operands, to, tile.count) };
            self.skip(shape, operands, to.targets, tile.count);
        }
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(never)]
    unsafe fn reduce_in_parallel(
        &self,
        pool: &ThreadPool,
        shape: StepShape,
        operands: &[Operand],
        to: &Destinations,
        count: usize,
    ) {
        struct Shared<'t>(
            &'t StepOnTile<'t>,
            StepShape<'t>,
            &'t [Operand],
            &'t Destinations<'t>,
        );
        // SAFETY: the threads only read these, and each uses its own part of what the pointers reach.
        unsafe impl Sync for Shared<'_> {}

        let shared = &Shared(self, shape, operands, to);
        pool.share(count, self.run.part_len(), |start, count| {
            let &Shared(step, shape, operands, to) = shared;
            let mut operands = SmallVec::<[_; 8]>::from_slice(operands);
            let mut targets = SmallVec::<[_; 8]>::from_slice(to.targets);
            step.skip(shape, &mut operands, &mut targets, start);
            // SAFETY: the caller's promise, for elements that no other part has.
            unsafe { step.reduce_here(shape, &operands, &targets, count, to.streaming) }
        });
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(always)]
    unsafe fn reduce_here(
        &self,
        shape: StepShape,
        operands: &[Operand],
        targets: &[*mut u8],
        count: usize,
        streaming: bool,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.run.reducer {
                Some(reducer) if !shape.copies => {
                    reducer.reduce(operands, targets, count, shape.form, streaming)
                }
                _ => reduce::copy(
                    operands[0].ptr,
                    targets,
                    count * self.run.width(shape.form),
                    streaming,
                ),
            }
        }
    }

    /// Moves every address on by `count` elements.
    fn skip(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        count: usize,
    ) {
        for operand in operands {
            operand.ptr = operand
                .ptr
                .wrapping_add(count * self.run.width(operand.form));
        }
        for target in targets {
            *target = target.wrapping_add(count * self.run.width(shape.form));
        }
    }

    /// Sends the result to every peer among the sinks, and releases the messages that were received.
    #[inline(always)]
    fn publish(
        &self,
        shape: StepShape,
        payload: *const u8,
        page: Option<Page>,
        links: &mut Links,
    ) -> Result<(), Stop> {
        for &sink in shape.sinks {
            let Place::Peer(peer) = sink else { continue };
            let sent = match page {
                Some(page) if links.reads_multicast_buffer(peer) => {
                    links.send_page(peer, &self.header, page)
                }
                // SAFETY: the link has room, and `claim` has run. If it is a socket, `payload` holds the
                // step's bytes.
                _ => links.get_and_mark(peer).map_or(Ok(()), |link| unsafe {
                    link.send(&self.header, (payload, shape.bytes), || {
                        self.run.sends_next_to(peer)
                    })
                }),
            };
            sent.map_err(|error| self.fail(peer, error.into()))?;
        }
        for source in shape.sources {
            if let Place::Peer(peer) = source.place
                && let Some(link) = links.get_and_mark(peer)
            {
                link.release();
            }
        }
        Ok(())
    }

    /// Where a local place has this `tile` of `chunk`.
    #[inline(always)]
    fn address(&self, shape: StepShape, local: Place, chunk: usize, tile: Tile) -> *mut u8 {
        match local {
            Place::Input => tile.input as *mut u8,
            Place::Output => tile.output as *mut u8,
            _ => shape
                .workspace
                .wrapping_add(self.run.scratch_offset(chunk, self.index)),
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
        Fault::Unexpected(theirs) => crate::control::mismatch::explain(
            world,
            peer,
            job.call,
            job.sequence,
            true,
            expected,
            theirs,
        ),
    };
    Stop::Failed
}
