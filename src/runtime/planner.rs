//! From an operation to a job: selects the algorithm, and finds its plan or builds it once.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use super::operation::{Operation, Partner};
use super::shape;
use crate::algo::{self, Choice, Need, Selector};
use crate::control::World;
use crate::host::reduce::HostReducer;
use crate::plan::job::{Job, Layout, OrderingQueue, Parts};
use crate::plan::{self, Plan, Proof, Topology};
use crate::types::call::{Algorithm, Call, Collective, Extent, Memory};
use crate::types::element::{Format, Operator, Reduction};
use crate::types::error::{Error, Result};

/// A plan for each root or peer, each built when first needed.
type PlanCache = OnceCell<Box<[OnceCell<Arc<Plan>>]>>;

pub(crate) struct Planner {
    rank: usize,
    selector: Selector,
    /// A plan cache for each collective and choice.
    collectives: Box<[PlanCache]>,
    sends: PlanCache,
    receives: PlanCache,
    /// This rank's plan from each of the caller's proofs, by the proof's digest.
    proved: RefCell<BTreeMap<u64, Arc<Plan>>>,
}

impl Planner {
    pub fn new(world: &World) -> Self {
        let topology = Topology::new(world.members().iter().map(|member| member.host));
        let plan_caches = Collective::ALL.len() * Algorithm::ALL.len() * 2;
        Self {
            rank: world.rank(),
            selector: Selector::new(topology, world.any_oversubscribed(), |collective| {
                world.config().forced(collective)
            }),
            collectives: (0..plan_caches).map(|_| PlanCache::new()).collect(),
            sends: PlanCache::new(),
            receives: PlanCache::new(),
            proved: RefCell::default(),
        }
    }

    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        &self.selector.topology
    }

    /// Checks the operation and binds it. Nothing has been sent or numbered if this fails.
    pub fn job(&self, operation: &Operation) -> Result<Job> {
        self.job_called(&operation.collective, operation)
    }

    /// The same, with the name that errors in its buffers give the call.
    pub fn job_called(&self, name: &dyn Display, operation: &Operation) -> Result<Job> {
        let mut job = Job::blank();
        self.bind(name, operation, &mut job).map(|()| job)
    }

    /// The same, filling in a blank job where it lies.
    #[inline(always)]
    pub fn bind(&self, name: &dyn Display, operation: &Operation, job: &mut Job) -> Result<()> {
        let total = shape::fit(name, operation, self.rank, self.topology().size(), job)?;
        let bytes = total.unwrap_or(0).saturating_mul(job.call.format.size());
        if let Some(real) = job.call.format.real_part() {
            lower_complex(job, real, operation.reduction.as_ref())?;
        }
        let collective = operation.collective;
        let Call { format, memory, .. } = job.call;
        let mut tag = operation.tag;
        let mut need = Need {
            collective,
            bytes,
            element_bytes: format.size(),
            memory,
            order_shows: false,
            commutes: true,
            is_costly: false,
        };
        if let Some(reduction) = &operation.reduction {
            match reduction {
                // Copied in parts: one wide load of what narrow stores have just written would stall.
                &Reduction::Builtin(operator) => job.reduction = Some(Reduction::Builtin(operator)),
                special => job.reduction = Some(self.checked(special, format, memory)?),
            }
            reduction.check(format)?;
            if collective.is_scan() && reduction.operator() == Operator::Mean {
                return Err(Error::Invalid(format!(
                    "{collective}: it has no mean; divide its sum by the number of ranks that the sum covers"
                )));
            }
            if let Reduction::Custom(custom) = reduction {
                tag ^= custom.identity;
            }
            need.order_shows = reduction.order_shows(format);
            need.commutes = reduction.commutes();
            need.is_costly = reduction.is_costly(format);
            job.call.operator = Some(reduction.operator());
        }
        let root = if let Partner::Root(root) = operation.partner {
            root
        } else {
            0
        };
        job.call.collective = collective;
        job.call.root = root as u16;
        (job.call.algorithm, job.plan) = match (operation.partner, operation.proof) {
            (Partner::To(peer), None) => {
                job.ordering_queue = OrderingQueue::Send(peer);
                self.point_to_point(&self.sends, self.rank, peer)
            }
            (Partner::From(peer), None) => {
                job.ordering_queue = OrderingQueue::Receive(peer);
                self.point_to_point(&self.receives, peer, self.rank)
            }
            (_, Some(proof)) => {
                job.call.extent = job.call.extent.with_plans(proof.digest);
                proof.check_limits(operation.buffers.overlap(), need.order_shows)?;
                self.proved(proof, need, root)?
            }
            (_, None) => self.selected(need, root)?,
        };
        if total == Some(0) && job.ordering_queue == OrderingQueue::Collective {
            job.plan = plan::nothing();
        }
        if tag != 0 {
            job.call.extent = job.call.extent.with_tag(tag);
        }
        Ok(())
    }

    /// A reduction with a factor or a function, if the host can use those where it has to.
    fn checked(&self, reduction: &Reduction, format: Format, memory: Memory) -> Result<Reduction> {
        if memory == Memory::Host {
            HostReducer::new(format, reduction, self.topology().size())?;
        }
        Ok(reduction.clone())
    }

    #[inline(always)]
    fn selected(&self, need: Need, root: usize) -> Result<(Algorithm, Arc<Plan>)> {
        let (
            choice @ Choice {
                algorithm,
                between_hosts,
            },
            why,
        ) = self.selector.choose(need)?;
        let plan_cache = (need.collective as usize * Algorithm::ALL.len() + algorithm as usize) * 2
            + usize::from(between_hosts);
        let build = || {
            let Need {
                collective,
                bytes,
                memory,
                ..
            } = need;
            tracing::info!(rank = self.rank, bytes, %memory, "{collective} by {choice}, because {why}");
            let plan = choice.plan(need.collective, self.rank, root, self.topology());
            plan.expect("the selector chooses only what can carry the collective out")
        };
        Ok((
            choice.name(),
            self.take(&self.collectives[plan_cache], root, build),
        ))
    }

    #[inline(always)]
    fn point_to_point(
        &self,
        plan_cache: &PlanCache,
        from: usize,
        to: usize,
    ) -> (Algorithm, Arc<Plan>) {
        let peer = if from == self.rank { to } else { from };
        (
            Algorithm::Direct,
            self.take(plan_cache, peer, || {
                algo::point_to_point(from, to, self.rank)
            }),
        )
    }

    #[inline(always)]
    fn take(&self, plan_cache: &PlanCache, rank: usize, build: impl FnOnce() -> Plan) -> Arc<Plan> {
        let plan_cache = plan_cache.get_or_init(|| {
            (0..self.topology().size())
                .map(|_| OnceCell::new())
                .collect()
        });
        Arc::clone(plan_cache[rank].get_or_init(|| Arc::new(build())))
    }

    fn proved(&self, proof: &Proof, need: Need, root: usize) -> Result<(Algorithm, Arc<Plan>)> {
        let describe =
            |collective: Collective, root: usize, ranks: usize| match collective.is_rooted() {
                true => format!("{collective} among {ranks} ranks with root {root}"),
                false => format!("{collective} among {ranks} ranks"),
            };
        let proved = describe(proof.collective, proof.root, proof.plans.len());
        let called = describe(need.collective, root, self.topology().size());
        if proved != called {
            return Err(Error::Invalid(format!(
                "the plans are for {proved}, but the call is {called}"
            )));
        }
        if !need.commutes && !proof.order().by_rank {
            return Err(algo::out_of_order(Algorithm::Custom));
        }
        let mut plans = self.proved.borrow_mut();
        let plan = plans
            .entry(proof.digest)
            .or_insert_with(|| Arc::new(proof.plans[self.rank].clone()));
        Ok((Algorithm::Custom, Arc::clone(plan)))
    }
}

/// Turns a job on complex numbers into one on their `real` and imaginary parts, or on structs for a custom reducer.
#[cold]
fn lower_complex(job: &mut Job, real: Format, reduction: Option<&Reduction>) -> Result<()> {
    match reduction.map(Reduction::operator) {
        None | Some(Operator::Sum | Operator::Mean) => {}
        Some(Operator::Custom) => {
            job.call.format = job.call.format.for_custom_reducer();
            return Ok(());
        }
        Some(operator) => {
            return Err(Error::Invalid(format!(
                "operator \"{operator}\" cannot reduce complex numbers; sum and mean can, and the reducer `Product`"
            )));
        }
    }
    let double = |parts: &mut Parts| match parts {
        Parts::Even(len) => *len *= 2,
        Parts::Uneven(starts) => starts.iter_mut().for_each(|start| *start *= 2),
        Parts::Separate(parts) => parts.iter_mut().for_each(|part| part.len *= 2),
    };
    match &mut job.layout {
        Layout::Whole(len) => *len *= 2,
        Layout::Scattered(parts) | Layout::Gathered(parts) => double(parts),
        Layout::Exchanged { input, output, .. } => [input, output].into_iter().for_each(double),
    }
    job.call.format = real;
    job.call.extent = match job.call.extent {
        Extent::Count(count) => Extent::Count(2 * count),
        // It must differ from the digest of the same counts of real numbers.
        Extent::Digest(digest) => Extent::Digest(!digest),
        pairwise => pairwise,
    };
    Ok(())
}
