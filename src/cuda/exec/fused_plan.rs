//! A collective's plans with the messages taken out, for ranks that can use each other's buffers.
//!
//! In a direct exchange every message is an input on its way to a reduction, or a result on its way to an
//! output. So all that the plans do to a chunk is one [`Move`], in one pass.

use std::cmp::Reverse;

use crate::algo::Choice;
use crate::plan::{Place, Plan, Source, Topology};
use crate::types::call::{Algorithm, Call};
use crate::types::element::Form;

/// What becomes of one chunk.
pub(crate) struct Move {
    pub chunk: usize,
    /// The ranks whose inputs are reduced, in this order. A single one is copied.
    pub sources: Vec<usize>,
    /// The ranks whose outputs get the result.
    pub sinks: Vec<usize>,
    /// The rank that launches it. That of a reduction is on the GPU of a sink.
    pub worker: usize,
}

pub(crate) struct FusedPlan {
    pub moves: Vec<Move>,
    /// The ranks that launch anything.
    pub workers: Vec<usize>,
}

impl FusedPlan {
    /// Whether a collective may have a route.
    pub fn suits(call: &Call) -> bool {
        matches!(call.algorithm, Algorithm::Direct | Algorithm::OneShot)
    }

    /// The route of a send, from the first of two ranks.
    pub fn send() -> Self {
        Self {
            moves: vec![Move {
                chunk: 0,
                sources: vec![0],
                sinks: vec![1],
                worker: 0,
            }],
            workers: vec![0],
        }
    }

    /// The route of a call among ranks on these GPUs, unless its plans reduce a chunk in several steps.
    /// The first rank on each GPU launches for all who share it, since they would only take turns.
    pub fn new(call: &Call, gpus: &[usize]) -> Option<Self> {
        let (choice, topology) = (Choice::flat(call.algorithm), Topology::one_host(gpus.len()));
        let plan = |rank| choice.plan(call.collective, rank, call.root.into(), &topology);
        let plans = (0..gpus.len()).map(plan).collect::<Option<Vec<_>>>()?;
        let mut moves = (0..plans[0].chunks())
            .map(|chunk| follow(&plans, chunk))
            .collect::<Option<Vec<_>>>()?;
        for it in &mut moves {
            it.worker = gpus.iter().position(|&gpu| gpu == gpus[it.worker])?;
        }
        let workers = (0..gpus.len())
            .filter(|&rank| moves.iter().any(|it| it.worker == rank))
            .collect();
        Some(Self { moves, workers })
    }
}

/// Follows a chunk through plans that the checker accepts, in which all who reduce it do so alike. The work
/// stays with the rank that reduces it, or else hands it to the most places.
fn follow(plans: &[Plan], chunk: usize) -> Option<Move> {
    let steps = || {
        let all = plans
            .iter()
            .enumerate()
            .flat_map(|(rank, plan)| plan.steps().iter().map(move |s| (rank, s)));
        all.filter(move |(_, step)| step.chunks() == [chunk])
    };
    let (worker, busiest) =
        steps().min_by_key(|(_, step)| Reverse((step.sources.len(), step.sinks.len())))?;
    let term = |source: &Source| {
        (source.form == Form::Term).then(|| source.place.peer().unwrap_or(worker))
    };
    let sources = match busiest.sources.len() {
        1 => vec![steps().find(|(_, step)| step.reads(Place::Input))?.0],
        all if all == plans.len() => busiest.sources.iter().map(term).collect::<Option<_>>()?,
        _ => return None,
    };
    let sinks = Vec::from_iter(
        steps()
            .filter(|(_, step)| step.writes(Place::Output))
            .map(|(rank, _)| rank),
    );
    (sources.len() == 1 || sinks.contains(&worker)).then_some(Move {
        chunk,
        sources,
        sinks,
        worker,
    })
}
