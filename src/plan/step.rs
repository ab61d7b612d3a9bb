//! A step, and the builder methods that algorithms are written with.

use std::fmt;

use smallvec::SmallVec;

use crate::types::element::Form;

/// Where a step takes its chunk from, or puts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The caller's input. It is never written.
    Input,
    /// The caller's output. It takes only complete values.
    Output,
    /// The executor's own memory, for a partial sum.
    Scratch,
    /// The queue from, or to, another rank.
    Peer(usize),
}

impl Place {
    /// The rank, if this is a queue.
    #[inline(always)]
    pub fn peer(&self) -> Option<usize> {
        if let Self::Peer(rank) = *self {
            Some(rank)
        } else {
            None
        }
    }
}

/// One operand of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Where the operand is.
    pub place: Place,
    /// Whether the operand is a term, a partial sum or complete. Collectives that only move data ignore the form.
    pub form: Form,
}

/// Reduces ordered sources into sinks: receive, reduce and send, in one pass over a chunk.
///
/// A step may work on several chunks. It then treats each of them in the same way, and they travel
/// together: the step takes one message from each peer among its sources, and sends one to each peer
/// among its sinks. The two ends of a message must list the same chunks in the same order.
///
/// More than two sources are reduced in halves: split at the largest power of two below their number,
/// and recurse.
///
/// ```
/// use ringfold::plan::{Form, Place, Step};
///
/// let step = Step::on(2).receive(0, Form::Partial).read(Place::Input).send(3);
/// assert_eq!(step.to_string(), "chunk 2: rank 0 + input → rank 3");
/// let step = Step::on_all([1, 3]).read(Place::Input).send(1);
/// assert_eq!(step.to_string(), "chunks 1, 3: input → rank 1");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Step {
    pub(super) chunks: SmallVec<[usize; 1]>,
    /// The operands, in the order of the reduction.
    pub sources: Vec<Source>,
    /// Where the result goes.
    pub sinks: Vec<Place>,
    /// How many tiles it runs behind a step with no lag.
    pub lag: usize,
    /// Whether the peers among its sinks may all read one copy of the result.
    pub is_multicast: bool,
}

impl Step {
    /// A step on `chunk`, with no sources or sinks yet.
    pub fn on(chunk: usize) -> Self {
        Self::on_all([chunk])
    }

    /// A step on several chunks, which travel in one message.
    pub fn on_all(chunks: impl IntoIterator<Item = usize>) -> Self {
        Self {
            chunks: chunks.into_iter().collect(),
            sources: Vec::new(),
            sinks: Vec::new(),
            lag: 0,
            is_multicast: false,
        }
    }

    /// The chunks that it works on, in the order in which they travel.
    #[inline(always)]
    pub fn chunks(&self) -> &[usize] {
        &self.chunks
    }

    /// Makes the step work on `chunks` too.
    pub(crate) fn add_chunks(&mut self, chunks: &[usize]) {
        self.chunks.extend_from_slice(chunks);
    }

    /// Adds a local operand.
    pub fn read(mut self, place: Place) -> Self {
        let form = match place {
            Place::Input | Place::Peer(_) => Form::Term,
            Place::Scratch => Form::Partial,
            Place::Output => Form::Complete,
        };
        self.sources.push(Source { place, form });
        self
    }

    /// Adds the next message from `peer` as an operand.
    pub fn receive(mut self, peer: usize, form: Form) -> Self {
        self.sources.push(Source {
            place: Place::Peer(peer),
            form,
        });
        self
    }

    /// Stores the result.
    pub fn write(mut self, place: Place) -> Self {
        self.sinks.push(place);
        self
    }

    /// Sends the result to `peer`.
    pub fn send(self, peer: usize) -> Self {
        self.write(Place::Peer(peer))
    }

    /// Sends the result to each of `peers`.
    pub fn send_all(self, peers: impl IntoIterator<Item = usize>) -> Self {
        peers.into_iter().fold(self, Self::send)
    }

    /// Sends the result to each of `peers`, and lets those on this host all read one copy of it.
    ///
    /// Each peer still gets a message on its own queue, so the checker's rules are those of
    /// [`send_all`](Self::send_all). This is faster where data flow one way, as in a broadcast. In an exchange
    /// `send_all` is faster, because a rank then writes its message in the slot that it has just read, which is in
    /// its cache.
    pub fn multicast(mut self, peers: impl IntoIterator<Item = usize>) -> Self {
        self.is_multicast = true;
        self.send_all(peers)
    }

    /// Makes the step run `tiles` behind, so that the rank need not wait for an answer to one tile
    /// before it starts on the next.
    pub fn lag(self, tiles: usize) -> Self {
        Self { lag: tiles, ..self }
    }

    /// What the result of a plan's step is, in a collective that reduces.
    #[inline]
    pub fn form(&self) -> Form {
        Self::form_of(&self.sources, &self.sinks)
    }

    /// The form of the result of a step with these sources and sinks. The local sink, if any, is `sinks[0]`.
    #[inline(always)]
    pub(crate) fn form_of(sources: &[Source], sinks: &[Place]) -> Form {
        match (sources, sinks.first()) {
            (_, Some(Place::Output)) => Form::Complete,
            ([only], Some(Place::Peer(_))) => only.form,
            _ => Form::Partial,
        }
    }

    /// The ranks that it receives from.
    #[inline(always)]
    pub(crate) fn senders(&self) -> impl Iterator<Item = usize> {
        self.sources.iter().filter_map(|source| source.place.peer())
    }

    /// The ranks that it sends to.
    #[inline(always)]
    pub(crate) fn receivers(&self) -> impl Iterator<Item = usize> {
        self.sinks.iter().filter_map(Place::peer)
    }

    /// The ranks that it receives from or sends to.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> {
        self.senders().chain(self.receivers())
    }

    pub(crate) fn reads(&self, place: Place) -> bool {
        self.sources.iter().any(|source| source.place == place)
    }

    pub(crate) fn writes(&self, place: Place) -> bool {
        self.sinks.contains(&place)
    }

    /// Whether all that this step does is send what `earlier` stored, to ranks that it did not send to.
    pub(super) fn only_forwards(&self, earlier: &Self) -> bool {
        let stored = |source: &Source| {
            !matches!(source.place, Place::Peer(_)) && earlier.writes(source.place)
        };
        self.chunks == earlier.chunks
            && self.lag == earlier.lag
            && matches!(self.sources.as_slice(), [only] if stored(only))
            && self
                .sinks
                .iter()
                .all(|&sink| matches!(sink, Place::Peer(_)) && !earlier.writes(sink))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input => f.write_str("input"),
            Self::Output => f.write_str("output"),
            Self::Scratch => f.write_str("scratch"),
            Self::Peer(rank) => write!(f, "rank {rank}"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<String> = self
            .sources
            .iter()
            .map(|source| source.place.to_string())
            .collect();
        let sinks: Vec<String> = self.sinks.iter().map(Place::to_string).collect();
        let chunks = ChunkList(&self.chunks);
        write!(
            f,
            "{chunks}: {} → {}",
            sources.join(" + "),
            sinks.join(", ")
        )?;
        if self.is_multicast {
            f.write_str(" (multicast)")?;
        }
        if self.lag > 0 {
            write!(f, " (lag {})", self.lag)?;
        }
        Ok(())
    }
}

/// Prints chunks' numbers. It leaves out the middle of a long list.
pub(super) struct ChunkList<'a>(pub &'a [usize]);

impl fmt::Display for ChunkList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [] => f.write_str("no chunk"),
            [only] => write!(f, "chunk {only}"),
            all @ [first, second, third, .., last] if all.len() > 8 => {
                write!(
                    f,
                    "{} chunks {first}, {second}, {third}, …, {last}",
                    all.len()
                )
            }
            all => {
                let numbers = Vec::from_iter(all.iter().map(usize::to_string));
                write!(f, "chunks {}", numbers.join(", "))
            }
        }
    }
}
