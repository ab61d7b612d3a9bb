//! The library's errors as the exceptions of `ringfold._errors`.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfold::Error as Cause;

pyo3::import_exception!(ringfold._errors, Error);
pyo3::import_exception!(ringfold._errors, ArgumentError);
pyo3::import_exception!(ringfold._errors, MismatchError);
pyo3::import_exception!(ringfold._errors, RankLost);
pyo3::import_exception!(ringfold._errors, RankTimeout);
pyo3::import_exception!(ringfold._errors, Aborted);
pyo3::import_exception!(ringfold._errors, Cancelled);
pyo3::import_exception!(ringfold._errors, Unreceived);

/// When each mismatch last became an exception, by its message, so that closing does not raise it again.
static REPORTED: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

/// Whether this is an error that only closing can raise, for a communicator that was made at `joined`. An earlier
/// communicator may have had a mismatch with the same message.
pub fn is_unreported(cause: &Cause, joined: Instant) -> bool {
    if cause.is_mismatch() {
        let raised = REPORTED.lock().get(&cause.to_string()).copied();
        return raised.is_none_or(|raised| raised < joined);
    }
    matches!(cause, Cause::Unreceived { .. })
}

pub trait Translate<T> {
    fn translate(self) -> PyResult<T>;
}

impl<T> Translate<T> for ringfold::Result<T> {
    #[inline]
    fn translate(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

#[cold]
pub fn exception(cause: Cause) -> PyErr {
    let message = cause.to_string();
    match cause {
        Cause::Invalid(_) | Cause::Length { .. } => refusal(message),
        _ if cause.is_mismatch() => {
            REPORTED.lock().insert(message.clone(), Instant::now());
            MismatchError::new_err(message)
        }
        Cause::Lost { rank, .. } => RankLost::new_err((message, rank)),
        Cause::Timeout { rank, .. } => RankTimeout::new_err((message, rank)),
        Cause::Aborted { rank } => Aborted::new_err((message, rank)),
        Cause::Cancelled => Cancelled::new_err(message),
        Cause::Unreceived { .. } => Unreceived::new_err(message),
        _ => Error::new_err(message),
    }
}

/// An argument makes no sense.
#[cold]
pub fn refusal(message: impl Into<String>) -> PyErr {
    ArgumentError::new_err(message.into())
}

/// A number of seconds, which may be infinite.
pub fn duration(seconds: f64) -> PyResult<std::time::Duration> {
    if seconds >= 0.0 {
        return Ok(
            std::time::Duration::try_from_secs_f64(seconds).unwrap_or(std::time::Duration::MAX)
        );
    }
    Err(refusal(format!(
        "a timeout of {seconds} is not a number of seconds"
    )))
}
