//! The public face of this module.

use std::borrow::Cow;
use std::fmt;
use std::sync::OnceLock;

use super::subject::{Origin, Subject};
use super::{picture, text};
use crate::algo::Scenario;
use crate::plan::cost::{Cost, Machine};
use crate::plan::{Flaw, Proof, Topology, check};
use crate::types::call::{Algorithm, Collective};
use crate::types::error::{Error, Result};

/// An account of one collective's plans. It prints as the steps, the cost, the order of summation and the
/// checker's verdict, and [`svg`](Self::svg) draws it.
#[derive(Clone, Debug)]
pub struct Explanation<'a> {
    subject: Subject<'a>,
    machine: Machine,
    only_rank: Option<usize>,
    /// The checker's verdict on built-in plans, once it has been asked.
    checked: OnceLock<Result<Proof, Flaw>>,
}

impl<'a> Explanation<'a> {
    /// Explains plans of your own, for 1 MiB of `f32` on one host. [`for_call`](Self::for_call) changes that.
    pub fn of_proof(name: &str, proof: &'a Proof) -> Self {
        let ranks = proof.plans().len();
        let mut scenario = Scenario::new(proof.collective(), Topology::one_host(ranks));
        scenario.root = proof.root();
        if scenario.collective != Collective::Barrier {
            scenario.bytes = (1_usize << 20).next_multiple_of(scenario.bytes);
        }
        Self::new(Subject {
            name: name.into(),
            scenario: Cow::Owned(scenario),
            origin: Origin::Proved(proof),
        })
    }

    /// Explains what a communicator would run. Forcing an algorithm that it would not obey is an error.
    pub fn of_built_in(scenario: &'a Scenario) -> Result<Self> {
        let selection = scenario.select()?;
        if let Some(forced) = scenario.forced.filter(|&it| it != selection.algorithm()) {
            let usable = each_usable_algorithm(scenario).flat_map(|it| it.forced);
            return Err(Error::Invalid(format!(
                "{} has no {forced} algorithm for these hosts; choose from auto, {}",
                scenario.collective,
                Vec::from_iter(usable.map(Algorithm::name)).join(", ")
            )));
        }
        Ok(Self::new(Subject::built_in(scenario, selection)))
    }

    fn new(subject: Subject<'a>) -> Self {
        Self {
            subject,
            machine: Machine::MEASURED,
            only_rank: None,
            checked: OnceLock::new(),
        }
    }

    /// Explains the same plans for another size, type, operator or placement on hosts.
    pub fn for_call(mut self, scenario: &'a Scenario) -> Result<Self> {
        let Origin::Proved(proof) = self.subject.origin else {
            let other = Self::of_built_in(scenario)?;
            return other.on(self.machine).listing(self.only_rank);
        };
        let fits = scenario.collective == proof.collective()
            && scenario.topology.size() == proof.plans().len()
            && (scenario.root == proof.root() || !scenario.collective.is_rooted());
        if !fits {
            return Err(Error::Invalid(format!(
                "the plans are for {} among {} ranks with root {}, and the scenario is not",
                proof.collective(),
                proof.plans().len(),
                proof.root()
            )));
        }
        if scenario.collective.reduces() {
            scenario.reduction.check(scenario.format)?;
        }
        self.subject.scenario = Cow::Borrowed(scenario);
        Ok(self)
    }

    /// Predicts times for this machine, and not for [`Machine::MEASURED`].
    pub fn on(self, machine: Machine) -> Self {
        Self { machine, ..self }
    }

    /// Lists all steps of one rank, and no other's. With `None`, the default, it lists those of up to 8 ranks,
    /// and in a larger world the first steps of the root.
    pub fn listing(self, only_rank: Option<usize>) -> Result<Self> {
        let ranks = self.subject.ranks();
        match only_rank {
            Some(rank) if rank >= ranks => Err(Error::Invalid(format!(
                "there is no rank {rank} among {ranks} ranks"
            ))),
            _ => Ok(Self { only_rank, ..self }),
        }
    }

    /// What the cost model predicts.
    pub fn cost(&self) -> Cost {
        self.subject.cost(&self.machine)
    }

    /// A picture with a column for each rank and a row for each round, for up to 16 ranks.
    pub fn svg(&self) -> Result<String> {
        picture::draw(&self.subject)
    }

    /// What the checker has against the plans, if anything. It is not run on built-in plans above 128 ranks.
    pub fn flaw(&self) -> Option<&Flaw> {
        self.verdict()?.err()
    }

    fn verdict(&self) -> Option<Result<&Proof, &Flaw>> {
        let Subject { scenario, .. } = &self.subject;
        match self.subject.origin {
            Origin::Proved(proof) => Some(Ok(proof)),
            Origin::BuiltIn(_) if self.subject.ranks() > text::MOST_CHECKED => None,
            Origin::BuiltIn(selection) => {
                let run = || {
                    let plans = selection.plans();
                    check(
                        scenario.collective,
                        scenario.root,
                        &scenario.topology,
                        plans,
                    )
                };
                Some(self.checked.get_or_init(run).as_ref())
            }
        }
    }

    /// The cost of these plans and of each built-in algorithm that could run the same call.
    fn comparison(&self, cost: Cost) -> Vec<text::Candidate> {
        let own = |name: &str| text::Candidate {
            name: name.into(),
            is_subject: true,
            cost,
        };
        let mut candidates = Vec::new();
        let chosen = match self.subject.origin {
            Origin::BuiltIn(selection) => Some(selection.algorithm()),
            Origin::Proved(_) => {
                candidates.push(own(&self.subject.name));
                None
            }
        };
        for scenario in each_usable_algorithm(&self.subject.scenario) {
            let Ok(selection) = scenario.select() else {
                continue;
            };
            let algorithm = selection.algorithm();
            candidates.push(match chosen == Some(algorithm) {
                true => own(algorithm.name()),
                false => text::Candidate {
                    name: algorithm.name().into(),
                    is_subject: false,
                    cost: Subject::built_in(&scenario, selection).cost(&self.machine),
                },
            });
        }
        candidates
    }
}

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = &self.subject;
        let cost = self.cost();
        writeln!(f, "{}", text::heading(subject))?;
        writeln!(f, "{}", text::steps(subject, self.only_rank))?;
        write!(f, "{}", text::figures(subject, &cost))?;
        write!(f, "{}", text::verdict(subject, self.verdict()))?;
        if subject.scenario.forced.is_none() {
            write!(f, "\n{}", text::comparison(subject, &self.comparison(cost)))?;
        }
        Ok(())
    }
}

/// The scenario with each algorithm forced that would then run.
fn each_usable_algorithm(scenario: &Scenario) -> impl Iterator<Item = Scenario> {
    let forcing = |&algorithm| Scenario {
        forced: Some(algorithm),
        ..scenario.clone()
    };
    let is_obeyed = |forced: &Scenario| {
        let selection = forced.select();
        selection.is_ok_and(|selection| Some(selection.algorithm()) == forced.forced)
    };
    Algorithm::ALL.iter().map(forcing).filter(is_obeyed)
}
