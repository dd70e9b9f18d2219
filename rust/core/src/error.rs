use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// A value, or the [`Error`] that the user reads.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that branch on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The call was refused before anything was sent. The group is still usable.
    InvalidArgument,
    /// The request is sound, but rsccl or this machine cannot serve it. The group is still usable.
    Unsupported,
    /// Ranks disagree about a call.
    Mismatch,
    /// A call did not finish in time.
    Timeout,
    /// A rank died, left or cannot be reached.
    PeerLost,
    /// The group was aborted or destroyed.
    Aborted,
    /// The caller's [`Interrupt`](crate::Interrupt) fired.
    Interrupted,
    /// The rendezvous store failed.
    Store,
    /// The operating system, CUDA or NCCL failed.
    System,
}

/// A failure with the sentence that the user reads. It travels between ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// The sentence.
    pub message: String,
}

impl Error {
    /// An error of any kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// An [`InvalidArgument`](ErrorKind::InvalidArgument).
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// An [`Unsupported`](ErrorKind::Unsupported) request.
    pub fn unsupported(message: impl Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// A failure of the platform while doing `action`.
    pub fn system(action: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::System, format_args!("{action}: {cause}"))
    }

    /// A wait that was [`Interrupted`](ErrorKind::Interrupted).
    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "the wait was interrupted")
    }
}
