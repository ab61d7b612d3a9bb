//! Seeded random programs of sends, receives, probes and cancels, against a model of the matching rules.
//!
//! One thread makes every rank's calls, so the model knows their order. After each send it waits until the
//! envelope has arrived. The payload may still be on its way, so cancels also meet half-received messages.

use std::time::Duration;

use ringfold::{Communicator, Error, Pending, Status};

use crate::common::ranks::{Links, Ranks, TIME_LIMIT, scaled};

const RANKS: usize = 3;

/// The first two are equal in their low 16 bits once the high ones are mixed in.
const TAGS: [u64; 4] = [65_538, 131_073, 0, u64::MAX];

/// In elements: empty, within a cell, within a slot, eager in several frames, and announced.
const LENGTHS: [usize; 8] = [0, 1, 3, 50, 3000, 20_000, 70_000, 400_000];

/// The tag of the empty message that shows an earlier envelope to have arrived.
const FENCE: u64 = 99;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Message {
    /// Unique, and rising in the order of sending.
    serial: u32,
    source: usize,
    tag: u64,
    len: usize,
}

impl Message {
    fn payload(self) -> impl Iterator<Item = u32> {
        (0..self.len as u32).map(move |at| at.wrapping_mul(2_654_435_761) ^ self.serial)
    }

    fn is_described_by(self, status: Status) -> bool {
        (status.source, status.tag, status.len) == (self.source, self.tag, self.len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Unmatched,
    Got(Message),
    TooShort,
}

struct Receive {
    source: Option<usize>,
    tag: Option<u64>,
    room: usize,
    outcome: Outcome,
    pending: Pending<(Vec<u32>, Status)>,
}

fn accepts(source: Option<usize>, tag: Option<u64>, message: Message) -> bool {
    source.is_none_or(|it| it == message.source) && tag.is_none_or(|it| it == message.tag)
}

/// One rank as the rules describe it, in plain lists.
#[derive(Default)]
struct Model {
    /// In the order of posting.
    receives: Vec<Receive>,
    unexpected: Vec<Message>,
    /// The source whose turn it is.
    turn: usize,
}

impl Model {
    /// The oldest receive that accepts the message and has room gets it. Returns that receive's position.
    fn arrive(&mut self, message: Message) -> Option<usize> {
        for (at, receive) in self.receives.iter_mut().enumerate() {
            if receive.outcome != Outcome::Unmatched
                || !accepts(receive.source, receive.tag, message)
            {
                continue;
            }
            if receive.room < message.len {
                receive.outcome = Outcome::TooShort;
                continue;
            }
            receive.outcome = Outcome::Got(message);
            self.turn = message.source + 1;
            return Some(at);
        }
        self.unexpected.push(message);
        None
    }

    /// The oldest accepted message of the first source in turn that has one.
    fn find(&self, source: Option<usize>, tag: Option<u64>) -> Option<Message> {
        let accepted = self
            .unexpected
            .iter()
            .filter(|&&it| accepts(source, tag, it));
        let priority = |it: &&Message| ((it.source + RANKS - self.turn) % RANKS, it.serial);
        accepted.min_by_key(priority).copied()
    }

    fn post(&mut self, source: Option<usize>, tag: Option<u64>, room: usize) -> Outcome {
        match self.find(source, tag) {
            None => Outcome::Unmatched,
            Some(message) if message.len > room => Outcome::TooShort,
            Some(message) => {
                self.unexpected.retain(|&other| other != message);
                self.turn = message.source + 1;
                Outcome::Got(message)
            }
        }
    }
}

#[track_caller]
fn check(expected: Outcome, actual: ringfold::Result<(Vec<u32>, Status)>) {
    match (expected, actual) {
        (Outcome::Got(message), Ok((room, status))) => {
            assert!(
                message.is_described_by(status),
                "{status:?} for {message:?}"
            );
            assert!(
                room[..message.len].iter().copied().eq(message.payload()),
                "{message:?}"
            );
        }
        (Outcome::TooShort, Err(Error::Length { .. })) => {}
        (_, actual) => panic!("expected {expected:?}, got {:?}", actual.map(|it| it.1)),
    }
}

struct Program<'c> {
    comms: &'c [Communicator],
    models: [Model; RANKS],
    sends: Vec<Pending<Vec<u32>>>,
    random: u64,
    serial: u32,
    /// How many receives were cancelled after they had matched.
    undone: usize,
}

impl Program<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.random >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn filters(&mut self) -> (Option<usize>, Option<u64>) {
        let source = Some(self.below(RANKS + 1)).filter(|&it| it < RANKS);
        (source, TAGS.get(self.below(TAGS.len() + 1)).copied())
    }

    fn start_send(&mut self, source: usize, to: usize, tag: u64, len: usize) -> Option<usize> {
        self.serial += 1;
        let serial = self.serial;
        let message = Message {
            serial,
            source,
            tag,
            len,
        };
        let payload = Vec::from_iter(message.payload());
        self.sends
            .push(self.comms[source].start_send_message(payload, to, tag));
        self.models[to].arrive(message)
    }

    fn send(&mut self, to: usize) {
        let source = self.below(RANKS);
        let tag = self.pick(&TAGS);
        let len = self.pick(&LENGTHS);
        self.start_send(source, to, tag, len);
        match self.start_send(source, to, FENCE, 0) {
            Some(at) => assert!(
                self.models[to].receives[at]
                    .pending
                    .is_done_within(TIME_LIMIT)
            ),
            None => self.receive(to, Some(source), Some(FENCE), 0),
        }
    }

    /// A blocking receive, if the model says that it would return.
    fn receive(&mut self, rank: usize, source: Option<usize>, tag: Option<u64>, room: usize) {
        let expected = self.models[rank].post(source, tag, room);
        if expected != Outcome::Unmatched {
            let mut room = vec![0; room];
            let status = self.comms[rank].receive_message(&mut room, source, tag);
            check(expected, status.map(|status| (room, status)));
        }
    }

    fn step(&mut self) {
        let rank = self.below(2);
        let (source, tag) = self.filters();
        let room = self.pick(&[50, 20_000, 400_000, 400_000, 400_000]);
        let posted = self.models[rank].receives.len();
        let chosen = self.below(posted.max(1));
        match self.below(10) {
            0..3 => self.send(rank),
            3..5 => {
                let outcome = self.models[rank].post(source, tag, room);
                let pending = self.comms[rank].start_receive_message(vec![0; room], source, tag);
                let receive = Receive {
                    source,
                    tag,
                    room,
                    outcome,
                    pending,
                };
                self.models[rank].receives.push(receive);
            }
            5 => self.receive(rank, source, tag, room),
            6 => {
                let expected = self.models[rank].find(source, tag);
                let status = self.comms[rank]
                    .probe_within(source, tag, Duration::ZERO)
                    .unwrap();
                assert_eq!(expected.is_some(), status.is_some());
                assert!(
                    expected
                        .zip(status)
                        .is_none_or(|(it, status)| it.is_described_by(status))
                );
            }
            7 if posted > 0 => self.cancel(rank, chosen),
            _ if posted > 0 => self.wait(rank, chosen),
            _ => {}
        }
    }

    fn cancel(&mut self, rank: usize, at: usize) {
        let receive = self.models[rank].receives.remove(at);
        drop(receive.pending);
        if let Outcome::Got(message) = receive.outcome {
            self.undone += 1;
            self.models[rank].arrive(message);
        }
    }

    fn wait(&mut self, rank: usize, at: usize) {
        let receives = &mut self.models[rank].receives;
        if receives[at].outcome == Outcome::Unmatched {
            return assert!(!receives[at].pending.is_done());
        }
        let receive = receives.remove(at);
        check(receive.outcome, receive.pending.wait());
    }

    /// Every message that was sent is received exactly once.
    fn finish(mut self) -> usize {
        for rank in 0..RANKS {
            while !self.models[rank].receives.is_empty() {
                self.cancel(rank, 0);
            }
            while !self.models[rank].unexpected.is_empty() {
                self.receive(rank, None, None, 400_000);
            }
            assert_eq!(
                self.comms[rank].probe_within(None, None, Duration::ZERO),
                Ok(None)
            );
        }
        self.sends
            .into_iter()
            .for_each(|send| _ = send.wait().unwrap());
        self.undone
    }
}

#[test]
fn random_programs_agree_with_a_model_of_the_matching_rules() {
    let mut undone = 0;
    for (seed, links) in (1..=scaled(6, 2)).zip(Links::ALL.into_iter().cycle()) {
        println!("seed {seed} over {links:?}");
        let comms = Ranks::new(RANKS, links).threads(|comm| comm);
        let mut program = Program {
            comms: &comms,
            models: Default::default(),
            sends: Vec::new(),
            random: seed,
            serial: 0,
            undone: 0,
        };
        (0..scaled(400, 100)).for_each(|_| program.step());
        undone += program.finish();
    }
    assert!(undone > 0);
}
