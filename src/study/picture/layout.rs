//! Where things are in a picture. Each rank has a column, and after each round a cell of boxes in that column.

use super::history::Moment;
use super::svg::{Point, Rectangle};

/// The margins, which hold the names of the rounds and of the ranks.
pub const LEFT: f64 = 112.0;
pub const TOP: f64 = 92.0;
/// The least width of a picture, which its legend needs.
const NARROWEST: f64 = 640.0;
/// A cell is one row of boxes if the picture then stays within this width, and otherwise a square.
const WIDEST: f64 = 1200.0;

pub struct Layout {
    box_width: f64,
    box_height: f64,
    /// The boxes in a row of a cell, and the rows.
    across: usize,
    down: usize,
    pub column_width: f64,
    /// The room for arrows between two rows of cells.
    gap: f64,
    pub width: f64,
}

impl Layout {
    pub fn new(ranks: usize, rounds: usize, boxes: usize, box_width: f64) -> Self {
        let fits_in_a_row = LEFT + ranks as f64 * (boxes as f64 * box_width + 24.0) <= WIDEST;
        let across = match fits_in_a_row {
            true => boxes.max(1),
            false => (boxes as f64).sqrt().ceil() as usize,
        };
        let (box_width, padding) = match fits_in_a_row || ranks <= 8 {
            true => (box_width, 24.0),
            false => (17.0, 12.0),
        };
        let least = (NARROWEST - LEFT) / ranks as f64;
        let column_width = (across as f64 * box_width + padding).max(least).max(56.0);
        Self {
            box_width,
            box_height: 20.0,
            across,
            down: boxes.div_ceil(across).max(1),
            column_width,
            // The name of a phase of one round must fit beside it.
            gap: if ranks > 8 || rounds <= 2 { 76.0 } else { 60.0 },
            width: LEFT + ranks as f64 * column_width + 12.0,
        }
    }

    pub fn middle_of(&self, rank: usize) -> f64 {
        LEFT + (rank as f64 + 0.5) * self.column_width
    }

    pub fn top_of(&self, round: usize) -> f64 {
        TOP + round as f64 * (self.down as f64 * self.box_height + self.gap)
    }

    pub fn bottom_of(&self, round: usize) -> f64 {
        self.top_of(round) + self.down as f64 * self.box_height
    }

    /// The middle of the gap in which a round's messages travel.
    pub fn middle_of_gap(&self, round: usize) -> f64 {
        self.top_of(round) - self.gap / 2.0
    }

    /// The area of a cell's box with this index.
    pub fn area(&self, cell: Moment, index: usize) -> Rectangle {
        let left = self.middle_of(cell.rank) - self.across as f64 * self.box_width / 2.0;
        Rectangle {
            x: left + (index % self.across) as f64 * self.box_width,
            y: self.top_of(cell.round) + (index / self.across) as f64 * self.box_height,
            width: self.box_width,
            height: self.box_height,
        }
    }

    /// The points on the cell's upper edge at which a message reaches these boxes. A cell of several rows has
    /// one point for all of them.
    pub fn above(&self, cell: Moment, indices: &[usize]) -> Vec<Point> {
        let y = self.top_of(cell.round);
        let middle = |&index: &usize| Point {
            x: self.area(cell, index).x + self.box_width / 2.0,
            y,
        };
        match (indices, self.down) {
            ([_], _) | ([_, ..], 1) => indices.iter().map(middle).collect(),
            _ => vec![Point {
                x: self.middle_of(cell.rank),
                y,
            }],
        }
    }

    /// The same on its lower edge.
    pub fn below(&self, cell: Moment, indices: &[usize]) -> Vec<Point> {
        let y = self.bottom_of(cell.round);
        let points = self.above(cell, indices).into_iter();
        points.map(|point| Point { y, ..point }).collect()
    }
}
