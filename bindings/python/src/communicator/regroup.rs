//! New communicators from the ranks of an old one.

use std::sync::atomic::AtomicBool;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringfold::{Config, Result};

use super::{Communicator, Rank};
use crate::errors::refusal;
use crate::signals::cancellable;

#[pymethods]
impl Communicator {
    /// Gives the ranks of each colour a communicator of their own, in the order of their keys and then of
    /// their ranks here. Every rank calls it; one whose colour is `None` gets `None`. `color` is `colour`.
    #[pyo3(signature = (colour = Colour::Missing, key = 0, **other))]
    #[pyo3(text_signature = "($self, colour, key=0)")]
    fn split(
        &self,
        py: Python,
        colour: Colour,
        key: i64,
        other: Option<&Bound<PyDict>>,
    ) -> PyResult<Option<Py<Self>>> {
        let color = other
            .filter(|it| it.len() == 1)
            .map(|it| it.get_item("color"));
        let colour = match (colour, color.transpose()?.flatten()) {
            (Colour::Given(colour), None) if other.is_none() => colour,
            (Colour::Missing, Some(color)) => colour_of(&color)?,
            _ => {
                return Err(refusal(
                    "split takes one of `colour` and `color`, and `key`",
                ));
            }
        };
        let new = self.regroup(py, |comm, config, cancel| {
            comm.split_or_cancel(colour, key, config, cancel)
        })?;
        new.map(|comm| Self::adopt(py, comm)).transpose()
    }

    /// A communicator in which `ranks[i]` is rank i. Only those ranks call it.
    fn subgroup(&self, py: Python, ranks: Vec<Rank>) -> PyResult<Py<Self>> {
        let ranks = numbers(ranks);
        let new = self.regroup(py, |comm, config, cancel| {
            comm.subgroup_or_cancel(&ranks, config, cancel)
        })?;
        Self::adopt(py, new)
    }

    /// A communicator of the ranks that are still there and not excluded, and their ranks in this one.
    #[pyo3(signature = (exclude = Vec::new()), text_signature = "($self, exclude=())")]
    fn shrink(&self, py: Python, exclude: Vec<Rank>) -> PyResult<(Py<Self>, Vec<usize>)> {
        let exclude = numbers(exclude);
        let (new, ranks) = self.regroup(py, |comm, config, cancel| {
            comm.shrink_or_cancel(&exclude, config, cancel)
        })?;
        Ok((Self::adopt(py, new)?, ranks))
    }

    /// A communicator of `size` ranks, by default as many as now, in which the members keep their ranks.
    ///
    /// Newcomers take the ranks of those that are gone, and any beyond. Every member that is still there calls
    /// it, whether this communicator is healthy or has failed.
    #[pyo3(signature = (size = None))]
    fn grow(&self, py: Python, size: Option<usize>) -> PyResult<Py<Self>> {
        let size = size.unwrap_or(self.size);
        let new = self.regroup(py, |comm, config, cancel| {
            comm.grow_or_cancel(None, comm.rank(), size, config, cancel)
        })?;
        Self::adopt(py, new)
    }

    /// How many newcomers are waiting to be admitted. Every rank calls it, and all get the same answer.
    fn newcomers(&self, py: Python) -> PyResult<usize> {
        self.handle.with(py, ringfold::Communicator::newcomers)
    }

    /// The least `completed` of the ranks that are still there. All call it, and it works after a failure.
    fn agree_on_step(&self, py: Python, completed: u64) -> PyResult<u64> {
        self.regroup(py, |comm, _, cancel| {
            comm.agree_on_step_or_cancel(completed, cancel)
        })
    }
}

impl Communicator {
    /// Runs `how` with this communicator's settings, and a flag that Ctrl-C sets.
    fn regroup<T: Send>(
        &self,
        py: Python,
        how: impl FnOnce(&mut ringfold::Communicator, &Config, &AtomicBool) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.handle.with(py, |comm| {
            let mut config = comm.config().clone();
            config.timeout = comm.monitor().timeout();
            cancellable(|| false, |cancel| how(comm, &config, cancel))
        })
    }
}

/// The argument `colour`. `None` is one of its values, so it cannot mean that it is missing.
enum Colour {
    Missing,
    Given(Option<usize>),
}

impl<'py> FromPyObject<'_, 'py> for Colour {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        colour_of(&object).map(Self::Given)
    }
}

fn colour_of(object: &Bound<PyAny>) -> PyResult<Option<usize>> {
    let colour: Option<i64> = object.extract()?;
    colour.map(usize::try_from).transpose().map_err(|_| {
        refusal("a colour cannot be negative; a rank that wants no communicator passes `None`")
    })
}

fn numbers(ranks: Vec<Rank>) -> Vec<usize> {
    ranks.into_iter().map(|rank| rank.0).collect()
}
