//! The control plane's protocol: how ranks meet, notice faults and agree on whom to blame.
//!
//! [`Rendezvous`] and then [`HealthMonitor`] take messages and the time, and give back [`Action`]s.

mod agreement;
mod attendance;
mod audit;
mod blame;
mod call;
mod candidate;
mod deaths;
mod departures;
mod environment;
mod inquiry;
mod journal;
mod message;
mod monitor;
mod naming;
mod overlay;
mod rendezvous;
mod router;
mod silence;
mod stack;
mod status;
mod survey;
#[cfg(test)]
mod tests;

pub use agreement::{Peers, Scope};
pub use attendance::Attendance;
pub use audit::Check;
pub use blame::late_ranks;
pub use call::NumberedCall;
pub use candidate::Candidate;
pub use environment::Environment;
pub use journal::{
    Activity, Aged, Entry, Journal, Now, STUCK_AFTER, SharedJournal, Ticket, Timestamp, Transfers,
};
pub use message::{Action, AttemptId, Blob, Elsewhere, GroupInfo, Loss, Message, Round, Status};
pub use monitor::{FINDING_LASTS, HealthMonitor, TICK};
pub use naming::Naming;
pub use rendezvous::{Rendezvous, StoreRequest};
pub use silence::Silence;
pub use stack::{Frame, RawThread, Stack};
pub use status::{GroupView, JobStatus, Report};
