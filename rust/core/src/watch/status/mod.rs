//! What `rsccl status` shows: each rank's [`Report`], and all of them folded into a [`JobStatus`].

mod job;
mod lateness;
mod report;
mod screen;
mod waits;

pub(super) use job::Answers;
pub use job::JobStatus;
pub use report::{GroupView, Report};
