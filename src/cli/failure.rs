//! The error type of the command.

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why the command stops, and with what status.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            status: 1,
            message: message.into(),
        }
    }

    /// The arguments make no sense together.
    pub fn usage(message: impl Into<String>) -> Self {
        Self {
            status: 2,
            message: message.into(),
        }
    }

    /// For `map_err`: an error, with what we were trying to do.
    pub fn doing<E: std::fmt::Display>(doing: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format!("could not {doing}: {error}"))
    }
}

impl From<ringfold::Error> for Failure {
    fn from(error: ringfold::Error) -> Self {
        Self::new(error.to_string())
    }
}
