//! Makes a channel's communicator. NCCL blocks until every rank has come, with no way to give up,
//! so this runs on a thread of its own that callers can stop waiting for.

use crate::channel::{Channel, Line};
use crate::platform::Step;
use rsccl_core::{Error, Result};
use rsccl_nccl_sys::UniqueId;
use std::sync::Arc;
use std::time::Duration;

const LONGEST_STORE_POLL: Duration = Duration::from_millis(50);

/// Connects `channel` to those that its peers made under the same `key`.
pub fn spawn(channel: Arc<Channel>, key: String) -> Result<()> {
    let run = move || {
        if let Err(error) = connect(&channel, &key)
            && !is_closed(&channel)
        {
            channel.group.report(error);
        }
    };
    let spawned = std::thread::Builder::new().name("rsccl-connect".into()).spawn(run);
    spawned.map(drop).map_err(|error| Error::system("starting a thread", error))
}

fn is_closed(channel: &Channel) -> bool {
    channel.group.failure.get().is_some() || matches!(*channel.line.lock(), Line::Closed)
}

fn connect(channel: &Channel, key: &str) -> Result<()> {
    let (seat, group) = (channel.seat, &channel.group);
    let nccl = seat.device.nccl;
    let _entered = seat.device.enter_in_background()?;
    let Some(id) = share_id(channel, key)? else { return Ok(()) };
    let comm = nccl.connect(id, seat.rank, seat.size, &group.config.nccl)?;
    *channel.comm.write() = Some(comm);

    let mut warmed = Ok(());
    if channel.peer.is_some() && seat.size == 2 {
        // NCCL connects each direction on first use, and blocks until the peer does the same.
        let (from, peer) = (seat.device.spare_word()?, 1 - seat.rank);
        let steps =
            [Step::Send { from, bytes: 1, peer }, Step::Recv { to: from + 1, bytes: 1, peer }];
        warmed = nccl.launch(comm, channel.stream.get(), &steps);
    }
    if let Err(error) = warmed {
        channel.comm.write().take();
        return nccl.abort(comm).and(Err(error));
    }
    channel.open(comm)?.map_or(Ok(()), |unwanted| nccl.abort(unwanted))
}

/// The communicator's unique id, or `None` if the channel closed first.
fn share_id(channel: &Channel, key: &str) -> Result<Option<UniqueId>> {
    let store = &channel.group.store;
    if channel.seat.rank == 0 {
        let id = channel.seat.device.nccl.unique_id()?;
        if channel.seat.size > 1 {
            store.set(key, &id.0)?;
        }
        return Ok(Some(id));
    }
    let mut pause = Duration::from_millis(1);
    while !is_closed(channel) {
        if let Some(bytes) = store.get(key)? {
            let malformed = |_| Error::system("reading NCCL's id", "it has the wrong length");
            return bytes.try_into().map(|id| Some(UniqueId(id))).map_err(malformed);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_STORE_POLL);
    }
    Ok(None)
}
