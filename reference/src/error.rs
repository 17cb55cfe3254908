use std::fmt;

/// Input that an operation refuses. The message names the field and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

/// The result of anything that may refuse its input.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[doc(hidden)]
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            $crate::error::refuse!($($message)*);
        }
    };
}

pub(crate) use {refuse, require};
