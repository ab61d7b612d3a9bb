//! A collective's plans with the messages taken out, for ranks that can use each other's buffers.
//!
//! In the algorithms `direct` and `one-shot`, every message is an input on its way to a reduction, or a result
//! on its way to an output. So all that the plans do to a chunk is one [`Move`]. The moves are written out
//! as plans again, and are used only if the checker proves that those give the same result, in the same order
//! of summation.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use crate::algo::Choice;
use crate::cuda::driver::api::lock;
use crate::plan::{Form, Place, Plan, Source, Step, Topology, check};
use crate::types::call::{Algorithm, Call, Collective};

/// One chunk's reduction or copy, from some ranks' inputs to some ranks' outputs.
#[derive(Clone)]
pub(super) struct Move {
    pub chunk: usize,
    /// The ranks whose inputs are reduced, in this order. A single one is copied.
    pub sources: Vec<usize>,
    /// The ranks whose outputs get the result.
    pub sinks: Vec<usize>,
    /// The rank that launches the move. A reduction's worker is on the GPU of one of the sinks.
    pub worker: usize,
}

pub(super) struct FusedPlan {
    pub moves: Vec<Move>,
    /// The ranks that launch anything.
    pub workers: Vec<usize>,
}

/// What a fused plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    collective: Collective,
    algorithm: Algorithm,
    root: usize,
    ranks: usize,
}

impl Shape {
    /// `None` unless the algorithm is `direct` or `one-shot`. Other algorithms are chosen for their pattern of
    /// messages, so they run through the queues.
    pub fn of(call: &Call, ranks: usize) -> Option<Self> {
        let root = if call.collective.is_rooted() {
            call.root.into()
        } else {
            0
        };
        let shape = Self {
            collective: call.collective,
            algorithm: call.algorithm,
            root,
            ranks,
        };
        matches!(call.algorithm, Algorithm::Direct | Algorithm::OneShot).then_some(shape)
    }

    /// A send, which is a broadcast from the first of two ranks that keeps no copy.
    pub const SEND: Self = Self {
        collective: Collective::Broadcast,
        algorithm: Algorithm::Direct,
        root: 0,
        ranks: 2,
    };

    /// The proved moves. One rank of a process works them out for all.
    fn moves(self) -> Option<Vec<Move>> {
        type Entry = Arc<OnceLock<Option<Vec<Move>>>>;
        static PROVED: LazyLock<Mutex<HashMap<Shape, Entry>>> = LazyLock::new(Mutex::default);
        let entry = Arc::clone(lock(&PROVED).entry(self).or_default());
        entry.get_or_init(|| self.fuse()).clone()
    }

    fn plans(self) -> Option<Vec<Plan>> {
        let topology = Topology::one_host(self.ranks);
        let plan =
            |rank| Choice::flat(self.algorithm).plan(self.collective, rank, self.root, &topology);
        (0..self.ranks).map(plan).collect()
    }

    fn fuse(self) -> Option<Vec<Move>> {
        let plans = self.plans()?;
        let mut steps_of_chunk = vec![Vec::new(); plans[0].chunks()];
        for (rank, plan) in plans.iter().enumerate() {
            for step in plan.steps() {
                step.chunks()
                    .iter()
                    .for_each(|&chunk| steps_of_chunk[chunk].push((rank, step)));
            }
        }
        let move_of = |(chunk, steps): (usize, &Vec<_>)| move_of_chunk(chunk, steps);
        let moves = steps_of_chunk
            .iter()
            .enumerate()
            .map(move_of)
            .collect::<Option<Vec<_>>>()?;
        self.is_proved(&moves, plans).then_some(moves)
    }

    /// Whether the checker accepts the moves, and finds that they reduce in the same order as `plans`.
    fn is_proved(self, moves: &[Move], plans: Vec<Plan>) -> bool {
        let topology = Topology::one_host(self.ranks);
        let fused = (0..self.ranks).map(|rank| as_plan(moves, rank)).collect();
        let order = |plans| {
            check(self.collective, self.root, &topology, plans).map(|proof| proof.order().clone())
        };
        matches!((order(fused), order(plans)), (Ok(fused), Ok(original)) if fused == original)
    }
}

impl FusedPlan {
    /// The fused plan among ranks on these GPUs, unless the plans reduce a chunk in several steps. The first
    /// rank on each GPU launches for all who share it, since their kernels would only compete for that GPU.
    pub fn new(shape: Shape, gpus: &[usize]) -> Option<Self> {
        let mut moves = shape.moves()?;
        for it in &mut moves {
            it.worker = gpus.iter().position(|&gpu| gpu == gpus[it.worker])?;
        }
        let workers = (0..gpus.len())
            .filter(|&rank| moves.iter().any(|it| it.worker == rank))
            .collect();
        Some(Self { moves, workers })
    }

    pub fn send() -> Self {
        let mut plan =
            Self::new(Shape::SEND, &[0, 1]).expect("a broadcast between two ranks is one move");
        plan.moves
            .iter_mut()
            .for_each(|it| it.sinks.retain(|&sink| sink != 0));
        plan
    }
}

/// Derives a chunk's move from all ranks' steps on it; `is_proved` checks the result. The worker of a reduction is
/// the rank whose step reduces, and the worker of a copy is the rank whose input has the chunk.
fn move_of_chunk(chunk: usize, steps: &[(usize, &Step)]) -> Option<Move> {
    let &(reducer, widest) = steps
        .iter()
        .min_by_key(|(_, step)| Reverse(step.sources.len()))?;
    let writers = steps.iter().filter(|(_, step)| step.writes(Place::Output));
    let sinks = Vec::from_iter(writers.map(|&(rank, _)| rank));
    if widest.sources.len() == 1 {
        let &(worker, _) = steps.iter().find(|(_, step)| step.reads(Place::Input))?;
        return Some(Move {
            chunk,
            sources: vec![worker],
            sinks,
            worker,
        });
    }
    let term = |source: &Source| {
        (source.form == Form::Term).then(|| source.place.peer().unwrap_or(reducer))
    };
    let sources = widest.sources.iter().map(term).collect::<Option<_>>()?;
    sinks.contains(&reducer).then_some(Move {
        chunk,
        sources,
        sinks,
        worker: reducer,
    })
}

/// One rank's part in the moves, with a message wherever a worker uses another rank's buffer.
fn as_plan(moves: &[Move], rank: usize) -> Plan {
    let place = |other: usize, own| {
        if other == rank {
            own
        } else {
            Place::Peer(other)
        }
    };
    let of_others = || moves.iter().filter(|it| it.worker != rank);
    let terms = of_others()
        .filter(|it| it.sources.contains(&rank))
        .map(|it| Step::on(it.chunk).read(Place::Input).send(it.worker));
    let work = moves.iter().filter(|it| it.worker == rank).map(|it| {
        let step = it.sources.iter().fold(Step::on(it.chunk), |step, &source| {
            step.read(place(source, Place::Input))
        });
        it.sinks
            .iter()
            .fold(step, |step, &sink| step.write(place(sink, Place::Output)))
    });
    let results = of_others().filter(|it| it.sinks.contains(&rank)).map(|it| {
        Step::on(it.chunk)
            .receive(it.worker, Form::Complete)
            .write(Place::Output)
    });
    Plan::new(moves.len(), terms.chain(work).chain(results))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Collective::*;

    fn shape(collective: Collective, algorithm: Algorithm, ranks: usize) -> Shape {
        Shape {
            collective,
            algorithm,
            root: ranks / 2,
            ranks,
        }
    }

    #[test]
    fn every_direct_exchange_has_proved_moves() {
        for ranks in [2, 3, 8, 9] {
            for collective in [
                AllReduce,
                ReduceScatter,
                AllGather,
                Broadcast,
                Reduce,
                AllToAll,
                Gather,
                Scatter,
            ] {
                assert!(
                    shape(collective, Algorithm::Direct, ranks).fuse().is_some(),
                    "{collective} among {ranks}"
                );
            }
            assert_eq!(
                shape(AllReduce, Algorithm::OneShot, ranks)
                    .fuse()
                    .unwrap()
                    .len(),
                1
            );
        }
    }

    #[test]
    fn moves_that_drop_a_term_or_a_sink_or_change_the_order_are_refused() {
        let shape = shape(AllReduce, Algorithm::Direct, 4);
        let faults: [fn(&mut Move); 3] = [
            |it| _ = it.sources.pop(),
            |it| _ = it.sinks.pop(),
            |it| it.sources.swap(1, 2),
        ];
        for fault in faults {
            let mut moves = shape.fuse().unwrap();
            fault(&mut moves[0]);
            assert!(!shape.is_proved(&moves, shape.plans().unwrap()));
        }
    }
}
