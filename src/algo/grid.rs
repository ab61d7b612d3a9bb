//! The grid: direct exchange along the rows of a square of ranks, and then along its columns.
//!
//! It moves as few bytes as direct exchange, in twice the rounds, over about 2·√p links in place of p − 1.
//! A row is a power of two long, so reducing rows first keeps the order in halves.
//!
//! A chunk belongs to the column of its owner. In each row, the *keeper* of that column reduces the row's
//! terms for the chunk, and later passes the result on to the row.

use std::ops::Range;

use super::direct::receive;
use super::position::Position;
use crate::plan::Form::{Complete, Partial, Term};
use crate::plan::Place::{Input, Output, Scratch};
use crate::plan::{Form, Place, Step};

/// Cost: 2·α + (p − 1)/p · n·(β + γ). Order: in halves.
pub(super) fn reduce(me: Position) -> Vec<Step> {
    let grid = Grid::of(me.size);
    let row = me.rank / grid.width;
    let mut steps = Vec::new();

    for column in grid.columns_after(me.rank) {
        let keeper = grid.keeper(row, column);
        if keeper != me.rank {
            steps.push(grid.step_on(column).read(Input).send(keeper));
        }
    }
    for (row, column) in grid.kept_by(me.rank) {
        let terms = grid.row(row).map(|rank| (rank, Input, Term));
        steps.push(with_operands(grid.step_on(column), terms, me).write(Scratch));
    }

    for (_, column) in grid.kept_by(me.rank) {
        let owners = grid.column(column).filter(|&owner| owner != me.rank);
        steps.extend(owners.map(|owner| Step::on(owner).read(Scratch).send(owner)));
    }
    let sums = grid
        .keepers(me.rank % grid.width)
        .map(|keeper| (keeper, Scratch, Partial));
    steps.push(with_operands(Step::on(me.rank), sums, me).write(Output));
    steps
}

/// Cost: 2·α + (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position) -> Vec<Step> {
    let grid = Grid::of(me.size);
    let row = me.rank / grid.width;
    let is_other = |&rank: &usize| rank != me.rank;
    let keepers = grid.keepers(me.rank % grid.width).filter(is_other);
    let mut steps = vec![Step::on(me.rank).read(Output).send_all(keepers)];

    // A rank that stands in for the last row holds that column's results already.
    let mut has_column = vec![false; grid.width];
    for (_, column) in grid.kept_by(me.rank) {
        has_column[column] = true;
        steps.extend(
            grid.column(column)
                .filter(is_other)
                .map(|owner| receive(owner, owner)),
        );
    }

    for (row, column) in grid.kept_by(me.rank) {
        let lacks_it = |&rank: &usize| grid.kept_by(rank).all(|(_, kept)| kept != column);
        steps.push(
            grid.step_on(column)
                .read(Output)
                .send_all(grid.row(row).filter(lacks_it)),
        );
    }
    for column in grid
        .columns_after(me.rank)
        .rev()
        .filter(|&column| !has_column[column])
    {
        steps.push(
            grid.step_on(column)
                .receive(grid.keeper(row, column), Complete)
                .write(Output),
        );
    }
    steps.retain(|step| !step.sinks.is_empty());
    steps
}

/// The most chunks in a message: those of one column.
pub(super) fn chunks_per_message(ranks: usize) -> usize {
    Grid::of(ranks).rows()
}

/// Adds an operand for each rank: from the given place if it is this rank, and else from its message.
fn with_operands(
    step: Step,
    operands: impl Iterator<Item = (usize, Place, Form)>,
    me: Position,
) -> Step {
    operands.fold(step, |step, (rank, place, form)| match rank == me.rank {
        true => step.read(place),
        false => step.receive(rank, form),
    })
}

/// Ranks in rows of `width`. The last row may be shorter.
#[derive(Clone, Copy)]
struct Grid {
    ranks: usize,
    width: usize,
}

impl Grid {
    fn of(ranks: usize) -> Self {
        let levels = ranks.next_power_of_two().ilog2();
        Self {
            ranks,
            width: 1 << levels.div_ceil(2),
        }
    }

    fn rows(self) -> usize {
        self.ranks.div_ceil(self.width)
    }

    fn row(self, row: usize) -> Range<usize> {
        row * self.width..self.ranks.min((row + 1) * self.width)
    }

    /// The ranks in a column, which are also the chunks that belong to it.
    fn column(self, column: usize) -> impl Iterator<Item = usize> {
        (column..self.ranks).step_by(self.width)
    }

    /// All columns, starting after that of `rank`, so that no keeper is everyone's first.
    fn columns_after(self, rank: usize) -> impl DoubleEndedIterator<Item = usize> {
        (1..=self.width).map(move |hops| (rank + hops) % self.width)
    }

    fn step_on(self, column: usize) -> Step {
        Step::on_all(self.column(column))
    }

    /// The rank at a position. Where the last row has none, a rank of the first row stands in. It is from
    /// the next column, so it keeps no other partial sum of these chunks.
    fn keeper(self, row: usize, column: usize) -> usize {
        match row * self.width + column {
            rank if rank < self.ranks => rank,
            _ => (column + 1) % self.width,
        }
    }

    /// The keeper of a column in each row.
    fn keepers(self, column: usize) -> impl Iterator<Item = usize> {
        (0..self.rows()).map(move |row| self.keeper(row, column))
    }

    /// The rows and columns that a rank keeps: its own, and perhaps one where it stands in.
    fn kept_by(self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        let own = (rank / self.width, rank % self.width);
        let other = (self.rows() - 1, (rank + self.width - 1) % self.width);
        let stands_in = self.keeper(other.0, other.1) == rank;
        [own].into_iter().chain(stands_in.then_some(other))
    }
}
