//! The arrays and tensors of a call: where their memory is, and what keeps it there.

mod buffer;
mod description;
mod dlpack;
mod element;
mod find;
mod indexed;
mod strided;

use pyo3::prelude::*;
use ringfold::{Memory, View};

pub use description::Description;
pub use element::{Class, Element, not_reducible};
pub use find::{Finder, Region};
pub use strided::{Axis, Layout};

use crate::errors::refusal;
use strided::Staging;

/// What keeps an array's memory in place.
pub enum Owner {
    Export {
        _export: buffer::Export,
    },
    /// A thread can drop this without waiting for the interpreter.
    Object {
        _object: Py<PyAny>,
    },
}

impl Owner {
    #[inline]
    pub fn of(object: Bound<PyAny>) -> Self {
        Self::Object {
            _object: object.unbind(),
        }
    }
}

/// An array that a call is using. The library sees contiguous memory: the array's own, or a staged copy.
pub struct Array {
    /// The memory that the library sees.
    layout: Layout,
    pub element: Element,
    pub memory: Memory,
    pub stream: Option<usize>,
    staging: Option<Box<Staging>>,
    _owner: Owner,
}

impl Array {
    #[inline]
    pub fn input(description: Description, owner: Owner) -> PyResult<Self> {
        let Description { layout, .. } = &description;
        let bytes = layout.bytes();
        if layout.address() == 0 && bytes > 0 || layout.address().checked_add(bytes).is_none() {
            let problem = format!("the array has no memory for its {bytes} bytes");
            return Err(refusal(problem));
        }
        let mut array = Self {
            layout: description.layout,
            element: description.element,
            memory: description.memory,
            stream: description.stream,
            staging: None,
            _owner: owner,
        };
        if !array.layout.is_contiguous() {
            array.stage()?;
        }
        Ok(array)
    }

    #[inline]
    pub fn output(description: Description, owner: Owner) -> PyResult<Self> {
        if description.is_read_only {
            return Err(refusal(
                "the array is read-only, but the call writes its result there",
            ));
        }
        if description.layout.is_expanded() {
            return Err(refusal(
                "an expanded array cannot take a result, since its elements share memory",
            ));
        }
        Self::input(description, owner)
    }

    /// Makes the library see a copy of this host array, unless it does already.
    #[cold]
    pub fn stage(&mut self) -> PyResult<()> {
        if self.staging.is_none() {
            let staging = Staging::new(self.layout.clone())?;
            self.layout = staging.layout();
            self.staging = Some(Box::new(staging));
        }
        Ok(())
    }

    #[inline]
    pub fn is_staged(&self) -> bool {
        self.staging.is_some()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.bytes() / self.element.size().max(1)
    }

    /// The addresses that the library sees.
    #[inline]
    pub fn range(&self) -> std::ops::Range<usize> {
        self.layout.range()
    }

    /// Brings the staged copy, if there is one, up to date with the array.
    #[inline]
    pub fn pack(&self) {
        // SAFETY: as in `view`. An array belongs to one call, which one thread at a time carries out.
        self.staging.iter().for_each(|it| unsafe { it.pack() });
    }

    /// Writes up to `limit` bytes of the staged copy, if there is one, to an array from `output`.
    #[inline]
    pub fn unpack(&self, limit: usize) {
        // SAFETY: as in `pack`, and `output` has checked that the array is writable.
        self.staging
            .iter()
            .for_each(|it| unsafe { it.unpack(limit) });
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        let format = self.element.format;
        let len = self.layout.bytes() / format.size();
        // SAFETY: the array's owner described this memory, and `_owner` holds it in place. Only arrays
        // from `output` become outputs. As with any Python extension that releases the GIL, the program
        // answers for its own threads and streams leaving an array alone while a call uses it.
        unsafe { View::from_raw(self.layout.address(), len, format, self.memory) }
    }
}
