//! Agreement on who is still in, whoever dies meanwhile. Shrinking, growing and `agree_on_step` use it.
//!
//! This is Paxos, with O(log n) messages for each rank. The lowest rank that is present is the leader. What
//! it says is flooded, and the answers are merged on their way up a tree whose root it is:
//!
//! 1. The leader floods `Prepare`. Each rank reports its caller's vote, and any proposal that it has accepted.
//! 2. The leader floods `Propose`: the latest accepted proposal if there is one, and else the merged votes.
//!    Each rank accepts it and reports that.
//! 3. The leader floods `Conclude`.
//!
//! If the leader dies, the next rank starts again from 1. If a rank inside the tree dies, its children
//! report to their grandparent. Both rounds of reports need a [quorum](Tally::check_quorum), so at most one
//! side of a split network concludes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Action, Departure, Membership, Message};
use crate::bootstrap::graph;
use crate::bootstrap::peer_info::name_ranks;
use crate::types::error::{Error, Result};

/// What one caller brings to an agreement.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vote {
    /// The call that it makes, for the error if another rank makes a different one.
    pub call: String,
    /// Ranks to leave out, even if they are alive.
    pub exclude: Vec<usize>,
    /// The decision holds the least of these.
    pub value: u64,
    /// Anything else that all ranks must learn of this one.
    pub note: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// The ranks that are out.
    pub absent: BTreeSet<usize>,
    pub value: u64,
    pub notes: BTreeMap<usize, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Flooded: some caller has entered the agreement, and these ranks are excluded.
    Begin(Vec<usize>),
    /// Flooded: this rank leads.
    Prepare(usize),
    /// Flooded: this leader proposes this decision.
    Propose(usize, Decision),
    /// To the sender's parent: what the sender's subtree says in this round.
    Report(Round, Box<Tally>),
    /// Flooded: the outcome.
    Conclude(Result<Decision>),
}

/// One round of reports. Later rounds compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Round {
    leader: usize,
    has_proposal: bool,
}

/// Why a rank does not take part. Of two reasons, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Absence {
    /// It has left or ended.
    Gone,
    /// It may be going on without us.
    Unreachable,
    Excluded,
}

/// The merged reports of a subtree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    absent: BTreeMap<usize, Absence>,
    /// The call that these ranks make. Only the first round has it, and the fields below.
    call: String,
    value: u64,
    notes: BTreeMap<usize, Vec<u8>>,
    /// The proposal of the highest leader that any of them has accepted.
    accepted: Option<(usize, Decision)>,
}

impl Tally {
    fn note_absence(&mut self, rank: usize, absence: Absence) {
        let known = self.absent.entry(rank).or_insert(absence);
        *known = absence.max(*known);
    }

    fn merge(&mut self, other: &Self) {
        for (&rank, &absence) in &other.absent {
            self.note_absence(rank, absence);
        }
        self.value = self.value.min(other.value);
        self.notes.extend(other.notes.clone());
        let leader_of = |tally: &Self| tally.accepted.as_ref().map(|(leader, _)| *leader);
        if leader_of(other) > leader_of(self) {
            self.accepted.clone_from(&other.accepted);
        }
    }

    /// The ranks that took part must outnumber the unreachable ones. In a tie, the side that has the lowest
    /// rank wins. Ranks that are gone or excluded count for neither side.
    fn check_quorum(&self, leader: usize, size: usize) -> Result<()> {
        let unreachable = self.absent.iter();
        let unreachable = unreachable.filter(|(_, absence)| **absence == Absence::Unreachable);
        let unreachable = Vec::from_iter(unreachable.map(|(&rank, _)| rank));
        let present = size.saturating_sub(self.absent.len());
        let Some(&lowest) = unreachable.first() else {
            return Ok(());
        };
        if present > unreachable.len() || present == unreachable.len() && leader < lowest {
            return Ok(());
        }
        Err(Error::Join(format!(
            "{} may be going on without this side of the job, which has only {present} of the {size} ranks; \
             if they are known to be down, exclude them by name in `shrink`",
            name_ranks(unreachable)
        )))
    }
}

/// The error of a caller that the other ranks go on without.
pub(crate) fn left_out(rank: usize) -> Error {
    Error::Invalid(format!(
        "rank {rank} is excluded, and the other ranks go on without it"
    ))
}

/// This rank's state in an agreement that has not concluded.
#[derive(Default)]
struct Agreement {
    excluded: BTreeSet<usize>,
    /// `None` until this rank's caller enters.
    vote: Option<Vote>,
    round: Option<Round>,
    accepted: Option<(usize, Decision)>,
    /// The reports of children, by round and rank. A report may come before its round has been flooded here.
    reports: BTreeMap<(Round, usize), Tally>,
    /// This rank's report in the present round, and the parent that it was last sent to.
    sent: Option<(Tally, usize)>,
}

impl Agreement {
    /// Moves on to `round`, and returns whether that is a later one.
    fn enter(&mut self, round: Round) -> bool {
        if self.round >= Some(round) {
            return false;
        }
        self.round = Some(round);
        self.sent = None;
        self.reports.retain(|&(of, _), _| of >= round);
        true
    }
}

/// The agreements of a communicator. All ranks number them in the order in which they call them.
#[derive(Default)]
pub(super) struct Agreements {
    open: BTreeMap<u32, Agreement>,
    /// The latest that has concluded. No rank that takes part can be further behind than that.
    concluded: Option<(u32, Result<Decision>)>,
    /// The agreement that gave this rank a new communicator.
    pub successor: Option<(u32, Decision)>,
}

impl Agreements {
    fn is_over(&self, number: u32) -> bool {
        self.concluded.as_ref().is_some_and(|it| it.0 >= number)
    }

    /// The messages that bring a new neighbour up to date.
    pub fn news(&self) -> Vec<Message> {
        let mut news = Vec::new();
        if let Some((number, outcome)) = self.concluded.clone() {
            news.push(Message::Agreement(number, Step::Conclude(outcome)));
        }
        for (&number, agreement) in &self.open {
            let excluded = agreement.excluded.iter().copied().collect();
            let latest = match (agreement.round, agreement.accepted.clone()) {
                (Some(round), Some((leader, decision))) if round.has_proposal => {
                    Some(Step::Propose(leader, decision))
                }
                (round, _) => round.map(|round| Step::Prepare(round.leader)),
            };
            let steps = [Step::Begin(excluded)].into_iter().chain(latest);
            news.extend(steps.map(|step| Message::Agreement(number, step)));
        }
        news
    }
}

impl Membership {
    /// This rank's caller enters the agreement with this number. [`Action::Decided`] gives the outcome.
    pub fn vote(&mut self, number: u32, vote: Vote) {
        if self.agreements.is_over(number) {
            return;
        }
        self.take_step(None, number, Step::Begin(vote.exclude.clone()));
        if let Some(agreement) = self.agreements.open.get_mut(&number) {
            agreement.vote = Some(vote);
        }
        self.advance();
    }

    /// The rank whose report this one is waiting for, if it is waiting for a child.
    pub fn awaited_child(&self, number: u32) -> Option<usize> {
        let agreement = self.agreements.open.get(&number)?;
        let round = agreement.round.filter(|_| agreement.sent.is_none())?;
        let (children, _) = self.children(agreement, round.leader);
        let is_awaited = |child: &usize| !agreement.reports.contains_key(&(round, *child));
        children.into_iter().find(is_awaited)
    }

    /// The lowest rank that may still take part. It leads the agreement.
    pub fn leader(&self, number: u32) -> Option<usize> {
        let agreement = self.agreements.open.get(&number)?;
        (0..self.size).find(|&rank| self.absence(agreement, rank).is_none())
    }

    /// Ends an agreement with `error` on every rank.
    pub fn abandon(&mut self, number: u32, error: Error) {
        self.take_step(None, number, Step::Conclude(Err(error)));
    }

    /// Notes that an agreement has given this rank a new communicator. Its goodbye will say so, so that the
    /// ranks that were left out do not count it as dead and go on as a second job.
    pub fn set_successor(&mut self, number: u32, decision: Decision) {
        self.agreements.successor = Some((number, decision));
    }

    pub(super) fn receive_step(&mut self, from: usize, number: u32, step: Step) {
        self.take_step(Some(from), number, step);
    }

    fn take_step(&mut self, from: Option<usize>, number: u32, step: Step) {
        if self.agreements.is_over(number) {
            return;
        }
        self.begin_repairs();
        if let Entry::Vacant(entry) = self.agreements.open.entry(number) {
            entry.insert(Agreement::default());
            self.actions.push_back(Action::Begun(number));
            // `Prepare` and the later steps are flooded themselves, and a report answers one of those.
            if matches!(&step, Step::Begin(excluded) if excluded.is_empty()) {
                return self.flood(&Message::Agreement(number, step), from);
            }
        }
        let size = self.size;
        let agreement = self.agreements.open.entry(number).or_default();
        let news = match step {
            Step::Begin(mut excluded) => {
                excluded.retain(|&rank| rank < size && agreement.excluded.insert(rank));
                (!excluded.is_empty()).then_some(Step::Begin(excluded))
            }
            Step::Prepare(leader) => {
                let has_proposal = false;
                let is_news = agreement.enter(Round {
                    leader,
                    has_proposal,
                });
                is_news.then_some(Step::Prepare(leader))
            }
            Step::Propose(leader, decision) => {
                let has_proposal = true;
                let is_news = agreement.enter(Round {
                    leader,
                    has_proposal,
                });
                if is_news {
                    agreement.accepted = Some((leader, decision.clone()));
                }
                is_news.then_some(Step::Propose(leader, decision))
            }
            Step::Report(round, tally) => {
                if let Some(child) = from.filter(|_| agreement.round <= Some(round)) {
                    agreement.reports.insert((round, child), *tally);
                }
                None
            }
            Step::Conclude(outcome) => {
                let step = Step::Conclude(outcome.clone());
                self.flood(&Message::Agreement(number, step), from);
                self.agreements.open.retain(|&other, _| other > number);
                self.agreements.concluded = Some((number, outcome.clone()));
                self.actions.push_back(Action::Decided(number, outcome));
                None
            }
        };
        if let Some(step) = news {
            self.flood(&Message::Agreement(number, step), from);
        }
    }

    pub(super) fn advance_agreements(&mut self) {
        let mut next = self.agreements.open.keys().next().copied();
        while let Some(number) = next {
            // The agreement is taken out of the map while it and `self` are both changed.
            while let Some(mut agreement) = self.agreements.open.remove(&number) {
                let mut adopted = Vec::new();
                let step = self.next_step(number, &mut agreement, &mut adopted);
                self.agreements.open.insert(number, agreement);
                adopted.into_iter().for_each(|peer| self.adopt(peer));
                match step {
                    Some(step) => self.take_step(None, number, step),
                    None => break,
                }
            }
            let mut numbers = self.agreements.open.keys().copied();
            next = numbers.find(|&other| other > number);
        }
    }

    fn absence(&self, agreement: &Agreement, rank: usize) -> Option<Absence> {
        if agreement.excluded.contains(&rank) {
            return Some(Absence::Excluded);
        }
        Some(match self.departed.get(&rank)? {
            Departure::Unreachable => Absence::Unreachable,
            Departure::Left(goodbye) => match &goodbye.successor {
                Some((_, decision)) if decision.absent.contains(&self.rank) => Absence::Unreachable,
                _ => Absence::Gone,
            },
            Departure::Ended { .. } => Absence::Gone,
        })
    }

    /// Sends this rank's report if it is due, and returns a step for all ranks if this rank is to take one.
    fn next_step(
        &mut self,
        number: u32,
        agreement: &mut Agreement,
        adopted: &mut Vec<usize>,
    ) -> Option<Step> {
        if self.is_given_up || agreement.excluded.contains(&self.rank) {
            if agreement.vote.take().is_some() {
                let error = match self.is_given_up {
                    true => self.given_up(),
                    false => left_out(self.rank),
                };
                self.actions.push_back(Action::Decided(number, Err(error)));
            }
            return None;
        }
        // An excluded rank may be stopped, so floods must not depend on it.
        let is_present = |rank: &usize| self.absence(agreement, *rank).is_none();
        let below = (0..self.rank).rev().find(is_present);
        let above = (self.rank + 1..self.size).find(is_present);
        let nearest = below.into_iter().chain(above);
        adopted.extend(nearest.filter(|peer| !self.neighbours.contains(peer)));
        if below.is_none() && agreement.round.is_none_or(|round| round.leader < self.rank) {
            return Some(Step::Prepare(self.rank));
        }

        let round = agreement.round.filter(|round| round.leader <= self.rank)?;
        let parent = self.parent(agreement, round.leader);
        if let Some(parent) = parent {
            self.watch(parent);
        }
        let tally = match &agreement.sent {
            Some((_, sent_to)) if Some(*sent_to) == parent => return None,
            Some((tally, _)) => tally.clone(),
            None => match self.gather(agreement, round)? {
                Ok(tally) => tally,
                Err(error) => return Some(Step::Conclude(Err(error))),
            },
        };
        let Some(parent) = parent else {
            return Some(self.lead(agreement, round, tally));
        };
        let report = Step::Report(round, Box::new(tally.clone()));
        self.send(parent, Message::Agreement(number, report));
        agreement.sent = Some((tally, parent));
        None
    }

    /// This rank's nearest ancestor that is present, or else the leader. The leader itself has none.
    fn parent(&self, agreement: &Agreement, leader: usize) -> Option<usize> {
        let mut position = graph::parent(self.rank - leader)?;
        while self.absence(agreement, leader + position).is_some()
            && let Some(higher) = graph::parent(position)
        {
            position = higher;
        }
        Some(leader + position)
    }

    /// The ranks that report to this one, and the absent ranks between them and this one.
    fn children(
        &self,
        agreement: &Agreement,
        leader: usize,
    ) -> (Vec<usize>, Vec<(usize, Absence)>) {
        let mut children = Vec::new();
        let mut absent = Vec::new();
        let mut parents = Vec::from_iter(self.rank.checked_sub(leader));
        while let Some(position) = parents.pop() {
            for child in graph::children(position, self.size - leader) {
                match self.absence(agreement, leader + child) {
                    None => children.push(leader + child),
                    Some(absence) => {
                        absent.push((leader + child, absence));
                        parents.push(child);
                    }
                }
            }
        }
        (children, absent)
    }

    /// The tally of this rank's subtree, once all of it has reported.
    fn gather(&mut self, agreement: &Agreement, round: Round) -> Option<Result<Tally>> {
        let (children, absent) = self.children(agreement, round.leader);
        children.iter().for_each(|&child| self.watch(child));
        let report_of = |child: &usize| Some((*child, agreement.reports.get(&(round, *child))?));
        let reports: Vec<_> = children.iter().map(report_of).collect::<Option<_>>()?;

        let mut tally = Tally::default();
        if !round.has_proposal {
            let vote = agreement.vote.as_ref()?;
            tally.call.clone_from(&vote.call);
            tally.value = vote.value;
            tally
                .notes
                .extend(vote.note.clone().map(|it| (self.rank, it)));
            tally.accepted.clone_from(&agreement.accepted);
        }
        tally.absent.extend(absent);
        for &rank in &agreement.excluded {
            tally.note_absence(rank, Absence::Excluded);
        }
        for (child, report) in reports {
            if report.call != tally.call {
                return Some(Err(Error::Disagreement {
                    rank: self.rank,
                    peer: child,
                    detail: format!("one calls {} and the other {}", tally.call, report.call),
                }));
            }
            tally.merge(report);
        }
        Some(Ok(tally))
    }

    /// What the leader does once every rank has reported in `round`.
    fn lead(&self, agreement: &Agreement, round: Round, mut tally: Tally) -> Step {
        // This covers the ranks below the leader, and those that have departed since they reported.
        for &rank in self.departed.keys() {
            if let Some(absence) = self.absence(agreement, rank) {
                tally.note_absence(rank, absence);
            }
        }
        if tally.absent.contains_key(&self.rank) {
            // A report has brought the leader's own exclusion before the flood did.
            return Step::Begin(vec![self.rank]);
        }
        if let Err(error) = tally.check_quorum(self.rank, self.size) {
            return Step::Conclude(Err(error));
        }
        match (agreement.accepted.clone(), tally.accepted) {
            (Some((_, decision)), _) if round.has_proposal => Step::Conclude(Ok(decision)),
            (_, Some((_, decision))) => Step::Propose(self.rank, decision),
            (_, None) => {
                let decision = Decision {
                    absent: tally.absent.into_keys().collect(),
                    value: tally.value,
                    notes: tally.notes,
                };
                Step::Propose(self.rank, decision)
            }
        }
    }
}
