//! The selector's choice and the built-in plans, for a world that need not exist.

use rayon::prelude::*;

use super::choice::Choice;
use super::select::{Need, Selector, Why};
use crate::plan::cost::Load;
use crate::plan::job::{Job, Layout, Parts};
use crate::plan::{Form, Plan, TileSizes, Topology};
use crate::types::call::{Algorithm, Collective, Extent, Memory};
use crate::types::element::{Element, Format, Operator, Reduction};
use crate::types::error::{Error, Result};

/// A call and a world: all that the choice of an algorithm depends on.
///
/// ```
/// use ringfold::plan::{Topology, check};
/// use ringfold::{Algorithm, Collective, Scenario};
///
/// let mut scenario = Scenario::new(Collective::AllReduce, Topology::one_host(3));
/// scenario.forced = Some(Algorithm::Ring);
/// let proof = check(scenario.collective, 0, &scenario.topology, scenario.select()?.plans())?;
/// assert_eq!(proof.order().chunks, ["(1+2)+0", "(2+0)+1", "(0+1)+2"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scenario {
    /// The collective.
    pub collective: Collective,
    /// The ranks and their hosts.
    pub topology: Topology,
    /// The size of the whole buffer, with all ranks' parts.
    pub bytes: usize,
    /// The type of its elements.
    pub format: Format,
    /// How they are reduced, if the collective reduces.
    pub reduction: Reduction,
    /// The root, if the collective has one.
    pub root: usize,
    /// Where the buffers live.
    pub memory: Memory,
    /// Whether some machine has more ranks than cores.
    pub oversubscribed: bool,
    /// As [`Config::algorithm`](crate::Config::algorithm).
    pub forced: Option<Algorithm>,
}

impl Scenario {
    /// A sum of one `f32` for each rank, in host memory, with root 0 and nothing forced.
    pub fn new(collective: Collective, topology: Topology) -> Self {
        Self {
            collective,
            bytes: topology.size() * size_of::<f32>(),
            topology,
            format: f32::FORMAT,
            reduction: Reduction::Builtin(Operator::Sum),
            root: 0,
            memory: Memory::Host,
            oversubscribed: false,
            forced: None,
        }
    }

    /// The data of this call, cut into the chunks of `plan` and into tiles as the host executor would cut
    /// them. The plan is that of any rank, from a [`Selection`] or a [`Proof`](crate::plan::Proof).
    pub fn load(&self, plan: &Plan) -> Load {
        use Collective::*;
        let count = self.bytes / self.format.size();
        let part = count / self.topology.size();
        let has_parts = matches!(
            self.collective,
            ReduceScatter | AllGather | AllToAll | Gather | Scatter
        );
        let mut job = Job {
            plan: plan.clone().into(),
            layout: if has_parts {
                Layout::Gathered(Parts::Even(part))
            } else {
                Layout::Whole(count)
            },
            reduction: self.collective.reduces().then(|| self.reduction.clone()),
            ..Job::blank()
        };
        job.call.collective = self.collective;
        job.call.extent = Extent::Count(count as u64);
        job.call.format = self.format;
        let tiling = TileSizes::of(&self.topology).cut(&job);
        // The host sends the term of a pre-multiplied sum unscaled, and a GPU scales it first.
        let term_width = if self.memory == Memory::Host {
            self.format.size()
        } else {
            job.width(Form::Term)
        };
        Load {
            elements: if has_parts {
                part * plan.chunks()
            } else {
                count
            },
            chunk: tiling.longest,
            tiles: tiling.tiles,
            widths: [term_width, job.width(Form::Partial), self.format.size()],
        }
    }

    /// What a communicator would run.
    pub fn select(&self) -> Result<Selection<'_>> {
        let Self {
            collective,
            bytes,
            memory,
            root,
            ..
        } = *self;
        if collective == Collective::SendReceive {
            return Err(Error::Invalid(
                "a send and its receive have no algorithm to choose".into(),
            ));
        }
        if root >= self.topology.size() {
            return Err(Error::Invalid(format!(
                "there is no rank {root} among {} ranks",
                self.topology.size()
            )));
        }
        let bytes = if collective == Collective::Barrier {
            0
        } else {
            bytes
        };
        let mut need = Need {
            collective,
            bytes,
            element_bytes: self.format.size(),
            memory,
            order_shows: false,
            commutes: true,
            is_costly: false,
        };
        if collective.reduces() {
            self.reduction.check(self.format)?;
            need.order_shows = self.reduction.order_shows(self.format);
            need.commutes = self.reduction.commutes();
            need.is_costly = self.reduction.is_costly(self.format);
        }
        let (choice, why) =
            Selector::new(self.topology.clone(), self.oversubscribed, |_| self.forced)
                .choose(need)?;
        Ok(Selection {
            scenario: self,
            choice,
            why,
        })
    }
}

/// The algorithm for a [`Scenario`]. It prints as its name.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    scenario: &'a Scenario,
    choice: Choice,
    why: Why,
}

impl Selection<'_> {
    /// The algorithm.
    pub fn algorithm(&self) -> Algorithm {
        self.choice.name()
    }

    /// The reason of the rule that chose it, worded to follow "because".
    pub fn reason(&self) -> &'static str {
        self.why
    }

    /// The plan of a rank, or `None` if there is no such rank.
    pub fn plan(&self, rank: usize) -> Option<Plan> {
        let Scenario {
            collective,
            root,
            topology,
            ..
        } = self.scenario;
        (rank < topology.size()).then(|| self.choice.plan(*collective, rank, *root, topology))?
    }

    /// The plans of all ranks. They are built in parallel, on rayon's global pool.
    pub fn plans(&self) -> Vec<Plan> {
        let ranks = (0..self.scenario.topology.size()).into_par_iter();
        ranks.filter_map(|rank| self.plan(rank)).collect()
    }
}

impl std::fmt::Display for Selection<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.choice.fmt(f)
    }
}
