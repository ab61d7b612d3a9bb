//! All ranks and their queues, run on symbols.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{Flaw, Goal};
use crate::plan::order::{Sum, Sums};
use crate::plan::{Cursor, Form, Place, Plan, QUEUE_DEPTH, Source, Step};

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

#[derive(Default)]
struct Rank {
    call: usize,
    cursor: Cursor,
    output: HashMap<Tile, Value>,
    scratch: HashMap<usize, Value>,
    overwritten: HashSet<Tile>,
    /// Why the rank cannot go on.
    waits: Option<(&'static str, usize)>,
}

pub(super) struct Machine<'a> {
    goal: &'a Goal,
    plans: &'a [Plan],
    trials: &'a [Trial],
    ranks: Vec<Rank>,
    /// The queue from `a` to `b` is number `a * ranks + b`.
    queues: Vec<VecDeque<Value>>,
    sums: Sums,
    /// The result that each chunk has had so far.
    results: Vec<Option<Sum>>,
}

impl<'a> Machine<'a> {
    pub fn new(goal: &'a Goal, plans: &'a [Plan], trials: &'a [Trial]) -> Self {
        let ranks = plans.iter().map(|_| Rank::default()).collect();
        let queues = vec![VecDeque::new(); goal.ranks * goal.ranks];
        Self {
            goal,
            plans,
            trials,
            ranks,
            queues,
            sums: Sums::new(goal.ranks),
            results: vec![None; goal.chunks],
        }
    }

    /// Runs every trial, and returns each chunk's reduction if the collective has one.
    pub fn run(mut self) -> Result<(Sums, Vec<Sum>), Flaw> {
        let mut progressed = true;
        while std::mem::take(&mut progressed) {
            for rank in 0..self.goal.ranks {
                while self.advance(rank)? {
                    progressed = true;
                }
            }
        }
        let waits = self.ranks.iter().enumerate().filter_map(|(rank, state)| {
            state
                .waits
                .map(|(what, peer)| format!("rank {rank} waits to {what} rank {peer}"))
        });
        let waits: Vec<String> = waits.collect();
        if !waits.is_empty() {
            return Err(Flaw::Deadlock(waits.join(", ")));
        }
        if let Some((queue, value)) = self
            .queues
            .iter()
            .enumerate()
            .find_map(|(at, q)| Some((at, q.front()?)))
        {
            let problem = format!(
                "it never receives what rank {} sent",
                queue / self.goal.ranks
            );
            return Err(Flaw::Result {
                rank: queue % self.goal.ranks,
                chunk: value.of.chunk,
                problem,
            });
        }
        let results = self
            .results
            .into_iter()
            .flatten()
            .filter(|_| self.goal.folds())
            .collect();
        Ok((self.sums, results))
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
        if tile < trial.tiles_of(step.chunk) {
            self.ranks[rank].waits = self.obstacle(rank, step);
            if self.ranks[rank].waits.is_some() {
                return Ok(false);
            }
            self.execute(
                rank,
                step,
                Tile {
                    call,
                    chunk: step.chunk,
                    tile,
                },
            )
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
    fn obstacle(&self, rank: usize, step: &Step) -> Option<(&'static str, usize)> {
        let length = |from: usize, to: usize| self.queues[from * self.goal.ranks + to].len();
        let empty = step.sources.iter().find_map(|source| match source.place {
            Place::Peer(peer) if length(peer, rank) == 0 => Some(("receive from", peer)),
            _ => None,
        });
        empty.or(step.sinks.iter().find_map(|&sink| match sink {
            Place::Peer(peer) if length(rank, peer) == QUEUE_DEPTH => Some(("send to", peer)),
            _ => None,
        }))
    }

    fn execute(&mut self, rank: usize, step: &Step, of: Tile) -> Result<(), String> {
        let operands = step
            .sources
            .iter()
            .map(|&source| self.take(rank, source, of, step.sources.len() > 1));
        let operands: Vec<Sum> = operands.collect::<Result<_, _>>()?;
        if self.goal.folds() && step.reads(Place::Output) && step.form() != Form::Complete {
            return Err("a complete value cannot become partial again".into());
        }
        let value = Value {
            of,
            sum: self.sums.fold(&operands),
            form: step.form(),
        };
        let state = &mut self.ranks[rank];
        for &sink in &step.sinks {
            match sink {
                Place::Peer(peer) => self.queues[rank * self.goal.ranks + peer].push_back(value),
                Place::Scratch => {
                    _ = state
                        .scratch
                        .insert(self.plans[rank].scratch_tile(of.chunk, of.tile), value)
                }
                _ if state.output.insert(of, value).is_some() => {
                    return Err("it writes the output twice".into());
                }
                _ if self.trials[of.call].in_place => {
                    state.overwritten.insert(Tile {
                        chunk: self.goal.overwritten_by(of.chunk),
                        ..of
                    });
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn take(
        &mut self,
        rank: usize,
        Source { place, form }: Source,
        of: Tile,
        folded: bool,
    ) -> Result<Sum, String> {
        let state = &self.ranks[rank];
        let value = match place {
            Place::Input if state.overwritten.contains(&of) => {
                return Err("in place, the output has already overwritten this input".into());
            }
            Place::Input => Some(Value {
                of,
                sum: rank,
                form: Form::Term,
            }),
            Place::Output => state.output.get(&of).copied(),
            Place::Scratch => state
                .scratch
                .get(&self.plans[rank].scratch_tile(of.chunk, of.tile))
                .copied(),
            Place::Peer(peer) => self.queues[peer * self.goal.ranks + rank].pop_front(),
        };
        let value = value.ok_or_else(|| format!("nothing has been written to {place}"))?;
        if value.of != of {
            let name = |t: Tile| format!("tile {} of chunk {} in call {}", t.tile, t.chunk, t.call);
            Err(format!(
                "it needs {}, but gets {} from {place}",
                name(of),
                name(value.of)
            ))
        } else if self.goal.folds() && value.form != form {
            Err(format!(
                "it takes the value from {place} as {form:?}, but that is {:?}",
                value.form
            ))
        } else if folded && form == Form::Complete {
            Err(format!(
                "it folds the value from {place}, which is already complete"
            ))
        } else {
            Ok(value.sum)
        }
    }

    /// At the end of a call: every tile is there, holds each input once, and equals all other copies.
    fn check_outputs(&mut self, rank: usize) -> Result<(), Flaw> {
        let call = self.ranks[rank].call;
        for chunk in (0..self.goal.chunks).filter(|&chunk| self.goal.has_output(rank, chunk)) {
            let wrong = |problem: String| {
                Err(Flaw::Result {
                    rank,
                    chunk,
                    problem,
                })
            };
            for tile in 0..self.trials[call].tiles_of(chunk) {
                let Some(&Value { sum, .. }) =
                    self.ranks[rank].output.get(&Tile { call, chunk, tile })
                else {
                    return wrong("the output is never written".into());
                };
                if self.results[chunk] == Some(sum) {
                    continue;
                }
                let terms = self.sums.terms(sum);
                let times = |r: usize| terms.iter().filter(|&&term| term == r).count();
                let owed = |r: usize| usize::from(self.goal.has_input(r, chunk));
                if let Some(r) =
                    (0..self.goal.ranks).max_by_key(|&r| (times(r) > owed(r), times(r) < owed(r)))
                    && times(r) != owed(r)
                {
                    return wrong(format!(
                        "the output holds the input of rank {r} {} times",
                        times(r)
                    ));
                }
                if let Some(other) = self.results[chunk].replace(sum) {
                    let (here, there) = (self.sums.text(sum), self.sums.text(other));
                    return wrong(format!(
                        "it is folded as {here}, but elsewhere as {there}, so bits may differ"
                    ));
                }
            }
        }
        Ok(())
    }
}
