//! All ranks and their queues, run on symbols.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::deadlock::{self, Blocked};
use super::flaw::Flaw;
use super::goal::Goal;
use crate::plan::cursor::Cursor;
use crate::plan::definition::{Limits, Plan, QUEUE_DEPTH};
use crate::plan::order::{Order, Sum, Sums};
use crate::plan::step::{ChunkList, Place, Source, Step};
use crate::plan::topology::Topology;
use crate::types::element::Form;

/// One call of the collective. The machine runs several, one after another, with no pause between them.
pub(super) struct Trial {
    pub tiles: usize,
    pub uneven: bool,
    pub in_place: bool,
}

impl Trial {
    fn tiles_of(&self, chunk: usize) -> usize {
        if self.uneven {
            self.tiles - chunk * 7 % self.tiles
        } else {
            self.tiles
        }
    }
}

/// A tile of a chunk in a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    call: usize,
    chunk: usize,
    tile: usize,
}

#[derive(Clone, Copy)]
struct Value {
    of: Tile,
    sum: Sum,
    form: Form,
}

/// What one step sent to one peer.
struct Message<'a> {
    /// All chunks of that step.
    chunks: &'a [usize],
    /// A value for each of them that has the tile.
    values: Vec<Value>,
}

#[derive(Default)]
struct Rank<'a> {
    call: usize,
    cursor: Cursor,
    output: HashMap<Tile, Value>,
    scratch: HashMap<usize, Value>,
    overwritten: HashSet<Tile>,
    blocked: Option<Blocked<'a>>,
}

pub(super) struct Machine<'a> {
    goal: &'a Goal,
    plans: &'a [Plan],
    trials: &'a [Trial],
    limits: Limits,
    ranks: Vec<Rank<'a>>,
    /// The queue from each sender to each receiver.
    queues: BTreeMap<(usize, usize), VecDeque<Message<'a>>>,
    sums: Sums,
    /// The different results that there have been so far, by `Goal::result_number`.
    results: Vec<Vec<Sum>>,
}

impl<'a> Machine<'a> {
    pub fn new(goal: &'a Goal, plans: &'a [Plan], trials: &'a [Trial], limits: Limits) -> Self {
        Self {
            goal,
            plans,
            trials,
            limits,
            ranks: plans.iter().map(|_| Rank::default()).collect(),
            queues: BTreeMap::new(),
            sums: Sums::new(goal.ranks),
            results: vec![Vec::new(); goal.result_number(goal.ranks - 1, goal.chunks)],
        }
    }

    /// Runs every trial, and returns the order in which the plans reduced.
    pub fn run(mut self, topology: &Topology) -> Result<Order, Flaw> {
        let mut progressed = true;
        while std::mem::take(&mut progressed) {
            for rank in 0..self.goal.ranks {
                while self.advance(rank)? {
                    progressed = true;
                }
            }
        }
        let blocked = Vec::from_iter(self.ranks.iter().map(|rank| rank.blocked));
        if let Some(report) = deadlock::explain(&blocked) {
            return Err(Flaw::Deadlock(report));
        }
        for (&(sender, receiver), queue) in &self.queues {
            if let Some(message) = queue.front() {
                return Err(Flaw::Result {
                    rank: receiver,
                    chunk: message.chunks[0],
                    problem: format!("it never receives what rank {sender} sent"),
                });
            }
        }
        if !self.goal.reduces() {
            self.results.clear();
        }
        self.results.retain(|sums| !sums.is_empty());
        let mut order = self.sums.order(&self.results, topology);
        // Of a scan, it is the last rank's results that are written out.
        order
            .chunks
            .drain(..order.chunks.len().saturating_sub(self.goal.chunks));
        Ok(order)
    }

    /// Takes one step on `rank`, if it can.
    fn advance(&mut self, rank: usize) -> Result<bool, Flaw> {
        let call = self.ranks[rank].call;
        let Some(trial) = self.trials.get(call) else {
            return Ok(false);
        };
        let Some((step, tile)) = self.ranks[rank]
            .cursor
            .current(&self.plans[rank], trial.tiles)
        else {
            self.check_outputs(rank)?;
            self.ranks[rank] = Rank {
                call: call + 1,
                ..Rank::default()
            };
            return Ok(true);
        };
        let chunks = step
            .chunks()
            .iter()
            .filter(|&&chunk| tile < trial.tiles_of(chunk));
        if chunks.clone().next().is_some() {
            self.ranks[rank].blocked = self.obstacle(rank, step, tile);
            if self.ranks[rank].blocked.is_some() {
                return Ok(false);
            }
            let tiles = chunks.map(|&chunk| Tile { call, chunk, tile });
            self.execute(rank, step, tiles)
                .map_err(|problem| Flaw::Step {
                    rank,
                    step: Box::new(step.clone()),
                    problem,
                })?;
        }
        self.ranks[rank].cursor.advance();
        Ok(true)
    }

    /// A step runs only when all its messages have come and all its queues have room.
    fn obstacle(&self, rank: usize, step: &'a Step, tile: usize) -> Option<Blocked<'a>> {
        let length = |from, to| self.queues.get(&(from, to)).map_or(0, VecDeque::len);
        let empty = step.senders().find(|&peer| length(peer, rank) == 0);
        let full = || {
            step.receivers()
                .find(|&peer| length(rank, peer) == QUEUE_DEPTH)
        };
        Some(Blocked {
            step,
            tile,
            peer: empty.or_else(full)?,
            is_full: empty.is_none(),
        })
    }

    /// Runs a step on one tile of each of its chunks.
    fn execute(
        &mut self,
        rank: usize,
        step: &'a Step,
        tiles: impl Iterator<Item = Tile>,
    ) -> Result<(), String> {
        if self.goal.reduces() && step.reads(Place::Output) && step.form() != Form::Complete {
            return Err("a complete value cannot become partial again".into());
        }
        let messages = step
            .sources
            .iter()
            .map(|source| self.receive(rank, step, source.place));
        let messages: Vec<Vec<Value>> = messages.collect::<Result<_, _>>()?;

        let mut values = Vec::new();
        for (position, of) in tiles.enumerate() {
            let operand = |(&source, message): (&Source, &Vec<Value>)| {
                let value = match source.place {
                    Place::Peer(_) => message.get(position).copied(),
                    local => self.load(rank, local, of)?,
                };
                self.check_operand(step, source, value, of)
            };
            let operands = step.sources.iter().zip(&messages).map(operand);
            let operands: Vec<Sum> = operands.collect::<Result<_, _>>()?;
            let value = Value {
                of,
                sum: self.sums.reduce(&operands),
                form: step.form(),
            };
            self.store(rank, step, value)?;
            values.push(value);
        }

        for peer in step.receivers() {
            let message = Message {
                chunks: step.chunks(),
                values: values.clone(),
            };
            self.queues
                .entry((rank, peer))
                .or_default()
                .push_back(message);
        }
        Ok(())
    }

    /// The values in the next message from `place`. A local place has none.
    fn receive(&mut self, rank: usize, step: &Step, place: Place) -> Result<Vec<Value>, String> {
        let queue = place
            .peer()
            .and_then(|peer| self.queues.get_mut(&(peer, rank)));
        match queue.and_then(VecDeque::pop_front) {
            None => Ok(Vec::new()),
            Some(message) if message.chunks == step.chunks() => Ok(message.values),
            Some(message) => Err(format!(
                "it needs {}, but the next message from {place} holds {}",
                ChunkList(step.chunks()),
                ChunkList(message.chunks)
            )),
        }
    }

    /// What a local place holds where the tile `of` belongs.
    fn load(&self, rank: usize, local: Place, of: Tile) -> Result<Option<Value>, String> {
        let state = &self.ranks[rank];
        Ok(match local {
            Place::Input if state.overwritten.contains(&of) => {
                return Err(
                    "in place, the output has already overwritten this input; if the plan \
                            is not meant to run in place, declare it `out_of_place_only`"
                        .into(),
                );
            }
            Place::Input => Some(Value {
                of,
                sum: rank,
                form: Form::Term,
            }),
            Place::Output => state.output.get(&of).copied(),
            _ => state
                .scratch
                .get(&self.plans[rank].scratch_tile(of.chunk, of.tile))
                .copied(),
        })
    }

    /// Checks that `value` is the tile that the step needs, in the form that it expects.
    fn check_operand(
        &self,
        step: &Step,
        Source { place, form }: Source,
        value: Option<Value>,
        of: Tile,
    ) -> Result<Sum, String> {
        let value = value.ok_or_else(|| format!("nothing has been written to {place}"))?;
        if value.of != of {
            let name = |t: Tile| format!("tile {} of chunk {} in call {}", t.tile, t.chunk, t.call);
            Err(format!(
                "it needs {}, but gets {} from {place}",
                name(of),
                name(value.of)
            ))
        } else if self.goal.reduces() && value.form != form {
            Err(format!(
                "it takes the value from {place} as {form:?}, but that is {:?}",
                value.form
            ))
        } else if step.sources.len() > 1 && form == Form::Complete {
            Err(format!(
                "it reduces the value from {place}, which is already complete"
            ))
        } else {
            Ok(value.sum)
        }
    }

    /// Writes `value` to the step's local sink, if it has one.
    fn store(&mut self, rank: usize, step: &Step, value: Value) -> Result<(), String> {
        let state = &mut self.ranks[rank];
        let of = value.of;
        if step.writes(Place::Scratch) {
            state
                .scratch
                .insert(self.plans[rank].scratch_tile(of.chunk, of.tile), value);
        } else if step.writes(Place::Output) {
            if state.output.insert(of, value).is_some() {
                return Err("it writes the output twice".into());
            }
            if self.trials[of.call].in_place {
                let chunk = self.goal.overwritten_by(of.chunk);
                state.overwritten.insert(Tile { chunk, ..of });
            }
        }
        Ok(())
    }

    /// At the end of a call: every tile is there, holds each input once, and equals all other copies.
    fn check_outputs(&mut self, rank: usize) -> Result<(), Flaw> {
        let call = self.ranks[rank].call;
        for chunk in (0..self.goal.chunks).filter(|&chunk| self.goal.has_output(rank, chunk)) {
            let wrong = |problem: String| Flaw::Result {
                rank,
                chunk,
                problem,
            };
            for tile in 0..self.trials[call].tiles_of(chunk) {
                let value = self.ranks[rank].output.get(&Tile { call, chunk, tile });
                let sum = value
                    .ok_or_else(|| wrong("the output is never written".into()))?
                    .sum;
                let number = self.goal.result_number(rank, chunk);
                if !self.results[number].contains(&sum) {
                    self.check_result(rank, chunk, sum).map_err(wrong)?;
                    self.results[number].push(sum);
                }
            }
        }
        Ok(())
    }

    /// Checks a result that `chunk` has not had before.
    fn check_result(&self, owner: usize, chunk: usize, sum: Sum) -> Result<(), String> {
        let mut times = vec![0; self.goal.ranks];
        for rank in self.sums.terms(sum) {
            times[rank] += 1;
        }
        let wanted = |rank| usize::from(self.goal.includes(owner, chunk, rank));
        // The list of terms is cut short if it has too many, so a surplus is the surer finding.
        let surplus = (0..times.len()).find(|&rank| times[rank] > wanted(rank));
        let lack = || (0..times.len()).find(|&rank| times[rank] < wanted(rank));
        if let Some(rank) = surplus.or_else(lack) {
            return Err(format!(
                "the output holds the input of rank {rank} {} times",
                times[rank]
            ));
        }
        match self.results[self.goal.result_number(owner, chunk)].first() {
            Some(&other) if !self.limits.exact_operators_only => Err(format!(
                "it is reduced as {}, but elsewhere as {}, so bits may differ; if the plan is not meant for \
                 sums of floats, declare it `exact_operators_only`",
                self.sums.text(sum),
                self.sums.text(other)
            )),
            _ => Ok(()),
        }
    }
}
