//! A step, and the words that algorithms are written in.

use std::fmt;

use crate::types::element::Form;

/// Where a step takes its chunk from, or puts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// Where it is.
    pub place: Place,
    /// What it is. Collectives that only move data take no notice of this.
    pub form: Form,
}

/// Reduces ordered sources into sinks: receive, reduce and send, in one pass over one chunk.
///
/// More than two sources are reduced in halves: split at the largest power of two below their number,
/// and recurse.
///
/// ```
/// use ringfold::plan::{Form, Place, Step};
///
/// let step = Step::on(2).receive(0, Form::Partial).read(Place::Input).send(3);
/// assert_eq!(step.to_string(), "chunk 2: rank 0 + input → rank 3");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Step {
    /// The chunk that it works on.
    pub chunk: usize,
    /// The operands, in the order of the reduction.
    pub sources: Vec<Source>,
    /// Where the result goes.
    pub sinks: Vec<Place>,
    /// How many tiles it runs behind a step with no lag.
    pub lag: usize,
}

impl Step {
    /// A step on `chunk`, with no sources or sinks yet.
    pub fn on(chunk: usize) -> Self {
        Self {
            chunk,
            sources: Vec::new(),
            sinks: Vec::new(),
            lag: 0,
        }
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

    /// A plan puts a step's local sink first.
    #[inline(always)]
    pub(crate) fn form_of(sources: &[Source], sinks: &[Place]) -> Form {
        match (sources, sinks.first()) {
            (_, Some(Place::Output)) => Form::Complete,
            ([only], Some(Place::Peer(_))) => only.form,
            _ => Form::Partial,
        }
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
        (self.chunk, self.lag) == (earlier.chunk, earlier.lag)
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
        write!(
            f,
            "chunk {}: {} → {}",
            self.chunk,
            sources.join(" + "),
            sinks.join(", ")
        )?;
        if self.lag > 0 {
            write!(f, " (lag {})", self.lag)
        } else {
            Ok(())
        }
    }
}
