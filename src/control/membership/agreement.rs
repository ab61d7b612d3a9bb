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

use super::message::{Action, Departure, Message};
use super::view::View;
use super::vote::{Absence, Decision, Round, Step, Tally, Vote, left_out};
use crate::bootstrap::graph;
use crate::types::error::{Error, Result};

/// This rank's state in an agreement that has not concluded.
#[derive(Default)]
struct Agreement {
    excluded: BTreeSet<usize>,
    refusing: BTreeSet<usize>,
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

    fn absence(&self, view: &View, rank: usize) -> Option<Absence> {
        if self.excluded.contains(&rank) {
            return Some(Absence::Excluded);
        }
        let Some(departure) = view.departed.get(&rank) else {
            return self.refusing.contains(&rank).then_some(Absence::Refusing);
        };
        Some(match departure {
            Departure::Unreachable => Absence::Unreachable,
            Departure::Left(goodbye) => match &goodbye.successor {
                Some((_, decision)) if decision.absent.contains(&view.rank) => Absence::Unreachable,
                _ => Absence::Gone,
            },
            ended if ended.may_be_running() => Absence::Refusing,
            Departure::Ended { .. } => Absence::Gone,
        })
    }

    /// Sends this rank's report if it is due, and returns a step for all ranks if this rank is to take one.
    fn next_step(
        &mut self,
        view: &mut View,
        number: u32,
        adopted: &mut Vec<usize>,
    ) -> Option<Step> {
        let is_given_up = view.is_given_up || self.refusing.contains(&view.rank);
        if is_given_up || self.excluded.contains(&view.rank) {
            if self.vote.take().is_some() {
                let error = match is_given_up {
                    true => view.given_up(),
                    false => left_out(view.rank),
                };
                view.actions.push_back(Action::Decided(number, Err(error)));
            }
            return None;
        }
        let is_news = |rank: &usize| {
            !self.refusing.contains(rank) && self.absence(view, *rank) == Some(Absence::Refusing)
        };
        let refusing = Vec::from_iter(view.departed.keys().copied().filter(is_news));
        if !refusing.is_empty() {
            return Some(Step::Refusing(refusing));
        }
        // An excluded rank may be stopped, so floods must not depend on it.
        let is_present = |rank: &usize| self.absence(view, *rank).is_none();
        let below = (0..view.rank).rev().find(is_present);
        let above = (view.rank + 1..view.size).find(is_present);
        let nearest = below.into_iter().chain(above);
        adopted.extend(nearest.filter(|peer| !view.neighbours.contains(peer)));
        if below.is_none() && self.round.is_none_or(|round| round.leader < view.rank) {
            return Some(Step::Prepare(view.rank));
        }

        let round = self.round.filter(|round| round.leader <= view.rank)?;
        let parent = self.parent(view, round.leader);
        if let Some(parent) = parent {
            view.watch(parent);
        }
        let tally = match &self.sent {
            Some((_, sent_to)) if Some(*sent_to) == parent => return None,
            Some((tally, _)) => tally.clone(),
            None => match self.gather(view, round)? {
                Ok(tally) => tally,
                Err(error) => return Some(Step::Conclude(Err(error))),
            },
        };
        let Some(parent) = parent else {
            return Some(self.lead(view, round, tally));
        };
        let report = Step::Report(round, Box::new(tally.clone()));
        view.send(parent, Message::Agreement(number, report));
        self.sent = Some((tally, parent));
        None
    }

    /// This rank's nearest ancestor that is present, or else the leader. The leader itself has none.
    fn parent(&self, view: &View, leader: usize) -> Option<usize> {
        let mut position = graph::parent(view.rank - leader)?;
        while self.absence(view, leader + position).is_some()
            && let Some(higher) = graph::parent(position)
        {
            position = higher;
        }
        Some(leader + position)
    }

    /// The ranks that report to this one, and the absent ranks between them and this one.
    fn children(&self, view: &View, leader: usize) -> (Vec<usize>, Vec<(usize, Absence)>) {
        let mut children = Vec::new();
        let mut absent = Vec::new();
        let mut parents = Vec::from_iter(view.rank.checked_sub(leader));
        while let Some(position) = parents.pop() {
            for child in graph::children(position, view.size - leader) {
                match self.absence(view, leader + child) {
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
    fn gather(&self, view: &mut View, round: Round) -> Option<Result<Tally>> {
        let (children, absent) = self.children(view, round.leader);
        children.iter().for_each(|&child| view.watch(child));
        let report_of = |child: &usize| Some((*child, self.reports.get(&(round, *child))?));
        let reports: Vec<_> = children.iter().map(report_of).collect::<Option<_>>()?;

        let mut tally = Tally::default();
        if !round.has_proposal {
            let vote = self.vote.as_ref()?;
            tally.call.clone_from(&vote.call);
            tally.value = vote.value;
            tally
                .notes
                .extend(vote.note.clone().map(|it| (view.rank, it)));
            tally.accepted.clone_from(&self.accepted);
        }
        tally.absent.extend(absent);
        // The rank that misses a report may have no evidence of its own that the child has ended.
        for &rank in view.departed.keys() {
            if self.absence(view, rank) == Some(Absence::Gone) {
                tally.note_absence(rank, Absence::Gone);
            }
        }
        for &rank in &self.refusing {
            tally.note_absence(rank, Absence::Refusing);
        }
        for &rank in &self.excluded {
            tally.note_absence(rank, Absence::Excluded);
        }
        for (child, report) in reports {
            if report.call != tally.call {
                return Some(Err(Error::Disagreement {
                    rank: view.rank,
                    peer: child,
                    detail: format!("one calls {} and the other {}", tally.call, report.call),
                }));
            }
            tally.merge(report);
        }
        Some(Ok(tally))
    }

    /// What the leader does once every rank has reported in `round`.
    fn lead(&self, view: &View, round: Round, mut tally: Tally) -> Step {
        // This covers the ranks below the leader, and those that have departed since they reported.
        for &rank in view.departed.keys() {
            if let Some(absence) = self.absence(view, rank) {
                tally.note_absence(rank, absence);
            }
        }
        // A report may bring the leader's own absence before the flood does.
        match tally.absent.get(&view.rank) {
            None => {}
            Some(Absence::Refusing) => return Step::Refusing(vec![view.rank]),
            Some(_) => return Step::Begin(vec![view.rank]),
        }
        if let Err(error) = tally.check_quorum(view.rank, view.size) {
            return Step::Conclude(Err(error));
        }
        match (self.accepted.clone(), tally.accepted) {
            (Some((_, decision)), _) if round.has_proposal => Step::Conclude(Ok(decision)),
            (_, Some((_, decision))) => Step::Propose(view.rank, decision),
            (_, None) => {
                let decision = Decision {
                    absent: tally.absent.into_keys().collect(),
                    value: tally.value,
                    notes: tally.notes,
                };
                Step::Propose(view.rank, decision)
            }
        }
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

    /// Tells the outcome to a rank that the flood may miss. One that was cut off can be waiting for this rank alone.
    fn tell_outsider(&self, view: &mut View, peer: usize) {
        let Some((number, outcome)) = &self.concluded else {
            return;
        };
        if !view.neighbours.contains(&peer) && !view.has_departed(peer) {
            let step = Step::Conclude(outcome.clone());
            view.send(peer, Message::Agreement(*number, step));
        }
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
            let refusing = Vec::from_iter(agreement.refusing.iter().copied());
            let refusing = (!refusing.is_empty()).then_some(Step::Refusing(refusing));
            let steps = [Some(Step::Begin(excluded)), refusing, latest];
            let steps = steps.into_iter().flatten();
            news.extend(steps.map(|step| Message::Agreement(number, step)));
        }
        news
    }

    /// This rank's caller enters the agreement with this number.
    pub fn vote(&mut self, view: &mut View, number: u32, vote: Vote) {
        self.take_step(view, None, number, Step::Begin(vote.exclude.clone()));
        if let Some(agreement) = self.open.get_mut(&number) {
            agreement.vote = Some(vote);
        }
    }

    pub fn awaited_child(&self, view: &View, number: u32) -> Option<usize> {
        let agreement = self.open.get(&number)?;
        let round = agreement.round.filter(|_| agreement.sent.is_none())?;
        let (children, _) = agreement.children(view, round.leader);
        let is_awaited = |child: &usize| !agreement.reports.contains_key(&(round, *child));
        children.into_iter().find(is_awaited)
    }

    pub fn leader(&self, view: &View, number: u32) -> Option<usize> {
        let agreement = self.open.get(&number)?;
        (0..view.size).find(|&rank| agreement.absence(view, rank).is_none())
    }

    /// Takes a step that has come `from` a peer, or that this rank starts.
    pub fn take_step(&mut self, view: &mut View, from: Option<usize>, number: u32, step: Step) {
        if self.is_over(number) {
            if let Some(peer) = from.filter(|_| !matches!(step, Step::Conclude(_))) {
                self.tell_outsider(view, peer);
            }
            return;
        }
        view.begin_repairs();
        if let Entry::Vacant(entry) = self.open.entry(number) {
            entry.insert(Agreement::default());
            view.actions.push_back(Action::Begun(number));
            // `Prepare` and the later steps are flooded themselves, and a report answers one of those.
            if matches!(&step, Step::Begin(excluded) if excluded.is_empty()) {
                return view.flood(&Message::Agreement(number, step), from);
            }
        }
        let agreement = self.open.entry(number).or_default();
        let news = match step {
            Step::Begin(mut excluded) => {
                excluded.retain(|&rank| rank < view.size && agreement.excluded.insert(rank));
                (!excluded.is_empty()).then_some(Step::Begin(excluded))
            }
            Step::Refusing(mut ranks) => {
                ranks.retain(|&rank| rank < view.size && agreement.refusing.insert(rank));
                // Floods pass departed ranks by.
                for &rank in &ranks {
                    if view
                        .departed
                        .get(&rank)
                        .is_some_and(Departure::may_be_running)
                    {
                        view.tell_given_up(rank);
                    }
                }
                (!ranks.is_empty()).then_some(Step::Refusing(ranks))
            }
            Step::Prepare(leader) => {
                let is_news = agreement.enter(Round {
                    leader,
                    has_proposal: false,
                });
                is_news.then_some(Step::Prepare(leader))
            }
            Step::Propose(leader, decision) => {
                let is_news = agreement.enter(Round {
                    leader,
                    has_proposal: true,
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
                let may_have_split = !agreement.refusing.is_empty();
                let step = Step::Conclude(outcome.clone());
                view.flood(&Message::Agreement(number, step), from);
                self.open.retain(|&other, _| other > number);
                self.concluded = Some((number, outcome.clone()));
                if may_have_split {
                    for watcher in view.watchers.clone() {
                        self.tell_outsider(view, watcher);
                    }
                }
                view.actions.push_back(Action::Decided(number, outcome));
                None
            }
        };
        if let Some(step) = news {
            view.flood(&Message::Agreement(number, step), from);
        }
    }

    /// Takes every step that has become possible, in every open agreement.
    pub fn advance(&mut self, view: &mut View) {
        let mut next = self.open.keys().next().copied();
        while let Some(number) = next {
            while let Some(agreement) = self.open.get_mut(&number) {
                let mut adopted = Vec::new();
                let step = agreement.next_step(view, number, &mut adopted);
                for peer in adopted {
                    view.adopt(peer, self.news());
                }
                match step {
                    Some(step) => self.take_step(view, None, number, step),
                    None => break,
                }
            }
            let mut numbers = self.open.keys().copied();
            next = numbers.find(|&other| other > number);
        }
    }
}
