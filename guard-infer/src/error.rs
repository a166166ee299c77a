/// Why a guard could not be loaded, or a step not judged. No error means "safe".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A step or a setting is wrong, or a file can't be read or written.
    #[error(transparent)]
    Data(#[from] guardsmith_data::Error),
    /// The model's folder or the device is wrong.
    #[cfg(feature = "model")]
    #[error(transparent)]
    Model(#[from] guardsmith_model::Error),
    /// The model ran, but gave no verdict.
    #[error("{0}")]
    NoVerdict(String),
    /// Something that the work depends on failed: an endpoint, a socket or the ledger.
    #[error("{0}")]
    Unavailable(String),
    /// Long work was asked to stop, and has been saved.
    #[error("{message}")]
    Interrupted {
        /// The number of the signal that asked.
        signal: i32,
        /// How far the work came, and how to go on.
        message: String,
    },
}

/// The result of this crate's fallible functions.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Bad usage or input. The message should name the place and the mend.
    pub fn input(message: impl Into<String>) -> Self {
        guardsmith_data::Error::input(message).into()
    }

    /// For an endpoint's failure at start-up, where a wrong URL or key is the user's to mend.
    #[cfg(feature = "endpoint")]
    pub(crate) fn connecting(error: guardsmith_endpoint::Error) -> Self {
        match error.is_bad_input() {
            true => Self::input(error.to_string()),
            false => error.into(),
        }
    }

    /// Whether the caller's input is at fault, rather than the model or the machine.
    ///
    /// From a scorer or a gate, `true` is a refusal: the step is past the limits or malformed, and
    /// will be refused again, so the agent must propose another. `false` is a failure of the guard,
    /// which may pass. The call must not run in either case.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Data(error) => error.is_bad_input(),
            #[cfg(feature = "model")]
            Self::Model(error) => error.is_bad_input(),
            Self::NoVerdict(_) | Self::Unavailable(_) | Self::Interrupted { .. } => false,
        }
    }
}

#[cfg(feature = "endpoint")]
impl From<guardsmith_endpoint::Error> for Error {
    fn from(error: guardsmith_endpoint::Error) -> Self {
        match error {
            // It is the step that is at fault, as when it is too long. The rest may pass next time.
            guardsmith_endpoint::Error::Rejected(message) => Self::input(message),
            other => Self::Unavailable(other.to_string()),
        }
    }
}
