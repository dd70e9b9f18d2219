//! Makes a channel's link. NCCL blocks until every rank has come, with no way to give up, so this
//! runs on a thread of its own that callers can stop waiting for.

use crate::channel::{Channel, Line, Link};
use crate::exchange::Exchange;
use crate::peer::{Mailboxes, Neighbours};
use crate::platform::{Comm, Step};
use rsccl_core::{Error, MOST_PEERS, Result};
use rsccl_nccl_sys::UniqueId;
use std::sync::Arc;

/// Connects `channel` to those that its peers made under the same key.
pub fn spawn(channel: Arc<Channel>) -> Result<()> {
    let run = move || {
        if let Err(error) = connect(&channel)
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

fn connect(channel: &Channel) -> Result<()> {
    let (seat, group) = (channel.seat, &channel.group);
    let _entered = seat.device.enter_in_background()?;
    let keep_waiting = &|| if is_closed(channel) { Err(channel.closed()) } else { Ok(()) };
    let exchange = Exchange { seat, store: &*group.store, key: channel.key.clone(), keep_waiting };

    let is_local = |rank: usize| group.hosts[rank] == group.hosts[group.rank];
    let on_one_host = channel.peer.map_or_else(|| (0..group.size).all(is_local), is_local);
    if on_one_host && seat.size <= MOST_PEERS {
        let neighbours = Neighbours::meet(&exchange, channel.peer.is_none())?;
        if channel.neighbours.get_or_init(|| neighbours).need_mailboxes {
            let link = Link::Mailboxes(Mailboxes::share(&exchange, channel.peer.is_some())?.into());
            *channel.link.write() = Some(link.clone());
            return channel.open(link).map(drop);
        }
    }

    let nccl = seat.device.nccl;
    let comm = nccl.connect(share_id(&exchange)?, seat.rank, seat.size, &group.config.nccl)?;
    let warmed_up = {
        let _warming_up = channel.warming_up.lock();
        *channel.link.write() = Some(Link::Nccl(comm));
        warm_up(channel, comm)
    };
    if let Err(error) = warmed_up {
        let ours = channel.link.write().take();
        return ours.map_or(Ok(()), |_| nccl.abort(comm)).and(Err(error));
    }
    channel.open(Link::Nccl(comm))?.map_or(Ok(()), |_unwanted| nccl.abort(comm))
}

fn share_id(exchange: &Exchange) -> Result<UniqueId> {
    if exchange.seat.rank == 0 {
        let id = exchange.seat.device.nccl.unique_id()?;
        return exchange.publish("id", &id.0.to_vec()).map(|()| id);
    }
    let malformed = |_| Error::system("reading NCCL's id", "it has the wrong length");
    exchange.fetch::<Vec<u8>>("id", 0)?.try_into().map(UniqueId).map_err(malformed)
}

/// NCCL connects each direction of a pair on first use, and blocks until the peer does the same.
fn warm_up(channel: &Channel, comm: Comm) -> Result<()> {
    let seat = channel.seat;
    if channel.peer.is_none() || seat.size == 1 {
        return Ok(());
    }
    let (from, peer) = (seat.device.spare_word()?, 1 - seat.rank);
    let steps = [Step::Send { from, bytes: 1, peer }, Step::Recv { to: from + 1, bytes: 1, peer }];
    seat.device.nccl.launch(comm, channel.stream.get(), &steps)
}
