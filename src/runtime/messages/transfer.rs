//! What the engine is asked to do: sends and receives, and the envelopes by which they are matched.

use crate::types::call::{Call, Extent};
use crate::types::element::Format;

/// What a receive or a probe found out about its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// The tag that it was sent with.
    pub tag: u64,
    /// Its length in elements.
    pub len: usize,
}

/// All that is known of a message without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub tag: u64,
    pub format: Format,
    /// The length in elements.
    pub len: usize,
}

impl Envelope {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.len * self.format.size()
    }

    #[inline(always)]
    pub fn status(self, source: usize) -> Status {
        Status {
            source,
            tag: self.tag,
            len: self.len,
        }
    }

    /// The call as errors and the timeline show it.
    pub fn call(self) -> Call {
        let count = self.len as u64;
        let extent = match self.tag {
            0 => Extent::Count(count),
            tag => Extent::Tagged { count, tag },
        };
        Call::send_receive(extent, self.format)
    }
}

/// The messages that a receive or a probe accepts. `None` stands for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub source: Option<usize>,
    pub tag: Option<u64>,
}

impl Pattern {
    #[inline(always)]
    pub fn has_wildcard(self) -> bool {
        self.source.is_none() || self.tag.is_none()
    }

    /// The same tags, from one source.
    #[inline(always)]
    pub fn with_source(self, source: usize) -> Self {
        Self {
            source: Some(source),
            ..self
        }
    }

    #[inline(always)]
    pub fn matches(self, source: usize, tag: u64) -> bool {
        self.source.is_none_or(|wanted| wanted == source)
            && self.tag.is_none_or(|wanted| wanted == tag)
    }
}

/// A send or a receive on host memory.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    Send(Send),
    Receive(Receive),
}

#[derive(Clone, Copy)]
pub(crate) struct Send {
    pub to: usize,
    pub envelope: Envelope,
    pub address: usize,
    /// Whether the buffer came as a raw address, so that the borrow checker has not ruled out an overlap.
    pub may_overlap: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    pub pattern: Pattern,
    pub format: Format,
    pub room: Room,
    /// The address of a [`Status`] to fill in.
    pub status: Option<usize>,
    /// As for a [`Send`].
    pub may_overlap: bool,
}

/// Where a receive puts its message. Lengths are in elements.
#[derive(Clone, Copy)]
pub(crate) enum Room {
    /// A buffer that the message must fill.
    Exactly { address: usize, len: usize },
    /// A buffer that may be longer than the message.
    UpTo { address: usize, len: usize },
    /// A vector. `resize(vector, len)` gives it that length and returns the address of its elements, or
    /// `None` if there is no memory.
    Resizable {
        vector: usize,
        resize: unsafe fn(usize, usize) -> Option<usize>,
    },
}

impl Receive {
    /// The message that this receive expects, as far as it says.
    #[inline(always)]
    pub fn expected(&self) -> Envelope {
        Envelope {
            tag: self.pattern.tag.unwrap_or(0),
            format: self.format,
            len: match self.room {
                Room::Exactly { len, .. } | Room::UpTo { len, .. } => len,
                Room::Resizable { .. } => 0,
            },
        }
    }
}

impl Transfer {
    /// The rank at the other end, unless it may be any.
    #[inline(always)]
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::Send(send) => Some(send.to),
            Self::Receive(receive) => receive.pattern.source,
        }
    }

    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        match self {
            Self::Send(send) => send.envelope,
            Self::Receive(receive) => receive.expected(),
        }
    }

    /// The addresses of its buffer, if another transfer's buffer could overlap them.
    #[inline]
    pub fn shared_range(&self) -> Option<std::ops::Range<usize>> {
        let start = match self {
            Self::Send(send) if send.may_overlap => send.address,
            Self::Receive(Receive {
                may_overlap: true,
                room: Room::Exactly { address, .. } | Room::UpTo { address, .. },
                ..
            }) => *address,
            _ => return None,
        };
        Some(start..start + self.envelope().bytes()).filter(|range| !range.is_empty())
    }
}

/// Names a started transfer. Indices are reused, and serial numbers are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransferId {
    /// Counts the transfers in the order in which they were started.
    pub(super) serial: u64,
    pub(super) index: usize,
}

impl TransferId {
    /// No id is less than this one.
    pub(super) const MIN: Self = Self {
        serial: 0,
        index: 0,
    };
}
