//! The one order in which (tile, step) pairs run: the checker and the host executor use this cursor, and `advance` in
//! `kernels/run.cu` follows the same order.

use crate::plan::definition::Plan;
use crate::plan::step::Step;

/// A position in a plan that is repeated over tiles.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// The number of passes through all steps so far. It is also the tile that steps with no lag work on.
    turn: usize,
    step: usize,
}

impl Cursor {
    /// The step to run now and its tile, or `None` once the longest chunk's `tiles` are done. A shorter
    /// chunk may not have that tile; the caller then just advances.
    #[inline]
    pub fn current<'p>(&mut self, plan: &'p Plan, tiles: usize) -> Option<(&'p Step, usize)> {
        while self.turn < tiles + plan.longest_lag {
            match plan.steps.get(self.step) {
                Some(step) if (step.lag..step.lag + tiles).contains(&self.turn) => {
                    return Some((step, self.turn - step.lag));
                }
                Some(_) => self.step += 1,
                None => {
                    *self = Self {
                        turn: self.turn + 1,
                        step: 0,
                    }
                }
            }
        }
        None
    }

    /// The current step, and those that follow it in this turn.
    #[inline]
    pub fn ahead<'p>(&self, plan: &'p Plan) -> &'p [Step] {
        &plan.steps[self.step..]
    }

    #[inline]
    pub fn advance(&mut self) {
        self.step += 1;
    }
}
