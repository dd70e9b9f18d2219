//! Messages that a rank acts on whatever its program is doing.

use crate::channel::GroupContext;
use rsccl_core::{Error, Rank, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// One rank's side of a protocol.
pub trait Protocol: Send + Sync + Sized + 'static {
    type Notice: Serialize + DeserializeOwned + Clone + Send;
    const KEY: &str;

    fn group(&self) -> &Arc<GroupContext>;

    /// Takes note, and says whether there is more to do. It runs on the control thread, so it must
    /// neither block nor send.
    fn hear(&self, from: Rank, notice: &Self::Notice) -> bool;

    /// Does the rest, on a thread of its own. An error fails the group.
    fn serve(&self, from: Rank, notice: Self::Notice) -> Result<()>;

    /// To one rank, or else to all, this one too.
    fn send(&self, to: Option<Rank>, notice: Self::Notice) -> Result<()> {
        let GroupContext { rank, side_channel, .. } = &**self.group();
        let bytes =
            postcard::to_stdvec(&notice).map_err(|error| Error::system("encoding", error))?;
        if to.is_none() {
            side_channel.broadcast(Self::KEY, &bytes)?;
        }
        side_channel.send(to.unwrap_or(*rank), Self::KEY, &bytes)
    }

    /// Starts to take notices, for as long as the result lives.
    fn start(self) -> Arc<Self> {
        let protocol = Arc::new(self);
        let weak = Arc::downgrade(&protocol);
        let listener = move |from, bytes: &[u8]| {
            if let (Some(protocol), Ok(notice)) = (weak.upgrade(), postcard::from_bytes(bytes))
                && protocol.hear(from, &notice)
            {
                serve_apart(protocol, from, notice);
            }
        };
        protocol.group().side_channel.listen(Self::KEY, Box::new(listener));
        protocol
    }
}

fn serve_apart<P: Protocol>(protocol: Arc<P>, from: Rank, notice: P::Notice) {
    let group = protocol.group().clone();
    let serve = move || {
        if let Err(error) = protocol.serve(from, notice) {
            protocol.group().report(error);
        }
    };
    // Whoever asked will time out, and name this rank.
    if let Err(error) = rsccl_os::thread::spawn("notice", serve, move |it| drop(group.report(it))) {
        tracing::error!("{error}");
    }
}
