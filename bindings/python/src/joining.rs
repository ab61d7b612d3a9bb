//! Makes ids, and joins communicators.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use ringfold::{Communicator, Config, Meeting, UniqueId};

use crate::errors::{Translate, duration, refusal};
use crate::signals::{cancellable, detached};

/// What Python may set besides the environment's settings.
#[derive(FromPyObject)]
pub struct Settings {
    pub device: Option<usize>,
    /// In seconds.
    pub timeout: Option<f64>,
    /// A filter of network interfaces, for when `RINGFOLD_SOCKET_IFNAME` gives none.
    pub interfaces: Option<String>,
}

impl Settings {
    pub fn config(&self) -> PyResult<Config> {
        let mut config = Config::from_env().translate()?;
        config.device = self.device;
        config.timeout = self.timeout.map_or(Ok(config.timeout), duration)?;
        if let (None, Some(filter)) = (&config.interfaces, &self.interfaces) {
            config.interfaces = Some(filter.parse().translate()?);
        }
        Ok(config)
    }
}

/// A new id, for all ranks of one communicator to join with. It holds the job's secret.
///
/// With `local`, the ranks must be on this host, and nothing listens beyond loopback.
#[pyfunction]
#[pyo3(signature = (*, local = false))]
pub fn unique_id(py: Python, local: bool) -> PyResult<Vec<u8>> {
    let config = &Config::from_env().translate()?;
    let id = py.detach(|| match local {
        true => UniqueId::local(),
        false => UniqueId::with_config(config),
    });
    Ok(id.translate()?.to_bytes().to_vec())
}

/// Joins the ranks that meet through the bytes of an id, or at a "host:port".
pub fn join(
    meeting: &Bound<PyAny>,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> PyResult<Communicator> {
    join_at(
        meeting.py(),
        meeting_of(meeting)?,
        rank,
        size,
        &settings.config()?,
    )
}

/// Joins the ranks that a launcher started, or makes the only rank.
pub fn join_launched(py: Python, settings: &Settings) -> PyResult<Communicator> {
    let config = settings.config()?;
    let join = |cancel: &_| Communicator::from_launcher_or_cancel(&config, cancel);
    detached(py, || cancellable(|| false, join))
}

/// Joins a job that is running, as a newcomer.
pub fn join_running(
    meeting: &Bound<PyAny>,
    rank: Option<usize>,
    settings: &Settings,
) -> PyResult<Communicator> {
    let py = meeting.py();
    let meeting = meeting_of(meeting)?;
    let config = settings.config()?;
    let join = |cancel: &_| Communicator::join_running_or_cancel(meeting, rank, &config, cancel);
    detached(py, || cancellable(|| false, join))
}

pub fn join_at(
    py: Python,
    meeting: Meeting,
    rank: usize,
    size: usize,
    config: &Config,
) -> PyResult<Communicator> {
    detached(py, || {
        cancellable(
            || false,
            |cancel| Communicator::join_or_cancel(meeting, rank, size, config, cancel),
        )
    })
}

fn meeting_of(meeting: &Bound<PyAny>) -> PyResult<Meeting> {
    if let Ok(address) = meeting.cast::<PyString>() {
        return Ok(address.to_str()?.trim().into());
    }
    let bytes = meeting.cast::<PyBytes>().ok();
    match bytes.and_then(|bytes| bytes.as_bytes().try_into().ok()) {
        Some(id) => Ok(UniqueId::from_bytes(id).into()),
        None => Err(refusal(
            "`meeting` is the 128 bytes of a `unique_id()`, or a \"host:port\"",
        )),
    }
}
