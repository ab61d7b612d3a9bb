//! The error type of the command.

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why the command stops, and with what status.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: String,
    /// The library's error, if that is what it is.
    cause: Option<Box<ringfold::Error>>,
}

impl Failure {
    pub fn with_status(status: u8, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            cause: None,
        }
    }

    pub fn new(message: impl ToString) -> Self {
        Self::with_status(1, message)
    }

    /// The arguments make no sense together.
    pub fn usage(message: impl ToString) -> Self {
        Self::with_status(2, message)
    }

    /// For `map_err`: an error, with what we were trying to do.
    pub fn doing<E: std::fmt::Display>(doing: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format!("could not {doing}: {error}"))
    }

    /// For callers in Rust, who match on the library's errors.
    pub fn into_error(self) -> ringfold::Error {
        match self.cause {
            Some(cause) => *cause,
            None => ringfold::Error::Invalid(self.message),
        }
    }
}

impl From<ringfold::Error> for Failure {
    fn from(error: ringfold::Error) -> Self {
        let mut failure = Self::new(&error);
        failure.cause = Some(error.into());
        failure
    }
}
