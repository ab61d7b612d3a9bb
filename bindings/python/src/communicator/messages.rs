//! Sends and receives.

use pyo3::prelude::*;

use super::{Communicator, Object, refuse_gpu};
use crate::array::Finder;
use crate::call::stream_of;
use crate::pending::Pending;
use crate::transfer::{Direction, Transfer};

type Started = PyResult<Option<Pending>>;

#[pymethods]
impl Communicator {
    /// Sends an array to the rank that receives it next, with the same type, length and tag.
    #[pyo3(signature = (array, to, *, tag = 0, stream = None, background = false))]
    fn send(
        &self,
        array: Object,
        to: usize,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        self.transfer(
            array.py(),
            vec![sending(array, to, tag, &self.moving(stream, background))?],
            background,
        )
    }

    /// Fills an array with the next send from a rank.
    #[pyo3(signature = (out, source, *, tag = 0, stream = None, background = false))]
    fn receive(
        &self,
        out: Object,
        source: usize,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        self.transfer(
            out.py(),
            vec![receiving(
                out,
                source,
                tag,
                &self.moving(stream, background),
            )?],
            background,
        )
    }

    /// Sends and receives, each an `(array, rank)`, that progress together and so cannot deadlock.
    #[pyo3(signature = (sends, receives, *, stream = None, background = false))]
    fn exchange(
        &self,
        py: Python,
        sends: Vec<(Bound<PyAny>, usize)>,
        receives: Vec<(Bound<PyAny>, usize)>,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.moving(stream, background);
        let sends = sends
            .iter()
            .map(|(array, to)| sending(array, *to, 0, &finder));
        let receives = receives
            .iter()
            .map(|(out, from)| receiving(out, *from, 0, &finder));
        self.transfer(
            py,
            sends.chain(receives).collect::<PyResult<_>>()?,
            background,
        )
    }
}

impl Communicator {
    /// Makes sends and receives, together.
    fn transfer(&self, py: Python, transfers: Vec<Transfer>, background: bool) -> Started {
        let stream = stream_of(transfers.iter().map(|it| &it.array))?;
        if background {
            refuse_gpu(stream)?;
            return self.handle.start_transfers(py, transfers).map(Some);
        }
        self.handle.with(py, |comm| {
            stream.into_iter().for_each(|it| comm.set_stream(it));
            transfers.iter().for_each(Transfer::pack);
            match &transfers[..] {
                [only] => comm.run(only.operation())?,
                _ => comm.group(transfers.iter().map(Transfer::operation))?,
            }
            transfers.iter().for_each(Transfer::unpack);
            Ok(None)
        })
    }
}

fn sending(array: Object, to: usize, tag: u64, finder: &Finder) -> PyResult<Transfer> {
    Ok(Transfer {
        array: finder.input(array)?,
        direction: Direction::To(to),
        tag,
    })
}

fn receiving(out: Object, from: usize, tag: u64, finder: &Finder) -> PyResult<Transfer> {
    Ok(Transfer {
        array: finder.output(out)?,
        direction: Direction::From(from),
        tag,
    })
}
