//! A seeded network with a simulated clock, which connects the real state machines of many ranks.
//!
//! Every message is delayed by its own random time, so only those between the same two ranks keep their order.
//! The simulation plays the control thread's part: it reports the end of a process to the ranks that watch it or
//! write to it, and a silent machine after [`SILENCE`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::control::history::History;
use crate::control::membership::{
    Action, Activity, Decision, Goodbye, Membership, Message, Trace, Vote,
};
use crate::types::error::{Error, Result};

/// Times are in microseconds.
pub const MILLISECOND: u64 = 1000;
pub const SECOND: u64 = 1000 * MILLISECOND;
pub const SILENCE: u64 = 60 * SECOND;

pub enum Event {
    Message(usize, Message),
    /// The port of this rank refuses connections.
    Refused {
        peer: usize,
        is_confirmed: bool,
    },
    Silent(usize),
    Kill,
    /// The rank's caller shrinks, excluding these ranks.
    Shrink(u32, Vec<usize>),
    Tick(Activity),
}

#[derive(Default)]
pub struct Rank {
    is_dead: bool,
    /// It is stopped until this time.
    pub resumes_at: u64,
    /// Its side of the partition.
    side: u8,
    /// The ranks that would notice its end.
    observers: Vec<usize>,
    pub sent: usize,
    pub failure: Option<Error>,
    pub outcomes: BTreeMap<u32, Result<Decision>>,
    pub trace: Option<Trace>,
}

pub struct Simulation {
    random: u64,
    now: u64,
    pub machines: Vec<Membership>,
    pub ranks: Vec<Rank>,
    /// The time of each event, and its index in `events`.
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<Option<(usize, Event)>>,
    /// When the last message from one rank to another arrives.
    last_arrival: HashMap<(usize, usize), u64>,
    /// The network is split from this time on, and until that one.
    partition: std::ops::Range<u64>,
    /// Whether a firewall splits it by resetting and rejecting connections. If not, packets are dropped.
    pub is_rejecting: bool,
    /// Whether any rank can confirm a death. If not, only those that were connected to the victim can.
    pub is_one_host: bool,
    /// Whether a rank whose caller has an outcome moves on to the new communicator, and leaves this one.
    pub leaves_when_decided: bool,
    goodbyes: HashMap<usize, Goodbye>,
}

impl Simulation {
    pub fn new(size: usize, seed: u64) -> Self {
        let history = Arc::new(History::new());
        let machine = |rank| Membership::new(rank, size, Arc::clone(&history), Duration::ZERO);
        let mut simulation = Self {
            random: seed,
            now: 0,
            machines: (0..size).map(machine).collect(),
            ranks: (0..size).map(|_| Rank::default()).collect(),
            queue: BinaryHeap::new(),
            events: Vec::new(),
            last_arrival: HashMap::new(),
            partition: 0..0,
            is_rejecting: false,
            is_one_host: true,
            leaves_when_decided: false,
            goodbyes: HashMap::new(),
        };
        (0..size).for_each(|rank| simulation.act(rank));
        simulation
    }

    /// A random number below `bound`, from SplitMix64.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    pub fn any_rank(&mut self) -> usize {
        self.below(self.ranks.len() as u64) as usize
    }

    pub fn schedule(&mut self, time: u64, rank: usize, event: Event) {
        self.queue.push(Reverse((time, self.events.len())));
        self.events.push(Some((rank, event)));
    }

    /// Sends an event behind all that `from` has sent to `to` so far. A partition holds it up until it heals.
    fn transmit(&mut self, from: usize, to: usize, event: Event) {
        let is_slow = self.below(16) == 0;
        let mut arrival = self.now + 20 + self.below(if is_slow { 5000 } else { 200 });
        if self.ranks[from].side != self.ranks[to].side && self.partition.contains(&arrival) {
            arrival = self.partition.end;
        }
        let last = self.last_arrival.entry((from, to)).or_default();
        *last = arrival.max(*last);
        let arrival = *last;
        if arrival != u64::MAX {
            self.schedule(arrival, to, event);
        }
    }

    /// `rank` has a connection to `peer`, or tries to make one.
    fn observe(&mut self, rank: usize, peer: usize) {
        if self.ranks[peer].observers.contains(&rank) {
            return;
        }
        self.ranks[peer].observers.push(rank);
        if self.ranks[peer].is_dead {
            let is_confirmed = self.is_one_host;
            self.transmit(peer, rank, Event::Refused { peer, is_confirmed });
        }
        self.expect_split(rank, peer);
    }

    /// How long a rank takes to give up on a peer beyond the split, at least.
    pub fn time_to_notice(&self) -> u64 {
        if self.is_rejecting { 0 } else { SILENCE }
    }

    fn expect_split(&mut self, rank: usize, peer: usize) {
        let noticed =
            self.now.max(self.partition.start) + self.time_to_notice() + self.below(SECOND);
        if self.ranks[rank].side != self.ranks[peer].side && noticed < self.partition.end {
            let event = match self.is_rejecting {
                true => Event::Refused {
                    peer,
                    is_confirmed: false,
                },
                false => Event::Silent(peer),
            };
            self.schedule(noticed, rank, event);
        }
    }

    pub fn split(&mut self, during: std::ops::Range<u64>, side: impl Fn(usize) -> bool) {
        self.partition = during;
        for (rank, state) in self.ranks.iter_mut().enumerate() {
            state.side = side(rank).into();
        }
        for peer in 0..self.ranks.len() {
            for rank in self.ranks[peer].observers.clone() {
                self.expect_split(rank, peer);
            }
        }
    }

    /// Every caller shrinks at some time within `spread` after `start`.
    pub fn shrink(&mut self, number: u32, start: u64, spread: u64) {
        for rank in 0..self.ranks.len() {
            let time = start + self.below(spread);
            self.schedule(time, rank, Event::Shrink(number, Vec::new()));
        }
    }

    pub fn run(&mut self) {
        while let Some(Reverse((time, index))) = self.queue.pop() {
            self.now = time;
            assert!(
                index < 2000 * self.ranks.len(),
                "the ranks never fall silent"
            );
            let rank = self.events[index].as_ref().unwrap().0;
            if self.ranks[rank].resumes_at > time {
                // The events of a stopped rank keep their order.
                self.queue
                    .push(Reverse((self.ranks[rank].resumes_at, index)));
                continue;
            }
            let (_, event) = self.events[index].take().unwrap();
            self.handle(rank, event);
        }
    }

    fn handle(&mut self, rank: usize, event: Event) {
        if self.ranks[rank].is_dead {
            return;
        }
        if let Some(goodbye) = self.goodbyes.get(&rank).cloned() {
            if let Event::Message(from, message) = event
                && !matches!(message, Message::Goodbye(_))
            {
                self.transmit(rank, from, Event::Message(rank, Message::Goodbye(goodbye)));
            }
            return;
        }
        let now = Duration::from_micros(self.now);
        let machine = &mut self.machines[rank];
        match event {
            Event::Message(from, message) => machine.receive(from, message, now),
            Event::Refused { peer, is_confirmed } => machine.process_ended(peer, is_confirmed),
            Event::Silent(peer) if machine.has_departed(peer) => {}
            Event::Silent(peer) => {
                let cause = "silent".into();
                machine.machines_silent(vec![peer], Error::Lost { rank: peer, cause });
            }
            Event::Tick(activity) => machine.tick(activity, now),
            Event::Shrink(number, exclude) => {
                let vote = Vote {
                    exclude,
                    value: 1000 + rank as u64,
                    ..Vote::default()
                };
                machine.vote(number, vote);
            }
            Event::Kill => {
                self.ranks[rank].is_dead = true;
                for observer in self.ranks[rank].observers.clone() {
                    let event = Event::Refused {
                        peer: rank,
                        is_confirmed: true,
                    };
                    self.transmit(rank, observer, event);
                }
                return;
            }
        }
        self.act(rank);
    }

    pub fn act(&mut self, rank: usize) {
        while let Some(action) = self.machines[rank].next_action() {
            match action {
                Action::Send(peer, message) => {
                    self.ranks[rank].sent += 1;
                    self.observe(rank, peer);
                    self.transmit(rank, peer, Event::Message(rank, message));
                }
                Action::Watch(peer) => self.observe(rank, peer),
                Action::Failed(error) => self.ranks[rank].failure = Some(error),
                Action::Traced(trace) => self.ranks[rank].trace = Some(trace),
                Action::Decided(number, outcome) => self.decided(rank, number, outcome),
                _ => {}
            }
        }
    }

    fn decided(&mut self, rank: usize, number: u32, outcome: Result<Decision>) {
        if let Ok(decision) = &outcome
            && self.leaves_when_decided
            && !decision.absent.contains(&rank)
        {
            self.machines[rank].set_successor(number, decision.clone());
            self.goodbyes.insert(rank, self.machines[rank].leave([]));
        }
        self.ranks[rank].outcomes.entry(number).or_insert(outcome);
    }

    pub fn survivors(&self) -> impl Iterator<Item = (usize, &Rank)> {
        let ranks = self.ranks.iter().enumerate();
        ranks.filter(|(_, state)| !state.is_dead)
    }

    /// The decision of an agreement, if there is one. Every surviving rank must have an outcome, and all ranks
    /// that have a decision, dead or alive, must have the same.
    pub fn decision(&self, number: u32, case: &str) -> Option<&Decision> {
        for (rank, state) in self.survivors() {
            assert!(
                state.outcomes.contains_key(&number),
                "{case}: rank {rank} hangs"
            );
        }
        let outcomes = self.ranks.iter().filter_map(|it| it.outcomes.get(&number));
        let mut decisions = outcomes.flatten();
        let first = decisions.next()?;
        assert!(decisions.all(|it| it == first), "{case}: two decisions");
        Some(first)
    }

    /// Requires that every surviving rank that is not `excluded` is in, and knows it.
    pub fn assert_all_in(&self, number: u32, excluded: &[usize], case: &str) -> &Decision {
        let decision = self.decision(number, case).expect(case);
        for (rank, state) in self.survivors() {
            let is_in = state.outcomes[&number].is_ok() && !decision.absent.contains(&rank);
            assert_eq!(is_in, !excluded.contains(&rank), "{case}: rank {rank}");
        }
        decision
    }

    pub fn most_sent(&self) -> usize {
        self.ranks.iter().map(|state| state.sent).max().unwrap()
    }
}
