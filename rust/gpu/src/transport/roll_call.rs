//! Makes the group's communicator for a batch of sends and receives that is its first call.
//!
//! That takes every rank, also those with no part in the batch, who may never use a GPU. So rank 0
//! first asks who can, and NCCL is called only if all have promised to come.

use super::channels::Channels;
use super::notices::Protocol;
use super::submission::Submission;
use crate::bootstrap::PeerInfo;
use crate::channel::{GroupContext, Origin};
use crate::device::poll_for;
use parking_lot::Mutex;
use rsccl_core::{Op, Rank, Result};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

/// How long the first batch waits for the verdict. The stand-in's ranks come at once or never.
const GRACE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 5 });
/// How long a rank that is leaving waits to hear whether its promise is needed, and to keep it.
const LAST_VERDICT: Duration = Duration::from_secs(1);
const LAST_CONNECTION: Duration = Duration::from_secs(120);

#[derive(Clone, Serialize, Deserialize)]
pub enum Notice {
    /// To rank 0: a batch needs the communicator.
    Wanted,
    /// From rank 0: answer once you know your GPU.
    Call,
    /// To rank 0: I will connect on this GPU.
    Present(PeerInfo),
    /// To rank 0: I am leaving.
    Absent,
    /// From rank 0: whether all connect.
    Verdict(bool),
}

#[derive(Default)]
struct State {
    has_asked: bool,
    /// The GPU on which this rank has promised to connect.
    promised: Option<i32>,
    verdict: Option<bool>,
    tally: Tally,
}

/// Rank 0's.
#[derive(Default)]
struct Tally {
    has_called: bool,
    present: usize,
    /// The GPUs that NCCL would not let a second rank use.
    taken: HashSet<(u128, String)>,
    verdict: Option<bool>,
}

pub struct RollCall {
    channels: Arc<Channels>,
    state: Mutex<State>,
}

impl RollCall {
    pub fn new(channels: Arc<Channels>) -> Arc<Self> {
        Self { channels, state: Mutex::default() }.start()
    }

    /// Whether the group has a communicator on the call's device. It makes one if all ranks can.
    pub fn has_communicator(&self, op: &Op, call: &Submission) -> Result<bool> {
        let open = || self.channels.find(call.device, None).filter(|it| !it.is_connecting());
        if open().is_none() {
            if !std::mem::replace(&mut self.state.lock().has_asked, true) {
                self.send(Some(0), Notice::Wanted)?;
                let is_clear = || self.state.lock().verdict.is_some() || open().is_some();
                self.channels.wait_a_while(GRACE, call, is_clear)?;
            }
            if self.device_to_connect() == Some(call.device) {
                let channel = self.channels.get(call.device, None)?;
                let is_open = || !channel.is_connecting();
                self.channels.wait_until(op, call.timeout, call.interrupt, is_open)?;
            }
        }
        Ok(open().is_some_and(|channel| channel.takes_batches()))
    }

    /// Takes this rank's promise back, or keeps it if others count on it already.
    pub fn leave(&self) {
        let is_open = || {
            let state = self.state.lock();
            (state.promised.is_some() || state.tally.has_called) && state.verdict.is_none()
        };
        if is_open() && self.send(Some(0), Notice::Absent).is_ok() {
            poll_for(LAST_VERDICT, || !is_open());
        }
        let channel =
            self.device_to_connect().map(|it| self.channels.add(it, None, Origin::Request));
        if let Some(Ok(channel)) = channel {
            poll_for(LAST_CONNECTION, || {
                !channel.is_connecting() || self.group().failure.get().is_some()
            });
        }
    }

    fn device_to_connect(&self) -> Option<i32> {
        let state = self.state.lock();
        state.promised.filter(|_| state.verdict == Some(true))
    }

    fn answer(&self) -> Result<()> {
        let Some(device) = self.channels.await_own_device() else { return Ok(()) };
        let info = device.enter_in_background().and_then(|_entered| PeerInfo::of(device, 0))?;
        self.state.lock().promised = Some(device.ordinal);
        // `leave` may have looked before the promise was noted.
        let is_leaving = self.channels.refuses_requests();
        self.send(Some(0), if is_leaving { Notice::Absent } else { Notice::Present(info) })
    }
}

impl Protocol for RollCall {
    type Notice = Notice;
    const KEY: &str = "gpu/roll-call";

    fn group(&self) -> &Arc<GroupContext> {
        &self.channels.group
    }

    fn hear(&self, _: Rank, notice: &Notice) -> bool {
        let State { verdict, tally, .. } = &mut *self.state.lock();
        match notice {
            Notice::Wanted => return !std::mem::replace(&mut tally.has_called, true),
            Notice::Call => return true,
            Notice::Verdict(all_connect) => return *verdict.insert(*all_connect),
            _ if tally.verdict.is_some() => return false,
            Notice::Absent => tally.verdict = Some(false),
            Notice::Present(PeerInfo { gpu, nccl_host, nccl_allows_sharing, .. }) => {
                tally.present += 1;
                // Under MPS, ranks that NCCL refuses get the peer link.
                if !nccl_allows_sharing
                    && !gpu.under_mps
                    && !tally.taken.insert((gpu.uuid, nccl_host.clone()))
                {
                    tally.verdict = Some(false);
                } else if tally.present == self.group().hosts.len() {
                    tally.verdict = Some(true);
                }
            }
        }
        tally.verdict.is_some()
    }

    fn serve(&self, _: Rank, notice: Notice) -> Result<()> {
        match notice {
            Notice::Wanted => self.send(None, Notice::Call),
            Notice::Call => self.answer(),
            Notice::Present(_) | Notice::Absent => {
                let all_connect = self.state.lock().tally.verdict == Some(true);
                self.send(None, Notice::Verdict(all_connect))
            }
            Notice::Verdict(_) => match self.device_to_connect() {
                Some(device) => self.channels.add(device, None, Origin::Request).map(drop),
                None => Ok(()),
            },
        }
    }
}
