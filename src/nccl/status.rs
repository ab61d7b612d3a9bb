//! Result codes, and the message behind the last one.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringfold::Error;

/// `ncclResult_t`. It only ever goes out, so it can be an enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

/// Why a call failed. It is boxed so that success is returned in registers.
#[derive(Clone, Debug)]
pub struct Failure(Box<(Code, String)>);

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self(Box::new((code, message.to_string())))
    }

    pub fn argument(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn usage(message: impl ToString) -> Self {
        Self::new(Code::InvalidUsage, message)
    }

    /// Makes it this thread's last error.
    #[cold]
    pub fn record(&self, call: &str) -> Code {
        let (code, message) = &*self.0;
        let text = CString::new(format!("{call}: {message}").replace('\0', "")).unwrap_or_default();
        // At exit a thread's storage may be gone before the program's last call.
        let _ = LAST_ERROR.try_with(|last| {
            if *last.borrow() != text {
                crate::nccl::settings::log::start();
                tracing::warn!("{call}: {message}");
                last.replace(text);
            }
        });
        *code
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) | Error::Length { .. } => Code::InvalidArgument,
            Error::Mismatch { .. } | Error::Disagreement { .. } | Error::Failed { .. } => {
                Code::InvalidUsage
            }
            // `ncclTimeout` is newer than the version that we report, and older clients cannot hold it.
            Error::Lost { .. } | Error::Aborted { .. } | Error::Timeout { .. } => Code::RemoteError,
            Error::Damaged { .. } | Error::Disconnected { .. } => Code::RemoteError,
            Error::Join(_) | Error::System(_) => Code::SystemError,
            Error::Cuda(_) => Code::UnhandledCudaError,
            _ => Code::InternalError,
        };
        Self::new(code, error)
    }
}

/// How far a call that did not fail has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    #[default]
    Done,
    Pending,
}

impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::Done
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub fn answer<T: Into<Progress>>(call: &str, body: impl FnOnce() -> Outcome<T>) -> Code {
    let body = AssertUnwindSafe(|| match body().map(T::into) {
        Ok(Progress::Done) => Code::Success,
        Ok(Progress::Pending) => Code::InProgress,
        Err(failure) => failure.record(call),
    });
    catch_unwind(body).unwrap_or_else(|panic| {
        let cause = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref().copied());
        let message = format!("a bug in Ringfold: {}", cause.unwrap_or("it panicked"));
        Failure::new(Code::InternalError, message).record(call)
    })
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The text lasts until this thread's next error.
pub fn last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_ptr());
    text.unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(
            answer::<()>("ncclSome", || panic!("out of {}", "luck")),
            Code::InternalError
        );
        assert_eq!(
            LAST_ERROR.take().as_c_str(),
            c"ncclSome: a bug in Ringfold: out of luck"
        );
    }
}
