//! A call's signature: what all ranks that take part in it must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::types::element::kind::{ElementType, Format, Operator};
use crate::types::named_enum::named_enum;

named_enum! {
    /// A pattern of communication.
    Collective {
        /// Every rank gets the reduction of all inputs.
        AllReduce = "all_reduce",
        /// Rank `r` gets part `r` of the reduction of all inputs.
        ReduceScatter = "reduce_scatter",
        /// Every rank gets all inputs, in rank order.
        AllGather = "all_gather",
        /// Every rank gets the root's input.
        Broadcast = "broadcast",
        /// The root gets the reduction of all inputs.
        Reduce = "reduce",
        /// Rank `r` gets part `r` of every input, in rank order.
        AllToAll = "all_to_all",
        /// The root gets all inputs, in rank order.
        Gather = "gather",
        /// Rank `r` gets part `r` of the root's input.
        Scatter = "scatter",
        /// No rank returns before every rank has called.
        Barrier = "barrier",
        /// One rank sends and another receives.
        SendReceive = "send_receive",
        /// Rank `r` gets the reduction of the inputs of ranks 0 to `r`.
        Scan = "scan",
        /// Rank `r` gets the reduction of the inputs of the ranks below it. Rank 0 gets nothing.
        ExclusiveScan = "exclusive_scan",
    }
}

impl Collective {
    /// Whether it reduces the ranks' inputs with an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce) || self.is_scan()
    }

    /// Whether each rank gets a reduction over the ranks up to its own.
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// Whether no rank can finish it before every rank has begun it, unless it moves no data.
    pub const fn needs_every_rank(self) -> bool {
        !(self.is_rooted() || self.is_scan() || matches!(self, Self::SendReceive))
    }

    /// Whether one of its buffers has a part for each rank.
    pub const fn has_parts(self) -> bool {
        matches!(
            self,
            Self::ReduceScatter | Self::AllGather | Self::AllToAll | Self::Gather | Self::Scatter
        )
    }

    /// Whether one rank plays a part of its own.
    pub const fn is_rooted(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }
}

named_enum! {
    /// A call that consists of several collectives.
    Composite {
        /// Dividing a communicator by colour.
        Split = "split",
        /// Reducing a list of tensors.
        ReduceList = "reduce_list",
        /// Joining buffers whose lengths only their owners know.
        Concatenate = "concatenate",
        /// Broadcasting a buffer whose length only the root knows.
        BroadcastResizing = "broadcast_resizing",
        /// Broadcasting a serialisable value.
        BroadcastValue = "broadcast_value",
        /// Gathering serialisable values.
        GatherValues = "gather_values",
        /// Reducing serialisable values.
        ReduceValue = "reduce_value",
        /// An all-to-all whose counts only the senders know.
        AllToAllResizing = "all_to_all_resizing",
        /// Counting the processes that wait to join.
        Newcomers = "newcomers",
    }
}

named_enum! {
    /// A way to carry out a collective.
    Algorithm {
        /// Chunks travel round a ring; for broadcast and reduce, along a chain.
        Ring = "ring",
        /// A pipelined binomial tree.
        Tree = "tree",
        /// Each chunk goes straight to the rank that needs it.
        Direct = "direct",
        /// Every rank sends all that it has to every other, and each reduces for itself.
        OneShot = "one-shot",
        /// Recursive doubling: partners at distance 1, 2, 4, … swap all that they have.
        Doubling = "doubling",
        /// Recursive halving to scatter the reduction, recursive doubling to gather it.
        HalvingDoubling = "halving-doubling",
        /// Two binary trees, each carrying half; a leaf of one is inside the other.
        DoubleTree = "double-tree",
        /// Within each host first, then between hosts.
        Hierarchical = "hierarchical",
        /// Plans that the caller wrote.
        Custom = "custom",
        /// Direct exchange along the rows of a square grid, and then along its columns.
        Grid = "grid",
        /// Bruck's all-gather and all-to-all: messages to the ranks at distance 1, 2, 4, …
        Bruck = "bruck",
    }
}

impl Algorithm {
    /// Whether it reduces each chunk in an order of its own, and not in halves by rank.
    pub(crate) fn has_its_own_order(self) -> bool {
        matches!(self, Self::Ring | Self::DoubleTree)
    }
}

named_enum! {
    /// Where a call's buffers live.
    Memory {
        /// Ordinary memory.
        Host = "host",
        /// A CUDA device's memory.
        Device = "device",
    }
}

/// How much data a call moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Extent {
    /// Elements in the whole buffer or, where a buffer has a part for each rank, in one part.
    Count(u64),
    /// A digest of several lengths, or of a composite call's arguments, that every rank knows.
    Digest(u64),
    /// Lengths that only the two ends of each message know.
    Pairwise,
    /// A digest of the caller's own plans, and of what the call would have here without them.
    Plans(u64),
    /// A count, for a call that has a tag.
    Tagged {
        /// As for [`Extent::Count`].
        count: u64,
        /// The tag, which is not 0.
        tag: u64,
    },
    /// A digest of a tag and of the extent that the call would have without it.
    TaggedDigest(u64),
}

impl Extent {
    /// The extent of a call that runs plans with this `digest`. Plans are proved only as a whole, so ranks
    /// that took theirs from different sets must not accept each other's messages.
    pub(crate) fn with_plans(self, digest: u64) -> Self {
        Self::Plans(self.mixed_with(digest))
    }

    /// The extent of a call with this tag. Its words have room for a count and a tag of 32 bits each.
    pub(crate) fn with_tag(self, tag: u64) -> Self {
        match self {
            Self::Count(count) if (count | tag) >> 32 == 0 => Self::Tagged { count, tag },
            _ => Self::TaggedDigest(self.mixed_with(tag)),
        }
    }

    fn mixed_with(self, word: u64) -> u64 {
        let (kind, value) = self.to_words();
        word.wrapping_add(kind) ^ value.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
    }

    #[inline]
    fn to_words(self) -> (u64, u64) {
        match self {
            Self::Count(count) => (0, count),
            Self::Digest(digest) => (1, digest),
            Self::Pairwise => (2, 0),
            Self::Plans(digest) => (3, digest),
            Self::Tagged { count, tag } => (4, count | tag << 32),
            Self::TaggedDigest(digest) => (5, digest),
        }
    }
}

/// Where a call stands among a communicator's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallNumber {
    /// How many collectives came before it. The CUDA executor counts sends and receives apart, for each peer.
    pub sequence: u64,
    /// For a collective, a digest of those before it. Its messages carry that. So if ranks differed on an earlier
    /// call, in which one of them only sent, that one finds out from the next message that it receives.
    pub history_hash: u32,
}

/// The signature of a call. Every message carries it, and its receiver compares it with its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Call {
    /// The collective.
    pub collective: Collective,
    /// The number of elements.
    pub extent: Extent,
    /// Their type.
    pub format: Format,
    /// The operator, if the collective reduces.
    pub operator: Option<Operator>,
    /// The root if the collective has one, and else 0.
    pub root: u16,
    /// The algorithm whose plan runs.
    pub algorithm: Algorithm,
    /// Where the buffers live.
    pub memory: Memory,
    /// The composite call that it is a part of, if any.
    pub within: Option<Composite>,
}

impl Call {
    /// A send or a receive of a host buffer.
    pub(crate) fn send_receive(extent: Extent, format: Format) -> Self {
        Self {
            collective: Collective::SendReceive,
            extent,
            format,
            operator: None,
            root: 0,
            algorithm: Algorithm::Direct,
            memory: Memory::Host,
            within: None,
        }
    }

    /// This call as text that tells it from `other`. The algorithm is named only if nothing else does that.
    pub(crate) fn beside(&self, other: &Self) -> String {
        let plain = self.to_string();
        if plain == other.to_string() {
            format!("{self:#}")
        } else {
            plain
        }
    }

    /// The signature as it travels. Equal calls, and only those, give equal words.
    #[inline]
    pub(crate) fn to_words(self) -> [u64; 2] {
        let (extent_kind, extent) = self.extent.to_words();
        let fields = self.collective as u64
            | self.within.map_or(0xf, |composite| composite as u64) << 4
            | (self.format.kind as u64) << 8
            | self.operator.map_or(0xff, |operator| operator as u64) << 16
            | (self.algorithm as u64) << 24
            | (self.memory as u64) << 28
            | extent_kind << 29
            | u64::from(self.format.size) << 32
            | u64::from(self.root) << 48;
        [fields, extent]
    }

    /// The inverse of `to_words`; `None` for words that no call gives.
    pub(crate) fn from_words([fields, extent]: [u64; 2]) -> Option<Self> {
        let byte = |shift: u32| (fields >> shift) as u8;
        Some(Self {
            collective: Collective::from_code(byte(0) & 15)?,
            within: if byte(0) >> 4 == 0xf {
                None
            } else {
                Some(Composite::from_code(byte(0) >> 4)?)
            },
            extent: match byte(29) & 7 {
                0 => Extent::Count(extent),
                1 => Extent::Digest(extent),
                2 => Extent::Pairwise,
                3 => Extent::Plans(extent),
                4 => Extent::Tagged {
                    count: extent & u64::from(u32::MAX),
                    tag: extent >> 32,
                },
                5 => Extent::TaggedDigest(extent),
                _ => return None,
            },
            format: Format {
                kind: ElementType::from_code(byte(8))?,
                size: (fields >> 32) as u16,
            },
            operator: if byte(16) == 0xff {
                None
            } else {
                Some(Operator::from_code(byte(16))?)
            },
            root: (fields >> 48) as u16,
            algorithm: Algorithm::from_code(byte(24) & 15)?,
            memory: Memory::from_code(byte(28) & 1)?,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(composite) = self.within {
            write!(f, "{composite}")?;
            if let Extent::Digest(digest) = self.extent {
                write!(
                    f,
                    " (on types, lengths and roots with digest {digest:016x})"
                )?;
            }
            f.write_str(", in its step ")?;
        }
        write!(f, "{}(", self.collective)?;
        match self.extent {
            Extent::Plans(digest) => write!(
                f,
                "{} in plans and lengths with digest {digest:016x}",
                self.format
            )?,
            Extent::TaggedDigest(digest) => write!(
                f,
                "{} in lengths, tag and reducer with digest {digest:016x}",
                self.format
            )?,
            Extent::Tagged { tag, .. } if self.collective == Collective::Barrier => {
                write!(f, "tag {tag}")?
            }
            Extent::Tagged { count, tag } => write!(f, "{count} × {}, tag {tag}", self.format)?,
            _ if self.collective == Collective::Barrier => {}
            Extent::Count(count) => write!(f, "{count} × {}", self.format)?,
            Extent::Digest(_) if self.within.is_some() => write!(f, "{}", self.format)?,
            Extent::Digest(digest) => {
                write!(f, "{} in lengths with digest {digest:016x}", self.format)?
            }
            Extent::Pairwise => write!(f, "uneven × {}", self.format)?,
        }
        if let Some(operator) = self.operator {
            write!(f, ", {operator}")?;
        }
        if self.collective.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(if self.memory == Memory::Device {
            ") on the GPU"
        } else {
            ")"
        })?;
        // The algorithm follows from the rest, so it is shown only on request.
        if f.alternate() {
            write!(f, " by {}", self.algorithm)
        } else {
            Ok(())
        }
    }
}
