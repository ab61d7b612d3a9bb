//! A send or a receive that owns its array.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringfold::raw::Buffers;
use ringfold::{Operation, Status};

use crate::array::Array;

#[derive(Clone, Copy)]
pub enum Direction {
    Send {
        to: usize,
        tag: u64,
    },
    /// A receive of exactly the array's length.
    Receive {
        from: usize,
        tag: u64,
    },
    /// A receive of at most the array's length. `None` stands for any source or tag.
    ReceiveMessage {
        from: Option<usize>,
        tag: Option<u64>,
    },
}

pub struct Transfer {
    pub array: Array,
    direction: Direction,
    status: Status,
    is_complete: bool,
}

impl Transfer {
    /// A receive's `array` comes from [`Array::output`].
    #[inline]
    pub fn new(array: Array, direction: Direction) -> Self {
        // An exact receive does not say whether it has written, so its copy starts with the array's values.
        if !matches!(direction, Direction::ReceiveMessage { .. }) {
            array.pack();
        }
        Self {
            array,
            direction,
            status: Status::default(),
            is_complete: false,
        }
    }

    #[inline]
    pub fn operation(&mut self) -> Operation<'_> {
        let view = Some(self.array.view());
        match self.direction {
            Direction::Send { to, tag } => {
                Operation::send(Buffers::new(view, None), to).tagged(tag)
            }
            Direction::Receive { from, tag } => {
                Operation::receive(Buffers::new(None, view), from).tagged(tag)
            }
            Direction::ReceiveMessage { from, tag } => {
                Operation::receive_message(Buffers::new(None, view), from, tag, &mut self.status)
            }
        }
    }

    /// What a finished `ReceiveMessage` has received, with the length in the array's own elements.
    pub fn status(&self) -> Option<Status> {
        let mut status = self.status;
        status.len = status.len.div_ceil(self.array.element.width.max(1));
        matches!(self.direction, Direction::ReceiveMessage { .. }).then_some(status)
    }

    /// Writes what a receive has staged to its array, once.
    #[inline]
    pub fn complete(&mut self) {
        let bytes = match self.direction {
            Direction::Send { .. } => return,
            Direction::Receive { .. } => usize::MAX,
            Direction::ReceiveMessage { .. } => self.status.len * self.array.element.format.size(),
        };
        if !std::mem::replace(&mut self.is_complete, true) {
            self.array.unpack(bytes);
        }
    }
}

impl Drop for Transfer {
    /// Completes a receive that nobody has waited for.
    #[inline]
    fn drop(&mut self) {
        self.complete();
    }
}

/// A `ringfold.Status`.
pub fn status_object(py: Python, status: Status) -> PyResult<Bound<PyAny>> {
    static STATUS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let class = STATUS.import(py, "ringfold._objects", "Status")?;
    class.call1((status.source, status.tag, status.len))
}
