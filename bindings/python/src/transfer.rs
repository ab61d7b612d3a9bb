//! A send or a receive that owns its array.

use ringfold::Operation;
use ringfold::raw::Buffers;

use crate::array::Array;

pub struct Transfer {
    pub array: Array,
    pub direction: Direction,
    pub tag: u64,
}

#[derive(Clone, Copy)]
pub enum Direction {
    To(usize),
    From(usize),
}

impl Transfer {
    /// Prepares a send's array.
    pub fn pack(&self) {
        if let Direction::To(_) = self.direction {
            self.array.pack();
        }
    }

    /// Completes a receive's array.
    pub fn unpack(&self) {
        if let Direction::From(_) = self.direction {
            self.array.unpack(usize::MAX);
        }
    }

    pub fn operation(&self) -> Operation<'_> {
        let view = Some(self.array.view());
        let operation = match self.direction {
            Direction::To(peer) => Operation::send(Buffers::new(view, None), peer),
            Direction::From(peer) => Operation::receive(Buffers::new(None, view), peer),
        };
        operation.tagged(self.tag)
    }
}
