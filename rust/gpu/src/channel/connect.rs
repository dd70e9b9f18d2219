//! Makes a channel's links. NCCL blocks until every rank has come, with no way to give up, so this
//! runs on a thread of its own that callers can stop waiting for.

use super::context::Config;
use super::state::{Channel, Connection, Origin};
use super::teardown;
use crate::algo::Selector;
use crate::bootstrap::{LinkKind, Topology};
use crate::link::{Links, NcclLink, PeerLink, tcp};
use rsccl_core::Result;
use std::sync::Arc;

/// Connects `channel` to those that its peers made under the same key.
pub fn spawn(channel: Arc<Channel>, origin: Origin) -> Result<()> {
    teardown::enrol(&channel);
    let group = channel.group.clone();
    let run = move || {
        if let Err(error) = connect(&channel, &origin)
            && !is_closed(&channel)
        {
            channel.group.report(error);
        }
    };
    rsccl_os::thread::spawn("connect", run, move |error| drop(group.report(error))).map(drop)
}

fn is_closed(channel: &Channel) -> bool {
    channel.group.failure.get().is_some()
        || matches!(*channel.connection.lock(), Connection::Closed)
}

fn connect(channel: &Channel, origin: &Origin) -> Result<()> {
    let (member, group) = (channel.member, &channel.group);
    let _entered = member.device.enter_in_background()?;
    let keep_waiting = &|| if is_closed(channel) { Err(channel.closed()) } else { Ok(()) };
    let bootstrap = channel.bootstrap("links", keep_waiting);

    let pair = channel.peer.map(|peer| [group.hosts[group.rank], group.hosts[peer]]);
    let hosts = pair.as_ref().map_or(&group.hosts[..], |pair| &pair[..member.size]);
    let Config { deterministic, paths, .. } = group.config;
    let topology = Topology::discover(
        &bootstrap,
        hosts,
        group.devices.ranks_on_host(),
        paths,
        tcp::job::load_kernels,
    )?;
    let topology = channel.topology.get_or_init(|| topology);
    if pair.is_none() {
        tracing::debug!("CUDA tensors move over {topology}");
        if topology.host.as_deref().unwrap_or(topology).uses(LinkKind::Mailboxes) {
            teardown::await_frees(channel);
            keep_waiting()?;
        }
    }
    let selector = Selector::agree(&bootstrap, topology, deterministic, paths.local)?;
    let selector = channel.selector.get_or_init(|| selector);

    let config = &group.config.nccl;
    let links = Links::connect(&bootstrap, topology, config, &|| match origin {
        Origin::Split { parent, color } => {
            parent.with_comm(|parent| NcclLink::split(member, parent, *color, config))
        }
        Origin::Call | Origin::Request => NcclLink::connect(&bootstrap, config),
    })?;
    *channel.peer_link.write() = match links.peer_link() {
        Some(link) => Some(Ok(link)),
        // Not all ranks take part in a send, so it cannot be the call that makes the link.
        None if selector.sends_over_peer_link() => {
            Some(PeerLink::share(&bootstrap, topology.local()?, selector.memory)?.map(Arc::new))
        }
        None => None,
    };
    let abort = |unwanted: Option<Links>| unwanted.map_or(Ok(()), |it| it.each(|it| it.abort()));
    let warmed_up = {
        let _warming_up = channel.warming_up.lock();
        *channel.links.write() = Some(links.clone());
        match pair.is_some() && member.size > 1 {
            true => links.outermost().warm_up(channel.stream.get(), &[1 - member.rank]),
            false => Ok(()),
        }
    };
    if let Err(error) = warmed_up {
        let ours = channel.links.write().take();
        return abort(ours).and(Err(error));
    }
    abort(channel.open(links))
}
