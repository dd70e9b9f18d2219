//! What torch's own backends say of a failure. Programs match on those words, so they stand beside
//! rsccl's account.

use rsccl_core::watch::late_ranks;
use rsccl_engine::{Error, ErrorKind, Rank};

/// The last line of an error's message, if it needs one.
pub fn of_kind(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Timeout => {
            "\n(As gloo and nccl put it: Timed out waiting; caught collective operation timeout.)"
        }
        ErrorKind::PeerLost => "\n(As gloo puts it: Connection closed by peer.)",
        _ => "",
    }
}

/// What gloo says on `rank` when a monitored barrier fails.
pub fn of_monitored_barrier(
    failure: Option<&Error>,
    rank: Rank,
    timeout_ms: i64,
    lists_all: bool,
) -> String {
    let late = failure.map(late_ranks).unwrap_or_default();
    let late: Vec<_> = late.iter().map(Rank::to_string).collect();
    let who = match &late[..] {
        _ if rank != 0 => {
            return format!(
                "Rank {rank} successfully reached monitoredBarrier, but received errors while \
                 waiting for send/recv from rank 0."
            );
        }
        _ if timeout_ms == 0 => return "Rank 0 timed out in monitoredBarrier after 0 ms.".into(),
        [] => "A rank".into(),
        _ if lists_all => format!("Ranks {}", late.join(", ")),
        [first, ..] => format!("Rank {first}"),
    };
    format!("{who} failed to pass monitoredBarrier in {timeout_ms} ms.")
}
