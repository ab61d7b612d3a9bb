//! The checker: runs all ranks' plans on symbols and proves the result.
//!
//! Each rank runs its steps in a fixed order and blocks on bounded queues, so the ranks form a Kahn
//! network: what one schedule computes, every schedule computes, and if one finishes, all do. A single symbolic run
//! therefore covers every timing.

mod deadlock;
mod flaw;
mod goal;
mod machine;

use std::collections::HashSet;
use std::hash::Hash;

use sha2::{Digest, Sha256};

use crate::plan::definition::{Limits, Plan, QUEUE_DEPTH};
use crate::plan::order::Order;
use crate::plan::step::{Place, Step};
use crate::plan::topology::Topology;
use crate::types::call::Collective;
use crate::types::error::Error;
pub use flaw::Flaw;
use goal::Goal;
use machine::{Machine, Trial};

/// Plans that [`check`] has proved.
#[derive(Clone, Debug)]
pub struct Proof {
    pub(crate) collective: Collective,
    pub(crate) root: usize,
    pub(crate) plans: Vec<Plan>,
    /// Of all the plans. It goes into the signature of a call that runs them.
    pub(crate) digest: u64,
    order: Order,
    limits: Limits,
}

impl Proof {
    /// The order in which the plans reduce.
    pub fn order(&self) -> &Order {
        &self.order
    }

    /// The collective that the plans carry out.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The root, if the collective has one.
    pub fn root(&self) -> usize {
        self.root
    }

    /// Whether a call may be in place: false if a plan is [out of place only](Plan::out_of_place_only).
    pub fn works_in_place(&self) -> bool {
        !self.limits.out_of_place_only
    }

    /// Whether a plan is [for exact operators only](Plan::exact_operators_only).
    pub fn needs_exact_operator(&self) -> bool {
        self.limits.exact_operators_only
    }

    /// The plan of each rank.
    pub fn plans(&self) -> &[Plan] {
        &self.plans
    }

    /// Refuses a call that the plans have declared themselves unfit for.
    pub(crate) fn check_limits(&self, in_place: bool, order_shows: bool) -> Result<(), Error> {
        let problem = if in_place && self.limits.out_of_place_only {
            "these plans are proved only out of place; give the call a separate output buffer"
        } else if order_shows && self.limits.exact_operators_only {
            "these plans are proved only for exact operators: those on integers, and minimum and maximum"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("{}: {problem}", self.collective)))
    }
}

/// Proves that `plans`, one for each rank, carry out `collective`.
///
/// The proof covers: the right result, with the same order of reducing on every rank and tile; in place
/// and out of place; chunks of one tile, of more tiles than a queue holds, and of uneven lengths; calls
/// that follow each other; and no deadlock with queues of [`QUEUE_DEPTH`] slots. A collective with no
/// root ignores `root`.
///
/// If any plan is [for exact operators only](Plan::exact_operators_only) or
/// [out of place only](Plan::out_of_place_only), that holds for the whole proof.
pub fn check(
    collective: Collective,
    root: usize,
    topology: &Topology,
    plans: Vec<Plan>,
) -> Result<Proof, Flaw> {
    let goal = Goal::new(collective, root, topology.size(), &plans)?;
    for (rank, plan) in plans.iter().enumerate() {
        for step in plan.steps() {
            if let Some(problem) = malformed(&goal, rank, step) {
                return Err(Flaw::Step {
                    rank,
                    step: Box::new(step.clone()),
                    problem: problem.into(),
                });
            }
        }
    }
    let limits = Limits {
        out_of_place_only: plans.iter().any(|plan| plan.limits.out_of_place_only),
        exact_operators_only: plans.iter().any(|plan| plan.limits.exact_operators_only),
    };
    let in_place = !limits.out_of_place_only;
    let most_chunks = plans
        .iter()
        .map(Plan::chunks_per_message)
        .fold(1, usize::max);
    let plans = Vec::from_iter(
        plans
            .into_iter()
            .map(|plan| plan.with_chunks_per_message(most_chunks)),
    );
    let lag = plans.iter().map(|plan| plan.longest_lag).max().unwrap_or(0);
    let many = lag + 2 * QUEUE_DEPTH + 1;
    let trials = [
        Trial {
            tiles: 1,
            uneven: false,
            in_place: false,
        },
        Trial {
            tiles: many,
            uneven: false,
            in_place,
        },
        // The parts of an uneven all-to-all do not line up, so it has no form in place.
        Trial {
            tiles: many,
            uneven: true,
            in_place: in_place && collective != Collective::AllToAll,
        },
        Trial {
            tiles: 2,
            uneven: true,
            in_place: false,
        },
    ];
    let order = Machine::new(&goal, &plans, &trials, limits).run(topology)?;
    Ok(Proof {
        collective,
        root,
        digest: digest(&plans),
        plans,
        order,
        limits,
    })
}

/// The same on every machine, and different for plans that differ in anything.
fn digest(plans: &[Plan]) -> u64 {
    let mut hash = Sha256::new();
    for plan in plans {
        hash.update(format!("{} chunks\n", plan.chunks()));
        for step in plan.steps() {
            hash.update(format!(
                "{step} {:?} {:?}\n",
                step.chunks(),
                Vec::from_iter(step.sources.iter().map(|it| it.form as u8))
            ));
        }
    }
    u64::from_le(bytemuck::pod_read_unaligned(&hash.finalize()[..8]))
}

/// What is wrong with a step, seen alone.
fn malformed(goal: &Goal, rank: usize, step: &Step) -> Option<&'static str> {
    let sources = || step.sources.iter().map(|source| source.place);
    let uses = |place| step.reads(place) || step.writes(place);
    let stranger = |place| matches!(place, Place::Peer(peer) if peer == rank || peer >= goal.ranks);
    let chunks = || step.chunks().iter().copied();
    Some(if step.chunks().is_empty() {
        "a step needs a chunk"
    } else if chunks().any(|chunk| chunk >= goal.chunks) {
        "there is no such chunk"
    } else if repeats(chunks()) {
        "it names one chunk twice"
    } else if step.sources.is_empty() || step.sinks.is_empty() {
        "a step needs a source and a sink"
    } else if step.lag > 1024 {
        "a lag may be 1024 tiles at most"
    } else if sources().chain(step.sinks.iter().copied()).any(stranger) {
        "a peer must be another rank of the world"
    } else if repeats(sources()) || repeats(step.sinks.iter()) {
        "it names one place twice"
    } else if step.writes(Place::Input) {
        "the input is never written"
    } else if step.writes(Place::Output) && step.writes(Place::Scratch) {
        "a value is either complete, for the output, or partial, for scratch"
    } else if step.sources.len() > 1 && !goal.reduces() {
        "this collective has no operator to reduce with"
    } else if uses(Place::Input) && !chunks().all(|chunk| goal.has_input(rank, chunk)) {
        "this rank's input has no such chunk"
    } else if uses(Place::Output) && !chunks().all(|chunk| goal.has_output(rank, chunk)) {
        "this rank's output has no such chunk"
    } else {
        return None;
    })
}

fn repeats(mut items: impl Iterator<Item: Eq + Hash>) -> bool {
    let mut seen = HashSet::new();
    !items.all(|item| seen.insert(item))
}
