//! The driver's error codes.

use std::ffi::CStr;
use std::fmt::Display;

pub type Result<T = ()> = std::result::Result<T, Status>;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Status { $($variant = $code),* }

        /// The name that cuda.h gives to `code`.
        pub fn name(code: u32) -> Option<&'static CStr> {
            match code {
                0 => Some(c"CUDA_SUCCESS"),
                $($code => Some($name),)*
                _ => None,
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    Deinitialized = 4, c"CUDA_ERROR_DEINITIALIZED";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND";
    NotReady = 600, c"CUDA_ERROR_NOT_READY";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT";
    PeerAccessAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED";
    PeerAccessNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED";
    AlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED";
    NotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED";
    NotPermitted = 800, c"CUDA_ERROR_NOT_PERMITTED";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    CaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE";
    CaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED";
    CaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN";
}

impl Status {
    /// Prints the reason, which a `CUresult` has no room for.
    pub fn because(self, reason: impl Display) -> Self {
        eprintln!("stand-in: {self:?}: {reason}");
        self
    }
}

/// Fails with `status`, and prints why, unless the condition holds.
macro_rules! require {
    ($condition:expr, $status:ident, $($reason:tt)*) => {
        if !$condition {
            return Err($crate::status::Status::$status.because(format_args!($($reason)*)));
        }
    };
}
pub(crate) use require;

/// An error in running work, with its reason. It is printed only once it is known where it arose.
pub struct Fault(pub Status, pub String);

impl From<Fault> for Status {
    fn from(Fault(status, reason): Fault) -> Self {
        status.because(reason)
    }
}
