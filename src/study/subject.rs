//! The plans that are being explained, and the call that they carry out.

use std::borrow::Cow;

use crate::algo::{Scenario, Selection};
use crate::plan::cost::{self, Cost, Load, Machine};
use crate::plan::{Plan, Proof};

#[derive(Clone, Debug)]
pub struct Subject<'a> {
    pub name: String,
    pub scenario: Cow<'a, Scenario>,
    pub origin: Origin<'a>,
}

/// Where the plans come from.
#[derive(Clone, Copy, Debug)]
pub enum Origin<'a> {
    BuiltIn(Selection<'a>),
    Proved(&'a Proof),
}

impl<'a> Subject<'a> {
    pub fn built_in(scenario: &'a Scenario, selection: Selection<'a>) -> Self {
        Self {
            name: selection.to_string(),
            scenario: Cow::Borrowed(scenario),
            origin: Origin::BuiltIn(selection),
        }
    }

    pub fn ranks(&self) -> usize {
        self.scenario.topology.size()
    }

    /// The plan of one of the scenario's ranks. Built-in plans are made one at a time, as those of thousands
    /// of ranks would not fit in memory together.
    pub fn plan(&self, rank: usize) -> Plan {
        match self.origin {
            Origin::BuiltIn(selection) => selection.plan(rank).expect("the rank exists"),
            Origin::Proved(proof) => proof.plans()[rank].clone(),
        }
    }

    pub fn plans(&self) -> Vec<Plan> {
        (0..self.ranks()).map(|rank| self.plan(rank)).collect()
    }

    pub fn load(&self) -> Load {
        self.scenario.load(&self.plan(0))
    }

    pub fn cost(&self, machine: &Machine) -> Cost {
        let plan_of = |rank| self.plan(rank);
        cost::estimate(&self.scenario.topology, plan_of, &self.load(), machine)
    }

    /// The collective's name as the manual writes it.
    pub fn collective(&self) -> String {
        self.scenario.collective.name().replace('_', "-")
    }
}
