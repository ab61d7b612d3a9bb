//! Errors that come from outside the library: from the operating system, and from CUDA.

use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A refusal by the operating system. Its [source](std::error::Error::source) is the system's own error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SystemError {
    message: String,
    /// Error numbers differ between systems, so other ranks get only the message.
    #[serde(skip)]
    source: Option<Arc<io::Error>>,
    pub(super) failed_rank: Option<usize>,
}

impl SystemError {
    /// An error that says what the library was trying to do, and what the system answered.
    pub fn new(doing: &str, source: io::Error) -> Self {
        Self {
            message: format!("could not {doing}: {source}"),
            source: Some(Arc::new(source)),
            failed_rank: None,
        }
    }

    /// The system's own error, if it occurred in this process.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.source.as_deref()
    }

    /// The rank on which it occurred, if it ended the communicator.
    pub fn failed_rank(&self) -> Option<usize> {
        self.failed_rank
    }
}

impl<T: Into<String>> From<T> for SystemError {
    fn from(message: T) -> Self {
        Self {
            message: message.into(),
            source: None,
            failed_rank: None,
        }
    }
}

impl PartialEq for SystemError {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message && self.failed_rank == other.failed_rank
    }
}

impl Eq for SystemError {}

impl fmt::Display for SystemError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_message(f, self.failed_rank, &self.message)
    }
}

impl std::error::Error for SystemError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.io_error()?)
    }
}

/// Which part of CUDA is missing or has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CudaErrorKind {
    /// There is no GPU to use: no driver is installed, it finds no device, or the build has no CUDA support.
    NoGpu,
    /// The driver is too old, or one of its calls failed.
    Driver,
    /// NVRTC is missing, or could not compile a kernel.
    Compiler,
}

/// A failure of the CUDA driver or of NVRTC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaError {
    kind: CudaErrorKind,
    code: Option<u32>,
    pub(super) message: String,
    pub(super) failed_rank: Option<usize>,
}

impl CudaError {
    /// `code` is the `CUresult` or the `nvrtcResult`, if a call returned one.
    pub fn new(kind: CudaErrorKind, code: Option<u32>, message: impl Into<String>) -> Self {
        Self {
            kind,
            code,
            message: message.into(),
            failed_rank: None,
        }
    }

    /// Which part of CUDA is missing or has failed.
    pub fn kind(&self) -> CudaErrorKind {
        self.kind
    }

    /// The driver's `CUresult`, or NVRTC's `nvrtcResult` for [`CudaErrorKind::Compiler`].
    pub fn code(&self) -> Option<u32> {
        self.code
    }

    /// The rank on which it occurred, if it ended the communicator.
    pub fn failed_rank(&self) -> Option<usize> {
        self.failed_rank
    }
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_message(f, self.failed_rank, &self.message)
    }
}

impl std::error::Error for CudaError {}

/// Every rank gets the error that ends a communicator, so its message names the rank that it came from.
fn write_message(f: &mut fmt::Formatter<'_>, rank: Option<usize>, message: &str) -> fmt::Result {
    match rank {
        Some(rank) => write!(f, "on rank {rank}: {message}"),
        None => f.write_str(message),
    }
}
