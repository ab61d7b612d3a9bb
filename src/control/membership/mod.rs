//! Who is in a rank's communicator, as a state machine with no I/O and no clock.
//!
//! The control thread gives it messages, the ends of processes and the time, and carries out the
//! [`Action`]s that it returns. The tests run thousands of them in a simulated network.
//!
//! It has three parts. The [`view`] knows which ranks have departed, and spreads news. On top of it, [`stall`]
//! explains waits and [`agreement`] agrees on survivors.
//!
//! The machine assumes that messages between two live ranks arrive, and in order.

mod agreement;
mod message;
#[cfg(test)]
mod simulation;
mod stall;
mod trace;
mod view;
mod vote;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::history::{History, RECORD_DEPTH};
use crate::bootstrap::graph;
use crate::types::error::Error;
use agreement::Agreements;
pub(crate) use message::{Action, Departure, Goodbye, Message};
use stall::Stalls;
pub(crate) use trace::{Activity, Trace, Wait};
use view::View;
use vote::Step;
pub(crate) use vote::{Decision, Vote, left_out};

pub(crate) struct Membership {
    view: View,
    agreements: Agreements,
    stalls: Stalls,
}

impl Membership {
    pub fn new(rank: usize, size: usize, history: Arc<History>, now: Duration) -> Self {
        Self {
            view: View::new(rank, size, history),
            agreements: Agreements::default(),
            stalls: Stalls::new(now),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.view.actions.pop_front()
    }

    pub fn has_departed(&self, peer: usize) -> bool {
        self.view.has_departed(peer)
    }

    pub fn has_failed(&self) -> bool {
        self.view.has_failed()
    }

    /// The neighbours that have not departed.
    pub fn remaining_neighbours(&self) -> impl Iterator<Item = usize> {
        self.view.remaining_neighbours()
    }

    pub fn receive(&mut self, from: usize, message: Message, now: Duration) {
        if !self.view.is_peer(from) {
            return;
        }
        // A rank that has been cut off would report the ranks on this side as unreachable in turn. So nothing
        // that it says counts any more, and it is only told that it is out.
        let departure = self.view.departed.get(&from);
        let is_cut_off = departure.is_some_and(Departure::may_be_running);
        if is_cut_off || self.view.is_given_up {
            if !matches!(message, Message::Unreachable(_) | Message::Goodbye(_)) {
                let out = if is_cut_off { from } else { self.view.rank };
                self.view.send(from, Message::Unreachable(vec![out]));
            }
            return;
        }
        let view = &mut self.view;
        match message {
            Message::Status(status) => self.stalls.receive_status(view, from, status, now),
            Message::Inquiry(status) => self.stalls.receive_inquiry(view, from, &status, now),
            Message::Trace(trace) => self.stalls.receive_trace(view, from, trace, now),
            Message::Failure(error) => view.spread_failure(error, Some(from)),
            Message::Watching => _ = view.watchers.insert(from),
            Message::Goodbye(goodbye) => self.depart(from, Departure::Left(goodbye)),
            Message::FirstDeparture(rank, departure) => {
                self.receive_first_departure(from, rank, departure);
            }
            Message::Unreachable(ranks) => view.spread_unreachable(ranks, Some(from)),
            Message::Agreement(number, step) => {
                self.agreements.take_step(view, Some(from), number, step)
            }
        }
        self.advance();
    }

    /// The port of `peer` refuses connections. Unless the end of its process `is_confirmed`, a firewall may be
    /// the cause.
    pub fn process_ended(&mut self, peer: usize, is_confirmed: bool) {
        let is_abrupt = graph::neighbours(self.view.rank, self.view.size).contains(&peer);
        self.depart(
            peer,
            Departure::Ended {
                is_abrupt,
                is_confirmed,
            },
        );
        self.advance();
    }

    /// The machines of `peers` do not answer. `error` says so, and ends the communicator.
    pub fn machines_silent(&mut self, peers: Vec<usize>, error: Error) {
        self.view.spread_failure(error, None);
        self.view.spread_unreachable(peers, None);
        self.advance();
    }

    /// Ends the communicator on every rank, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        self.view.spread_failure(error, None);
        self.advance();
    }

    /// Says goodbye to the neighbours and to `others`. The machine takes no more input afterwards.
    pub fn leave(&mut self, others: impl IntoIterator<Item = usize>) -> Goodbye {
        // Peers may have left before this rank made its last calls.
        self.view.compare_with_departed();
        let goodbye = Goodbye {
            record: Some(self.view.history.record(RECORD_DEPTH)),
            successor: self.agreements.successor.clone(),
        };
        let mut peers = BTreeSet::from_iter(others);
        peers.extend(&self.view.watchers);
        for peer in peers {
            if !self.view.has_departed(peer) {
                self.view.send(peer, Message::Goodbye(goodbye.clone()));
            }
        }
        goodbye
    }

    /// To be called at least once a second. An idle rank sends nothing.
    pub fn tick(&mut self, activity: Activity, now: Duration) {
        if !self.has_failed() {
            self.stalls.tick(&mut self.view, activity, now);
            self.advance();
        }
    }

    /// Asks `peer` for its status. [`Action::Heard`] or [`Action::Departed`] follows, unless it is stopped.
    pub fn inquire(&mut self, peer: usize, now: Duration) {
        self.stalls.inquire(&mut self.view, peer, now);
    }

    /// Makes sure that this rank learns of `peer`'s departure, and only after `peer`'s last message.
    pub fn watch(&mut self, peer: usize) {
        self.view.watch(peer);
    }

    /// This rank's caller enters the agreement with this number. [`Action::Decided`] gives the outcome.
    pub fn vote(&mut self, number: u32, vote: Vote) {
        self.agreements.vote(&mut self.view, number, vote);
        self.advance();
    }

    /// The rank whose report this one is waiting for in an agreement, if it is waiting for a child.
    pub fn awaited_child(&self, number: u32) -> Option<usize> {
        self.agreements.awaited_child(&self.view, number)
    }

    /// The lowest rank that may still take part in an agreement. It leads that agreement.
    pub fn leader(&self, number: u32) -> Option<usize> {
        self.agreements.leader(&self.view, number)
    }

    /// Ends an agreement with `error` on every rank.
    pub fn abandon(&mut self, number: u32, error: Error) {
        let step = Step::Conclude(Err(error));
        (self.agreements).take_step(&mut self.view, None, number, step);
    }

    /// Notes that an agreement has given this rank a new communicator. Its goodbye will say so, so that the
    /// ranks that were left out do not count it as dead and go on as a second job.
    pub fn set_successor(&mut self, number: u32, decision: Decision) {
        self.agreements.successor = Some((number, decision));
    }

    /// Notes what this rank has itself learnt of `peer`.
    fn depart(&mut self, peer: usize, departure: Departure) {
        // A rank that merely exits on an error passes the error to its neighbours first. Other ranks may see
        // it end before the error reaches them, so they must not report it.
        let is_certain = !departure.is_unexplained();
        if self.note_departure(peer, departure) && is_certain {
            self.view.spread_first_departure(peer, None);
        }
    }

    fn receive_first_departure(&mut self, from: usize, rank: usize, departure: Departure) {
        if !self.view.is_peer(rank) || departure == Departure::Unreachable {
            return;
        }
        // A neighbour's own last messages may still be on their way, and its departure must follow them.
        if !self.view.watched.contains(&rank) || self.view.has_departed(rank) {
            self.note_departure(rank, departure);
            self.view.spread_first_departure(rank, Some(from));
        }
    }

    /// Returns whether this is news.
    fn note_departure(&mut self, peer: usize, mut departure: Departure) -> bool {
        if let Some(known) = self.view.departed.get(&peer) {
            if !known.is_unexplained() || departure.is_unexplained() {
                return false;
            }
            if let Departure::Ended { is_confirmed, .. } = &mut departure {
                *is_confirmed |= !known.may_be_running();
            }
        }
        self.view.departed.insert(peer, departure.clone());
        if let Departure::Left(goodbye) = &departure {
            if let Some(record) = &goodbye.record {
                self.view.compare(peer, record);
            }
            if let Some((number, decision)) = goodbye.successor.clone() {
                let step = Step::Conclude(Ok(decision));
                (self.agreements).take_step(&mut self.view, Some(peer), number, step);
            }
        }
        self.view
            .actions
            .push_back(Action::Departed(peer, departure));
        true
    }

    /// Takes every step that the last input has made possible.
    fn advance(&mut self) {
        self.view.repair_ring(|| self.agreements.news());
        self.agreements.advance(&mut self.view);
    }
}
