//! Joins the job that `torchrun`'s variables describe.

use crate::{Group, Membership, Options, TcpStore};
use rsccl_core::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

impl Group {
    /// Joins the job that `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe. Each call
    /// makes another group of all ranks. A program that has none of the four is a job of one.
    ///
    /// Under `torchrun --no-python` the ranks meet in torchrun's store. Otherwise rank 0 serves one.
    pub fn from_env(timeout: Duration, options: Options) -> Result<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];
        let (rank, size, host, port) = if names.iter().any(|name| std::env::var_os(name).is_some())
        {
            (variable(names[0])?, variable(names[1])?, variable(names[2])?, variable(names[3])?)
        } else {
            (0, 1, String::new(), 0)
        };
        let turn = MADE.fetch_add(1, Relaxed);
        let membership =
            Membership { name: turn.to_string(), rank, global_ranks: (0..size).collect() };
        if size <= 1 || rank >= size {
            return Self::join(Arc::new(NobodyToMeet), membership, timeout, options);
        }
        let has_agent = std::env::var("TORCHELASTIC_USE_AGENT_STORE").is_ok_and(|it| it == "True");
        if rank == 0 && turn == 0 && !has_agent {
            TcpStore::serve(listen(&host, port)?)?;
        }
        // torchrun keeps its store when it starts the ranks again.
        let attempt = std::env::var("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        let store = TcpStore::connect(&host, port, &format!("rsccl/{attempt}/{turn}/"), timeout)?;
        Self::join(Arc::new(store), membership, timeout, options)
    }
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let unset = |_| Error::invalid(format_args!("{name} is not set; torchrun would set it"));
    let value = std::env::var(name).map_err(unset)?;
    value.parse().map_err(|_| Error::invalid(format_args!("{name}={value} is not valid")))
}

/// A name may mean loopback here and another address elsewhere, so it stands for every interface.
fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let places: Vec<IpAddr> = match host.parse() {
        Ok(ip) => vec![ip],
        Err(_) if host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
        Err(_) => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses: Vec<_> = places.into_iter().map(|ip| (ip, port).into()).collect();
    rsccl_os::descriptor::open(|| TcpListener::bind(&addresses[..]))
        .map_err(|cause| Error::system(format_args!("serving a store at {host}:{port}"), cause))
}

/// The store of a job of one.
struct NobodyToMeet;

impl rsccl_core::Store for NobodyToMeet {
    fn set(&self, _key: &str, _value: &[u8]) -> Result<()> {
        Ok(())
    }

    fn get(&self, _key: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn remove(&self, _key: &str) -> Result<()> {
        Ok(())
    }
}
