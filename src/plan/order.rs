//! Orders of summation, as expression trees.

use std::collections::HashMap;

use crate::plan::topology::Topology;

/// The order in which a plan reduces the ranks' inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Order {
    /// Every chunk is reduced in halves over all ranks: `((0+1)+(2+3))+((4+5)+6)`.
    pub flat: bool,
    /// Every chunk is reduced in halves within each host, and then in halves over the hosts.
    pub hosts_first: bool,
    /// Lower ranks always stand to the left, as a reducer that does not commute requires.
    pub by_rank: bool,
    /// Each chunk's reduction, written out. Empty for a collective that only moves data. Where ranks
    /// may differ, it is that of one rank.
    pub chunks: Vec<String>,
}

/// An expression. Numbers below the number of ranks stand for those ranks' inputs.
pub(super) type Sum = usize;

/// Expressions, each stored once, so that equal numbers mean equal trees.
pub(super) struct Sums {
    ranks: usize,
    operands: Vec<(Sum, Sum)>,
    numbers: HashMap<(Sum, Sum), Sum>,
}

impl Sums {
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            operands: Vec::new(),
            numbers: HashMap::new(),
        }
    }

    /// The reduction of one or more expressions, in halves.
    pub fn reduce(&mut self, terms: &[Sum]) -> Sum {
        if let [only] = terms {
            return *only;
        }
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        let pair = (self.reduce(left), self.reduce(right));
        *self.numbers.entry(pair).or_insert_with(|| {
            self.operands.push(pair);
            self.ranks + self.operands.len() - 1
        })
    }

    /// The ranks in an expression, from left to right; cut short once one must have come twice.
    pub fn terms(&self, sum: Sum) -> Vec<usize> {
        let mut terms = Vec::new();
        let mut open = vec![sum];
        while let Some(sum) = open.pop().filter(|_| terms.len() <= self.ranks) {
            match sum.checked_sub(self.ranks) {
                Some(node) => open.extend([self.operands[node].1, self.operands[node].0]),
                None => terms.push(sum),
            }
        }
        terms
    }

    pub fn text(&self, sum: Sum) -> String {
        let Some(node) = sum.checked_sub(self.ranks) else {
            return sum.to_string();
        };
        let side = |sum| {
            if sum < self.ranks {
                self.text(sum)
            } else {
                format!("({})", self.text(sum))
            }
        };
        format!(
            "{}+{}",
            side(self.operands[node].0),
            side(self.operands[node].1)
        )
    }

    /// Classifies the results of all chunks.
    pub fn order(&mut self, results: &[Vec<Sum>], topology: &Topology) -> Order {
        let all = || results.iter().flatten();
        // A result of a scan covers only the first ranks.
        let flat = all().all(|&sum| sum == self.reduce(&Vec::from_iter(0..self.terms(sum).len())));
        let hosts: Vec<Sum> = topology
            .hosts()
            .iter()
            .map(|ranks| self.reduce(ranks))
            .collect();
        let hosts_first = self.reduce(&hosts);
        Order {
            flat,
            hosts_first: all().all(|&sum| sum == hosts_first),
            by_rank: all().all(|&sum| self.terms(sum).is_sorted()),
            chunks: results.iter().map(|sums| self.text(sums[0])).collect(),
        }
    }
}
