//! What a stream waits for in each round. The stream writes the round's id to the control block.

use std::collections::VecDeque;

use crate::cuda::transport::gate::Gate;
use crate::types::call::Call;

/// Far more rounds than a driver queues. It bounds the notes while replays hide how far the stream is.
const MOST_NOTES: usize = 1 << 14;

/// The call in which a rank waits.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub call: Call,
    /// Its number, if it is a collective that the world has counted.
    pub collective: Option<u64>,
}

/// What a stream waits for before one round.
#[derive(Clone)]
pub(crate) struct RoundNote {
    pub wait: Wait,
    pub gates: Vec<Gate>,
}

/// Names a round in the control block's round word, above three bits of state.
#[derive(Clone, Copy)]
pub(crate) struct RoundId(u32);

impl RoundId {
    pub(super) const WAITING: u32 = 1;
    /// Set by the watchdog, so that it can tell a long wait from the same wait in a later replay.
    pub(super) const SEEN: u32 = 2;
    const CAPTURED: u32 = 4;
    const SHIFT: u32 = 3;

    /// The word of a stream that has come to the round's gates.
    pub fn waiting(self) -> u32 {
        self.0 | Self::WAITING
    }

    /// The word of a stream that has passed them.
    pub fn passed(self) -> u32 {
        self.0
    }
}

#[derive(Default)]
pub(super) struct RoundNotes {
    /// Those of the latest rounds, as far back as they may not have run.
    enqueued: VecDeque<RoundNote>,
    /// The id of the last of those.
    latest: u32,
    /// A graph can be replayed at any time, so these stay.
    captured: Vec<RoundNote>,
}

impl RoundNotes {
    /// Adds the note of a round that is being enqueued. `word` is the round word as the stream has left it.
    pub fn add(&mut self, note: RoundNote, word: u32) -> RoundId {
        let needed = self.behind(word).map_or(MOST_NOTES, |behind| behind + 1);
        let outdated = self.enqueued.len().saturating_sub(needed);
        self.enqueued.drain(..outdated);
        self.enqueued.push_back(note);
        self.latest = self.latest.wrapping_add(1 << RoundId::SHIFT);
        RoundId(self.latest)
    }

    pub fn add_captured(&mut self, note: RoundNote) -> RoundId {
        self.captured.push(note);
        RoundId((self.captured.len() as u32 - 1) << RoundId::SHIFT | RoundId::CAPTURED)
    }

    /// How many rounds were enqueued after the one in `word`, unless that is a captured one.
    fn behind(&self, word: u32) -> Option<usize> {
        let distance = self
            .latest
            .wrapping_sub(word >> RoundId::SHIFT << RoundId::SHIFT);
        (word & RoundId::CAPTURED == 0).then_some((distance >> RoundId::SHIFT) as usize)
    }

    pub fn of(&self, word: u32) -> Option<&RoundNote> {
        match self.behind(word) {
            Some(behind) => self.enqueued.iter().nth_back(behind),
            None => self.captured.get((word >> RoundId::SHIFT) as usize),
        }
    }
}
