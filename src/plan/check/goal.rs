//! What each collective means: who starts with a chunk, and who must end with it.

use super::flaw::Flaw;
use crate::plan::definition::Plan;
use crate::types::call::Collective::{self, *};

pub(super) struct Goal {
    collective: Collective,
    root: usize,
    pub ranks: usize,
    pub chunks: usize,
}

impl Goal {
    pub fn new(
        collective: Collective,
        root: usize,
        ranks: usize,
        plans: &[Plan],
    ) -> Result<Self, Flaw> {
        let shape = |problem: String| Err(Flaw::Shape(problem));
        if ranks == 0 || plans.len() != ranks {
            return shape(format!("there are {} plans for {ranks} ranks", plans.len()));
        }
        if collective.is_rooted() && root >= ranks {
            return shape(format!("root {root} is not one of {ranks} ranks"));
        }
        let chunks = match collective {
            AllReduce | Broadcast | Reduce | Barrier | Scan | ExclusiveScan => {
                plans[0].chunks().max(1)
            }
            ReduceScatter | AllGather | Gather | Scatter => ranks,
            AllToAll => ranks * ranks,
            SendReceive => {
                return shape("a send and its receive are not a collective with plans".into());
            }
        };
        // Every chunk needs a step, so this also bounds the checker's memory by the size of the plans.
        let steps = || plans.iter().flat_map(Plan::steps);
        let named: usize = steps().map(|step| step.chunks().len()).sum();
        if chunks > named.max(ranks * ranks) {
            return shape(format!(
                "there are {chunks} chunks, but only {} steps in all",
                steps().count()
            ));
        }
        match plans.iter().position(|plan| plan.chunks() != chunks) {
            Some(rank) => shape(format!(
                "rank {rank}'s plan has {} chunks, not {chunks}",
                plans[rank].chunks()
            )),
            None => Ok(Self {
                collective,
                root,
                ranks,
                chunks,
            }),
        }
    }

    /// Whether a result combines all ranks' inputs. A barrier is an all-reduce of nothing.
    pub fn reduces(&self) -> bool {
        self.collective.reduces() || self.collective == Barrier
    }

    pub fn has_input(&self, rank: usize, chunk: usize) -> bool {
        match self.collective {
            Broadcast | Scatter => rank == self.root,
            AllGather | Gather => rank == chunk,
            AllToAll => rank == chunk / self.ranks,
            _ => true,
        }
    }

    pub fn has_output(&self, rank: usize, chunk: usize) -> bool {
        match self.collective {
            Reduce | Gather => rank == self.root,
            ReduceScatter | Scatter => rank == chunk,
            AllToAll => rank == chunk % self.ranks,
            ExclusiveScan => rank > 0,
            _ => true,
        }
    }

    /// Whether the input of rank `term` belongs in the result that `rank` gets for `chunk`.
    pub fn includes(&self, rank: usize, chunk: usize, term: usize) -> bool {
        match self.collective {
            Scan => term <= rank,
            ExclusiveScan => term < rank,
            _ => self.has_input(term, chunk),
        }
    }

    /// Numbers the results that must be equal wherever they appear: one for each chunk, or in a scan for each
    /// rank and chunk.
    pub fn result_number(&self, rank: usize, chunk: usize) -> usize {
        chunk
            + if self.collective.is_scan() {
                rank * self.chunks
            } else {
                0
            }
    }

    /// The input chunk that writing this output chunk destroys, in place.
    pub fn overwritten_by(&self, chunk: usize) -> usize {
        match self.collective {
            AllToAll => chunk % self.ranks * self.ranks + chunk / self.ranks,
            _ => chunk,
        }
    }
}
