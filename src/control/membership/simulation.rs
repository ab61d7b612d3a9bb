//! The real state machines of thousands of ranks, in a seeded network with a simulated clock.
//!
//! Every message is delayed by its own random time, so only those between the same two ranks keep their order.
//! The simulation plays the control thread's part: it reports the end of a process to the ranks that watch it or
//! write to it, and a silent machine after [`SILENCE`].

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::*;
use crate::types::call::{Algorithm, Call, Collective, Extent, Memory};
use crate::types::element::{ElementType, Format};

/// Times are in microseconds.
const MILLISECOND: u64 = 1000;
const SECOND: u64 = 1000 * MILLISECOND;
const SILENCE: u64 = 60 * SECOND;

enum Event {
    Message(usize, Message),
    Ended(usize),
    Silent(usize),
    Kill,
    /// The rank's caller shrinks, excluding these ranks.
    Shrink(u32, Vec<usize>),
    Tick(Activity),
}

#[derive(Default)]
struct Rank {
    is_dead: bool,
    /// It is stopped until this time.
    resumes_at: u64,
    /// Its side of the partition.
    side: u8,
    /// The ranks that would notice its end.
    observers: Vec<usize>,
    sent: usize,
    failure: Option<Error>,
    outcomes: BTreeMap<u32, Result<Decision>>,
    trace: Option<Trace>,
}

struct Simulation {
    random: u64,
    now: u64,
    machines: Vec<Membership>,
    ranks: Vec<Rank>,
    /// The time of each event, and its index in `events`.
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<Option<(usize, Event)>>,
    /// When the last message from one rank to another arrives.
    last_arrival: HashMap<(usize, usize), u64>,
    /// The network is split from this time on, and until that one.
    partition: std::ops::Range<u64>,
    /// Whether a rank whose caller has an outcome moves on to the new communicator, and leaves this one.
    leaves_when_decided: bool,
    goodbyes: HashMap<usize, Goodbye>,
}

impl Simulation {
    fn new(size: usize, seed: u64) -> Self {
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
            leaves_when_decided: false,
            goodbyes: HashMap::new(),
        };
        (0..size).for_each(|rank| simulation.act(rank));
        simulation
    }

    /// A random number below `bound`, from SplitMix64.
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    fn any_rank(&mut self) -> usize {
        self.below(self.ranks.len() as u64) as usize
    }

    fn schedule(&mut self, time: u64, rank: usize, event: Event) {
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
            self.transmit(peer, rank, Event::Ended(peer));
        }
        self.expect_silence(rank, peer);
    }

    fn expect_silence(&mut self, rank: usize, peer: usize) {
        let noticed = self.now.max(self.partition.start) + SILENCE + self.below(SECOND);
        if self.ranks[rank].side != self.ranks[peer].side && noticed < self.partition.end {
            self.schedule(noticed, rank, Event::Silent(peer));
        }
    }

    fn split(&mut self, during: std::ops::Range<u64>, side: impl Fn(usize) -> bool) {
        self.partition = during;
        for (rank, state) in self.ranks.iter_mut().enumerate() {
            state.side = side(rank).into();
        }
        for peer in 0..self.ranks.len() {
            for rank in self.ranks[peer].observers.clone() {
                self.expect_silence(rank, peer);
            }
        }
    }

    /// Every caller shrinks at some time within `spread` after `start`.
    fn shrink(&mut self, number: u32, start: u64, spread: u64) {
        for rank in 0..self.ranks.len() {
            let time = start + self.below(spread);
            self.schedule(time, rank, Event::Shrink(number, Vec::new()));
        }
    }

    fn run(&mut self) {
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
            Event::Ended(peer) => machine.process_ended(peer),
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
                    self.transmit(rank, observer, Event::Ended(rank));
                }
                return;
            }
        }
        self.act(rank);
    }

    fn act(&mut self, rank: usize) {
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

    fn survivors(&self) -> impl Iterator<Item = (usize, &Rank)> {
        let ranks = self.ranks.iter().enumerate();
        ranks.filter(|(_, state)| !state.is_dead)
    }

    /// The decision of an agreement, if there is one. Every surviving rank must have an outcome, and all ranks
    /// that have a decision, dead or alive, must have the same.
    fn decision(&self, number: u32, case: &str) -> Option<&Decision> {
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
    fn assert_all_in(&self, number: u32, excluded: &[usize], case: &str) -> &Decision {
        let decision = self.decision(number, case).expect(case);
        for (rank, state) in self.survivors() {
            let is_in = state.outcomes[&number].is_ok() && !decision.absent.contains(&rank);
            assert_eq!(is_in, !excluded.contains(&rank), "{case}: rank {rank}");
        }
        decision
    }

    fn most_sent(&self) -> usize {
        self.ranks.iter().map(|state| state.sent).max().unwrap()
    }
}

/// Kills ranks before and during a shrink: runs of neighbours, the leaders one after another, and others. Some
/// ranks are stopped for a while. Returns the simulation and the ranks that died before anyone shrank.
fn kill_and_shrink(size: usize, seed: u64) -> Simulation {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    simulation.leaves_when_decided = seed.is_multiple_of(2);
    let spared = simulation.any_rank();
    let centre = simulation.any_rank();
    let mut early = match seed % 3 {
        // A rank's whole neighbourhood dies at once.
        0 => graph::neighbours(spared, size),
        1 => Vec::from_iter((0..size.min(32) / 2).map(|at| (centre + at) % size)),
        _ => vec![centre],
    };
    early.retain(|&rank| rank != spared);
    for &rank in &early {
        simulation.schedule(0, rank, Event::Kill);
    }
    for nth in 0..6 {
        let victim = [nth / 2 % size, simulation.any_rank()][nth % 2];
        let time = 10 * MILLISECOND + simulation.below(500 << nth << 1);
        if victim != spared && simulation.below(3) > 0 {
            simulation.schedule(time, victim, Event::Kill);
        }
        let stopped = simulation.any_rank();
        simulation.ranks[stopped].resumes_at = simulation.below(15 * MILLISECOND);
    }
    simulation.shrink(0, 10 * MILLISECOND, 2 * MILLISECOND);
    simulation.run();

    let decision = simulation.assert_all_in(0, &[], &case);
    assert!(
        early.iter().all(|it| decision.absent.contains(it)),
        "{case}"
    );
    let lowest = (0..size).find(|rank| !decision.absent.contains(rank));
    assert!(decision.value <= 1000 + lowest.unwrap() as u64, "{case}");
    simulation
}

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    for seed in 0..600 {
        kill_and_shrink(2 + seed as usize % 37, seed);
    }
}

/// Splits the network at a random moment of a shrink, for ever or for about as long as it takes to notice.
fn split_and_shrink(size: usize, seed: u64) -> Simulation {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    simulation.leaves_when_decided = seed.is_multiple_of(2);
    let boundary = 1 + simulation.below(size as u64 - 1) as usize;
    let stride = [1, 1, 7][seed as usize % 3];
    let side = |rank: usize| (rank * stride + seed as usize) % size < boundary;
    let is_permanent = seed % 5 < 3;
    let start = simulation.below(3 * MILLISECOND);
    let end = match is_permanent {
        true => u64::MAX,
        false => SILENCE + simulation.below(SECOND),
    };
    simulation.split(start..end, side);
    simulation.shrink(0, 0, 2 * MILLISECOND);
    simulation.run();

    let decision = simulation.decision(0, &case);
    let first_side = (0..size).filter(|&rank| side(rank)).count();
    let winner = match (2 * first_side).cmp(&size) {
        std::cmp::Ordering::Equal => side(0),
        order => order.is_gt(),
    };
    if is_permanent {
        // The larger side goes on, and the other fails unless the decision was made before the split.
        let decision = decision.expect(&case);
        for (rank, state) in simulation.survivors() {
            let is_in = state.outcomes[&0].is_ok() && !decision.absent.contains(&rank);
            let is_whole = decision.absent.is_empty();
            assert!(
                is_in == (side(rank) == winner) || is_in && is_whole,
                "{case}: rank {rank}"
            );
        }
    }
    simulation
}

#[test]
fn at_most_one_side_of_a_split_goes_on() {
    for seed in 0..600 {
        split_and_shrink(2 + seed as usize % 23, seed);
    }
}

#[test]
fn the_smaller_side_goes_on_only_by_excluding_the_other_by_name() {
    let mut simulation = Simulation::new(5, 1);
    simulation.split(0..u64::MAX, |rank| rank < 3);
    simulation.shrink(0, 0, MILLISECOND);
    simulation.schedule(10 * SILENCE, 3, Event::Shrink(1, vec![0, 1, 2]));
    simulation.schedule(10 * SILENCE, 4, Event::Shrink(1, Vec::new()));
    simulation.run();
    for state in &simulation.ranks[3..] {
        let refusal = state.outcomes[&0].clone().unwrap_err().to_string();
        assert!(
            refusal.contains("ranks 0, 1, 2 may be going on"),
            "{refusal}"
        );
        assert_eq!(
            state.outcomes[&1].as_ref().unwrap().absent,
            [0, 1, 2].into()
        );
    }
}

/// One shrink follows another while some ranks are still in the first. One caller excludes stopped ranks.
fn shrink_twice(size: usize, seed: u64) {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    let stopped = Vec::from_iter((0..size.min(9) - 2).map(|at| (seed as usize + at) % size));
    let caller = (seed as usize + size - 1) % size;
    for &rank in &stopped {
        simulation.ranks[rank].resumes_at = SECOND;
    }
    for number in 0..2 {
        for rank in 0..size {
            let exclude = if rank == caller { &stopped[..] } else { &[] };
            let time = simulation.below(MILLISECOND);
            simulation.schedule(time, rank, Event::Shrink(number, exclude.to_vec()));
        }
    }
    simulation.run();
    for (rank, state) in simulation.survivors().filter(|it| !stopped.contains(&it.0)) {
        let decision = state.outcomes.get(&1).expect(&case).as_ref().expect(&case);
        assert!(
            decision
                .absent
                .iter()
                .eq(&BTreeSet::from_iter(stopped.clone())),
            "{case}: rank {rank}"
        );
    }
}

#[test]
fn overlapping_shrinks_exclude_stopped_ranks() {
    for seed in 0..100 {
        shrink_twice(3 + seed as usize % 30, seed);
    }
}

/// How long a stall is simulated. Finding a cycle takes two trips around it.
fn stall_seconds(size: usize) -> u64 {
    5 + size as u64 / 400
}

/// Every rank waits in a barrier for the rank that `awaited` gives. Returns the simulation after [`stall_seconds`].
fn wait_in_a_chain(size: usize, awaited: impl Fn(usize) -> Option<usize>) -> Simulation {
    let call = Call {
        within: None,
        collective: Collective::Barrier,
        extent: Extent::Count(0),
        format: Format {
            kind: ElementType::U8,
            size: 1,
        },
        operator: None,
        root: 0,
        algorithm: Algorithm::Ring,
        memory: Memory::Host,
    };
    let mut simulation = Simulation::new(size, 7);
    for rank in 0..size {
        let collective = Some(0);
        let wait = awaited(rank).map(|peer| Wait {
            peer,
            collective,
            call,
        });
        let phase = simulation.below(SECOND);
        for time in (0..stall_seconds(size)).map(|tick| phase + tick * SECOND) {
            let activity = Activity {
                waits: Vec::from_iter(wait),
                idle: Duration::from_micros(time),
                refusal: None,
            };
            simulation.schedule(time, rank, Event::Tick(activity));
        }
    }
    simulation.run();
    simulation
}

fn check_chains(size: usize) -> usize {
    let chain = wait_in_a_chain(size, |rank| rank.checked_sub(1));
    for state in &chain.ranks[1..] {
        let trace = state.trace.as_ref().unwrap();
        assert_eq!(trace.straggler(), Some(0), "{trace}");
        assert!(trace.to_string().contains("rank 0 has not made that call"));
    }
    let cycle = wait_in_a_chain(size, |rank| Some((rank + 1) % size));
    for state in &cycle.ranks {
        let trace = state.trace.as_ref().unwrap().to_string();
        assert!(trace.contains("they wait for each other"), "{trace}");
    }
    chain.most_sent().max(cycle.most_sent())
}

/// Runs each kind of fault at this size, and requires that no rank sends more than a multiple of log n.
fn check_scale(size: usize, seeds: std::ops::Range<u64>) {
    let log = size.ilog2() as usize;
    let mut one_death = Simulation::new(size, 0);
    one_death.schedule(0, size / 2, Event::Kill);
    one_death.machines[1].fail(Error::Aborted { rank: 1 });
    one_death.act(1);
    one_death.shrink(0, 10 * MILLISECOND, MILLISECOND);
    one_death.run();
    one_death.assert_all_in(0, &[], "one death");
    assert!(one_death.survivors().all(|(_, it)| it.failure.is_some()));

    let one_death = one_death.most_sent();
    let many_deaths = seeds.map(|seed| kill_and_shrink(size, seed).most_sent());
    let many_deaths = many_deaths.max().unwrap();
    let chains = check_chains(size).div_ceil(stall_seconds(size) as usize);
    println!(
        "{size} ranks, the most messages from one rank: {one_death} for a death and a shrink, {many_deaths} \
         with up to 22 deaths, {chains} in each second of a stall"
    );
    assert!(one_death <= 10 * log && many_deaths <= 25 * log && chains <= 2 * log);
}

#[test]
fn a_rank_sends_a_logarithmic_number_of_messages() {
    check_scale(64, 0..6);
    check_scale(256, 0..3);
}

#[test]
#[ignore = "slow"]
fn four_thousand_ranks_agree() {
    check_scale(1024, 0..6);
    check_scale(4096, 0..3);
    shrink_twice(4096, 5);
    // A split costs messages for each rank that is cut off, so these cases are smaller.
    split_and_shrink(64, 0);
    cut_off_a_host(128);
}

#[test]
#[ignore = "slower; run it by hand"]
fn sixteen_thousand_ranks_agree() {
    check_scale(16_384, 0..3);
    shrink_twice(16_384, 5);
}

/// The eight lowest ranks are cut off, the leader among them.
fn cut_off_a_host(size: usize) {
    let mut simulation = Simulation::new(size, 3);
    simulation.split(0..u64::MAX, |rank| rank < 8);
    simulation.shrink(0, 0, MILLISECOND);
    simulation.run();
    simulation.assert_all_in(0, &Vec::from_iter(0..8), "a host is cut off");
    let most = simulation.ranks[8..]
        .iter()
        .map(|it| it.sent)
        .max()
        .unwrap();
    println!(
        "{size} ranks, a host of 8 cut off: at most {most} messages from one of the other ranks"
    );
}
