//! From an operation to a job: selects the algorithm, and finds its plan or builds it once.

use std::cell::OnceCell;

use super::operation::{Operation, Partner};
use super::shape::Shape;
use crate::algo::{self, Choice, Need, Selector};
use crate::call::{Algorithm, Call, Collective, Memory};
use crate::element::Reduction;
use crate::error::{Error, Result};
use crate::host::fold::Folder;
use crate::job::{Job, Strand};
use crate::plan::{Plan, Proof, Topology};
use crate::world::World;

/// A plan for each root or peer, each built when first needed.
type Shelf = OnceCell<Box<[OnceCell<Box<Plan>>]>>;

pub(super) struct Planner {
    rank: usize,
    selector: Selector,
    /// A shelf for each collective and choice.
    collectives: Box<[Shelf]>,
    sends: Shelf,
    receives: Shelf,
    /// For a collective of no elements.
    nothing: Plan,
}

impl Planner {
    pub fn new(world: &World) -> Self {
        let topology = Topology::new(world.members().iter().map(|member| member.host));
        let shelves = Collective::ALL.len() * Algorithm::ALL.len() * 2;
        Self {
            rank: world.rank(),
            selector: Selector::new(topology, world.any_crowded(), |collective| {
                world.config().forced(collective)
            }),
            collectives: (0..shelves).map(|_| Shelf::new()).collect(),
            sends: Shelf::new(),
            receives: Shelf::new(),
            nothing: Plan::new(1, []),
        }
    }

    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.selector.topology
    }

    /// Checks the operation and binds it. Nothing has been sent or numbered if this fails.
    #[inline]
    pub fn job<'a>(&'a self, operation: &mut Operation<'a>) -> Result<Job<'a>> {
        let Shape { format, memory, extent, total, input, output, layout } =
            Shape::of(operation, self.rank, self.topology().size())?;
        let (collective, reduction) = (operation.collective, operation.reduction.take());
        match &reduction {
            Some(special @ (Reduction::PreMulSum(_) | Reduction::Custom(_))) if memory == Memory::Host => {
                Folder::new(format, special, self.topology().size()).map(drop)?;
            }
            Some(reduction) => reduction.check(format)?,
            None => {}
        }
        let need = Need {
            collective,
            bytes: total.unwrap_or(0).saturating_mul(format.size()),
            memory,
            order_shows: reduction.as_ref().is_some_and(|reduction| reduction.order_shows(format)),
            commutes: reduction.as_ref().is_none_or(Reduction::commutes),
        };
        let root = if let Partner::Root(root) = operation.partner { root } else { 0 };
        let (strand, (algorithm, plan)) = match (operation.partner, operation.proof) {
            (Partner::To(peer), None) => (Strand::Send(peer), self.direct(&self.sends, self.rank, peer)),
            (Partner::From(peer), None) => {
                (Strand::Receive(peer), self.direct(&self.receives, peer, self.rank))
            }
            (_, Some(proof)) => (Strand::Collective, self.proved(proof, need, root)?),
            (_, None) => (Strand::Collective, self.selected(need, root)?),
        };
        let plan = if total == Some(0) && strand == Strand::Collective { &self.nothing } else { plan };
        let operator = reduction.as_ref().map(Reduction::operator);
        let call =
            Call { collective, extent, format, operator, root: root as u16, algorithm, memory, within: None };
        Ok(Job { call, strand, sequence: 0, plan, input, output, layout, reduction })
    }

    #[inline]
    fn selected(&self, need: Need, root: usize) -> Result<(Algorithm, &Plan)> {
        let choice @ Choice { algorithm, between_hosts } = self.selector.choose(need)?;
        let shelf = (need.collective as usize * Algorithm::ALL.len() + algorithm as usize) * 2
            + usize::from(between_hosts);
        let build = || {
            tracing::debug!(rank = self.rank, collective = %need.collective, ?choice, need.bytes, "building a plan");
            let plan = choice.plan(need.collective, self.rank, root, self.topology());
            plan.expect("the selector chooses only what can carry the collective out")
        };
        Ok((choice.name(), self.take(&self.collectives[shelf], root, build)))
    }

    #[inline]
    fn direct<'a>(&self, shelf: &'a Shelf, from: usize, to: usize) -> (Algorithm, &'a Plan) {
        let peer = if from == self.rank { to } else { from };
        (Algorithm::Direct, self.take(shelf, peer, || algo::point_to_point(from, to, self.rank)))
    }

    #[inline]
    fn take<'a>(&self, shelf: &'a Shelf, rank: usize, build: impl FnOnce() -> Plan) -> &'a Plan {
        let shelf = shelf.get_or_init(|| (0..self.topology().size()).map(|_| OnceCell::new()).collect());
        shelf[rank].get_or_init(|| Box::new(build()))
    }

    fn proved<'a>(&self, proof: &'a Proof, need: Need, root: usize) -> Result<(Algorithm, &'a Plan)> {
        let describe = |collective: Collective, root: usize, ranks: usize| match collective.is_rooted() {
            true => format!("{collective} among {ranks} ranks with root {root}"),
            false => format!("{collective} among {ranks} ranks"),
        };
        let proved = describe(proof.collective, proof.root, proof.plans.len());
        let called = describe(need.collective, root, self.topology().size());
        if proved != called {
            return Err(Error::Invalid(format!("the plans are for {proved}, but the call is {called}")));
        }
        if !need.commutes && !proof.order().by_rank {
            return Err(algo::out_of_order(Algorithm::Custom));
        }
        Ok((Algorithm::Custom, &proof.plans[self.rank]))
    }
}
