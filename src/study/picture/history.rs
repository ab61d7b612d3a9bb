//! Plays the plans on one tile, and records the messages and what each rank holds after each round.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;

use crate::plan::{Form, Place, Plan, Step, cost};

/// A rank after a round. Round 0 is the start.
#[derive(Clone, Copy)]
pub struct Moment {
    pub rank: usize,
    pub round: usize,
}

pub struct Message {
    pub from: Moment,
    pub to: Moment,
    pub chunks: Vec<usize>,
    /// Whether it carries a finished result.
    pub is_complete: bool,
}

/// A message that has been sent and not yet received.
struct InFlight {
    from: Moment,
    /// How many ranks' inputs each of its chunks holds.
    terms: Vec<usize>,
}

/// What a rank has of a chunk.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Content {
    pub is_in_output: bool,
    /// How many ranks' inputs have gone into it.
    pub terms: usize,
}

/// One half of an all-reduce.
pub struct Phase {
    pub name: &'static str,
    pub rounds: RangeInclusive<usize>,
}

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub rounds: usize,
    /// For each rank and chunk, the contents that it has had, each with its round.
    contents: Vec<BTreeMap<usize, Vec<(usize, Content)>>>,
    /// For each sender and receiver, the messages on their way.
    queues: HashMap<(usize, usize), VecDeque<InFlight>>,
    /// The terms in each rank's chunks of output and scratch memory.
    stored: HashMap<(usize, usize, Place), usize>,
}

impl History {
    /// The plans are ones that the checker accepts.
    pub fn of(plans: &[Plan]) -> Self {
        let mut history = Self {
            contents: vec![BTreeMap::new(); plans.len()],
            ..Self::default()
        };
        cost::schedule(plans, |rank, step, round| {
            let now = Moment { rank, round };
            let terms = history.read_sources(now, step);
            history.write_sinks(now, step, &terms);
            history.rounds = history.rounds.max(round);
        });
        history
    }

    /// The terms that the step's result has, for each of its chunks.
    fn read_sources(&mut self, now: Moment, step: &Step) -> Vec<usize> {
        let mut totals = vec![0; step.chunks().len()];
        for source in &step.sources {
            let terms = match source.place {
                Place::Input => {
                    let own = Content {
                        terms: 1,
                        is_in_output: false,
                    };
                    for &chunk in step.chunks() {
                        self.record(Moment { round: 0, ..now }, chunk, own);
                    }
                    vec![1; totals.len()]
                }
                Place::Peer(peer) => {
                    let queue = self.queues.get_mut(&(peer, now.rank));
                    let sent = queue.and_then(VecDeque::pop_front);
                    let InFlight { from, terms } =
                        sent.expect("a message is sent before it is received");
                    self.messages.push(Message {
                        from,
                        to: now,
                        chunks: step.chunks().into(),
                        is_complete: source.form == Form::Complete,
                    });
                    terms
                }
                place => {
                    let stored = |&chunk| self.stored[&(now.rank, chunk, place)];
                    step.chunks().iter().map(stored).collect()
                }
            };
            for (total, terms) in totals.iter_mut().zip(terms) {
                *total += terms;
            }
        }
        totals
    }

    fn write_sinks(&mut self, now: Moment, step: &Step, terms: &[usize]) {
        let is_in_output = step.sinks.contains(&Place::Output);
        for (&chunk, &terms) in step.chunks().iter().zip(terms) {
            let content = Content {
                is_in_output,
                terms,
            };
            self.record(now, chunk, content);
            for &place in step.sinks.iter().filter(|sink| sink.peer().is_none()) {
                self.stored.insert((now.rank, chunk, place), terms);
            }
        }
        for peer in step.sinks.iter().filter_map(Place::peer) {
            let queue = self.queues.entry((now.rank, peer)).or_default();
            queue.push_back(InFlight {
                from: now,
                terms: terms.into(),
            });
        }
    }

    fn record(&mut self, at: Moment, chunk: usize, content: Content) {
        let contents = self.contents[at.rank].entry(chunk).or_default();
        contents.push((at.round, content));
    }

    /// The fullest content that the rank has had of the chunk so far.
    pub fn content(&self, at: Moment, chunk: usize) -> Content {
        let contents = self.contents[at.rank].get(&chunk).into_iter().flatten();
        let so_far = contents.filter(|&&(round, _)| round <= at.round);
        so_far
            .map(|&(_, content)| content)
            .max()
            .unwrap_or_default()
    }

    /// The chunks that came to the rank in this round.
    pub fn arrivals(&self, at: Moment) -> BTreeSet<usize> {
        let is_now = |it: &&Message| it.to.rank == at.rank && it.to.round == at.round;
        let messages = self.messages.iter().filter(is_now);
        messages.flat_map(|it| it.chunks.clone()).collect()
    }

    /// The chunks that the rank has had, and that no other rank has received from it yet.
    pub fn not_passed_on(&self, at: Moment) -> Vec<usize> {
        let mut held = BTreeSet::from_iter(self.contents[at.rank].keys().copied());
        held.retain(|&chunk| self.content(at, chunk).terms > 0);
        let mut messages =
            Vec::from_iter(self.messages.iter().filter(|it| it.to.round <= at.round));
        messages.sort_by_key(|it| it.to.round);
        for message in messages {
            if message.from.rank == at.rank {
                held.retain(|chunk| !message.chunks.contains(chunk));
            } else if message.to.rank == at.rank {
                held.extend(&message.chunks);
            }
        }
        held.into_iter().collect()
    }

    /// The rounds of an all-reduce that build the result, and those that pass it round. There are none if
    /// every rank computes the result for itself.
    pub fn phases(&self, chunks: usize) -> Vec<Phase> {
        let rounds_with = |is_complete| {
            let messages = self
                .messages
                .iter()
                .filter(|it| it.is_complete == is_complete);
            let rounds = messages.map(|it| it.to.round);
            Some(rounds.clone().min()?..=rounds.max()?)
        };
        let (Some(first), Some(second)) = (rounds_with(false), rounds_with(true)) else {
            return Vec::new();
        };
        // After a reduce-scatter, most ranks own a part of the result.
        let ranks = self.contents.len();
        let owns_a_part = |&rank: &usize| {
            let round = *first.end();
            let is_done = |&chunk: &usize| self.content(Moment { rank, round }, chunk).is_in_output;
            (1..chunks).contains(&(0..chunks).filter(is_done).count())
        };
        let is_scattered = 2 * (0..ranks).filter(owns_a_part).count() >= ranks;
        let names = match is_scattered && first.end() < second.start() {
            true => ["reduce-scatter", "all-gather"],
            false => ["reduce", "broadcast"],
        };
        let phases = names.into_iter().zip([first, second]);
        phases
            .map(|(name, rounds)| Phase { name, rounds })
            .collect()
    }
}
