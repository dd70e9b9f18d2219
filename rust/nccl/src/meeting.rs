//! How ranks that hold one id become a group. The process that made the id serves their store.

use crate::process::{self, stoppable};
use crate::real_peers;
use crate::unique_id::Id;
use parking_lot::Mutex;
use rsccl_engine::{Config, Error, ErrorKind, Group, Membership, Rank, Result, Store, TcpStore};
use rsccl_os::{PerProcess, descriptor, thread};
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The store was there before its id was, so one that does not answer is gone.
const STORE_LIMIT: Duration = Duration::from_secs(30);
const REAL_PEER: &str = "real peer";
const REAL_PEER_POLL: Duration = Duration::from_millis(200);

static HOST: PerProcess<Host> = PerProcess::new();

/// This process as the maker of ids.
#[derive(Default)]
struct Host {
    /// An id without its key, once the two ports are served.
    serving: Mutex<Option<Id>>,
    keys: Mutex<HashSet<u64>>,
}

pub fn new_id() -> Result<Id> {
    process::start()?;
    let (host, key) = (HOST.get(), u64::from_ne_bytes(rsccl_net::random()));
    let mut serving = host.serving.lock();
    let served = serving.map_or_else(|| serve(host), Ok)?;
    *serving = Some(served);
    host.keys.lock().insert(key);
    Ok(Id { key, ..served })
}

fn serve(host: &'static Host) -> Result<Id> {
    let ip = rsccl_net::local_address()?.ip;
    let ((store, store_at), (door, for_real_peers)) = (listen(ip)?, listen(ip)?);
    let served = Id { key: 0, for_real_peers, store_port: store_at.port() };
    TcpStore::serve(store)?;
    let report = move |key, sentence: &str| {
        tracing::error!("{sentence}");
        let store = open_store(Id { key, ..served }, STORE_LIMIT);
        let _ = store.and_then(|store| store.set(REAL_PEER, sentence.as_bytes()));
    };
    let is_known = |key| host.keys.lock().contains(&key);
    thread::spawn("real-peers", move || real_peers::serve(&door, is_known, report), drop)?;
    Ok(served)
}

fn listen(ip: IpAddr) -> Result<(TcpListener, SocketAddr)> {
    descriptor::open(|| TcpListener::bind((ip, 0)))
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)))
        .map_err(|cause| Error::system(format_args!("listening on {ip}"), cause))
}

fn open_store(id: Id, limit: Duration) -> Result<TcpStore> {
    let (address, prefix) = (id.store(), format!("{:016x}/", id.key));
    TcpStore::connect(&address.ip().to_string(), address.port(), &prefix, limit).map_err(|error| {
        Error::new(
            error.kind,
            format_args!("the process that made the unique id is gone, or out of reach: {error}"),
        )
    })
}

/// Returns once all ranks have called it, or `is_cancelled`. Messages call them by `global_ranks`.
pub fn join(
    id: Id,
    (rank, global_ranks): (Rank, Vec<Rank>),
    (config, timeout): (Config, Duration),
    is_cancelled: impl Fn() -> bool + Copy + 'static,
) -> Result<Group> {
    let store = Arc::new(stoppable(is_cancelled, || open_store(id, STORE_LIMIT.min(timeout)))?);
    let real_peer = |store: &TcpStore| store.get(REAL_PEER).ok().flatten();
    let (polled, mut polled_at) = (store.clone(), Instant::now());
    let stop = move || {
        let is_due = polled_at.elapsed() >= REAL_PEER_POLL;
        if is_due {
            polled_at = Instant::now();
        }
        is_cancelled() || is_due && real_peer(&polled).is_some()
    };
    // The rest of the key stays out of logs, since it opens the store.
    let membership = Membership { name: format!("nccl-{:04x}", id.key >> 48), rank, global_ranks };
    let joined = stoppable(stop, || Group::join_with(store.clone(), membership, timeout, config));
    joined.map_err(|error| match real_peer(&store) {
        Some(sentence) => Error::new(ErrorKind::Mismatch, String::from_utf8_lossy(&sentence)),
        None => error,
    })
}
