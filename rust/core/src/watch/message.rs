//! What ranks tell each other. Both ends run the same version of rsccl, so the layout is free.

use super::audit::{CallLog, Channel, Summary};
use super::{Activity, Candidate, JobStatus, NumberedCall, Report, Silence, Stack, Transfers};
use crate::{Error, Rank};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A rank that came after its child tells it to ask.
    Invite(Candidate),
    /// A rank asks its parent to take it in.
    JoinRequest(Candidate),
    JoinAccepted,
    /// Goes up the tree.
    PeerInfo(Vec<(Rank, Vec<u8>)>),
    /// Goes up the tree, once for the sender and all below it.
    DoneWithStore,
    /// Goes down the tree.
    Formed(GroupInfo),
    /// Goes up the tree: somebody below has waited this long, and will wait no more.
    TimeUp(Duration),
    RollCall(Candidate),
    Present(Vec<Rank>),

    /// Asks a process, whatever its groups, whether it has come to an attempt to form one.
    Probe {
        attempt: AttemptId,
        to: Rank,
    },
    ProbeReply(bool),
    /// Tells a process that an attempt has failed. It keeps that for a rank that comes late.
    Abandoned(AttemptId, Error),

    /// Opens a link, or answers that.
    Hello,
    Failed(Error),
    /// The last message on a link.
    Departure(Departure),
    Departed(Vec<Departure>),
    /// Ranks that were found gone, though no departure of theirs has been heard of.
    Absent(Vec<Rank>),
    /// Ranks whose links ended without a departure notice.
    Died(Vec<Rank>),
    /// The sender's latest call, kept in case it can never answer again.
    Progress(NumberedCall),
    /// On its way between two ranks that need not have a link.
    Routed(Box<Packet>),
    Blob(Blob),
    /// With its origin, and its number there.
    Broadcast(Rank, u64, Blob),
    Calls(Channel, CallLog),
    /// Asks for the calls not yet sent. The answer comes behind them, with the same number.
    ShowCalls(u64),
    CallsShown(u64),
    /// Asks to be told once the `2^range` ranks from the receiver on have compared that many.
    Vouch {
        range: u32,
        collectives: u64,
    },
    Vouched {
        range: u32,
        collectives: u64,
    },
    /// With the call that is asked about, if that is known.
    Inquire(Round, Option<NumberedCall>),
    Answer(Round, Rank, Box<Status>),
    Silent(Round, Vec<(Rank, Silence, Option<NumberedCall>)>),
    /// The end of an inquiry that did not fail the group.
    Finding(Round, Option<String>),
    /// Some rank has warned of a stall.
    Stalled,

    /// Somebody wants to know what every rank is doing.
    Survey(SurveyId),
    Report(SurveyId, Rank, Box<Report>),
    NoReport(SurveyId, Vec<(Rank, Silence, Option<NumberedCall>)>),
}

/// Names one attempt to form a group without a store. All its ranks can work it out.
pub type AttemptId = u128;

/// What rank 0 hands out once it has every rank's peer info.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupInfo {
    pub id: u128,
    pub secret: [u8; 32],
    pub peers: Arc<[Vec<u8>]>,
}

/// What goes through a [`SideChannel`](crate::SideChannel).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub key: String,
    pub bytes: Vec<u8>,
}

/// A message on its way between two ranks that have no link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Packet {
    pub(super) from: Rank,
    pub(super) to: Rank,
    /// Chooses the route.
    pub(super) attempt: u32,
    /// The message's place in its stream. Without a message, how many have arrived.
    pub(super) number: u64,
    pub(super) message: Option<Message>,
}

/// Everything that a rank did before it left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub rank: Rank,
    pub activity: Activity,
    pub transfers: Vec<(Option<Rank>, Transfers)>,
    pub summary: Summary,
    /// The failure of another group that came just before.
    pub reason: Option<String>,
}

/// Names an inquiry. Of two that meet, the greater goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    pub number: u64,
    /// Whether it will end in the group's failure.
    pub fatal: bool,
    pub origin: std::cmp::Reverse<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SurveyId {
    pub origin: Rank,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub activity: Activity,
    /// Whether its own transport has given up too.
    pub stalled: bool,
    pub elsewhere: Option<Elsewhere>,
    pub stack: Stack,
}

/// What a rank's process is doing in its other groups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Elsewhere {
    /// `cause` is that group's own finding, once it has one.
    Waiting {
        group: String,
        call: String,
        age: Duration,
        cause: Option<String>,
    },
    Failed(String),
    Active {
        group: String,
        call: String,
        age: Duration,
    },
}

/// How a link ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Loss {
    /// The rank's process is no more.
    Closed,
    /// The rank is not in the group now. Nothing says how it went.
    Absent,
    /// The network failed.
    Broken(String),
}

/// What the protocol asks of whoever runs it.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Opens a link first if there is none. Messages to one rank arrive in order.
    Send(Rank, Message),
    Close(Rank),
    /// A blob has come from that rank.
    Deliver(Rank, Blob),
    /// The comparison of that number has found no difference.
    Compared(u64),
    Warn(String),
    /// Why the group is waiting, for other groups that wait on this one.
    Explain(String),
    /// Some rank has warned of a stall, so this rank's record of calls is wanted.
    WriteTrace,
    Fail(Error),
    /// The end of a survey that began here.
    Status(Box<JobStatus>),
}
