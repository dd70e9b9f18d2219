//! The control plane's protocol: how ranks meet, notice faults and agree on whom to blame.
//!
//! [`Rendezvous`] and then [`Watch`] take messages and the time, and give back [`Action`]s.

mod audit;
mod blame;
mod departures;
mod inquiry;
mod journal;
mod message;
mod naming;
mod overlay;
mod rendezvous;
mod sentry;
#[cfg(test)]
mod tests;

pub use audit::Check;
pub use blame::STUCK_AFTER;
pub use journal::{
    Activity, Aged, Call, Entry, Journal, Now, SharedJournal, Stamp, Ticket, Transfers,
};
pub use message::{Action, Assembly, Elsewhere, Loss, Message, Round, Silence, Status};
pub use naming::Naming;
pub use rendezvous::Rendezvous;
pub use sentry::{FINDING_LASTS, Surroundings, TICK, Watch};
