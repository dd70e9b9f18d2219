//! The calls that make, change and end communicators.

use super::table::{export, served};
use crate::failure::{Failure, Result};
use crate::grouping::{self, member};
use crate::handle::Handle;
use crate::pointers::{In, Out};
use crate::real::real;
use crate::unique_id::is_rsccls;
use crate::{life, meeting};
use rsccl_nccl_sys::{Comm, Config, UniqueId};
use std::ffi::c_int;

const SUSPEND_MEMORY: c_int = 1;

export! {
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        id.set(meeting::new_id()?.encode())
    }

    fn ncclCommInitRank(out: Out<Comm>, size: c_int, id: UniqueId, rank: c_int) {
        member(|| life::init(out, size, id, rank, None))
    }

    fn ncclCommInitRankConfig(
        out: Out<Comm>, size: c_int, id: UniqueId, rank: c_int, config: In<Config>
    ) {
        member(|| life::init(out, size, id, rank, Some(config)))
    }

    // The ranks meet over a tree, so one id serves any number of them.
    fn ncclCommInitRankScalable(
        out: Out<Comm>, size: c_int, rank: c_int, count: c_int, ids: In<UniqueId>, config: In<Config>
    ) {
        member(|| life::init(out, size, ids.array(count, "ids")?[0], rank, Some(config)))
    }

    fn ncclCommInitAll(out: Out<Comm>, count: c_int, devices: In<c_int>) {
        member(|| life::init_all(out, count, devices))
    }

    fn ncclCommGrow(
        comm: Comm, size: c_int, id: In<UniqueId>, rank: c_int, out: Out<Comm>, config: In<Config>
    ) {
        member(|| match (Handle::of(comm), id.get().filter(is_rsccls)) {
            (Some(own), _) => life::grow(own, size, id, out, config),
            (None, Some(id)) if comm == 0 => life::init(out, size, id, rank, Some(config)),
            _ => grouping::include_real(None).and_then(|()| real!(ncclCommGrow(
                comm: Comm, size: c_int, id: In<UniqueId>, rank: c_int, out: Out<Comm>,
                config: In<Config>
            ))),
        })
    }

    fn ncclCommFinalize(comm: Comm) {
        end(comm, life::finalize, || real!(ncclCommFinalize(comm: Comm)))
    }

    fn ncclCommDestroy(comm: Comm) {
        end(comm, life::destroy, || real!(ncclCommDestroy(comm: Comm)))
    }

    fn ncclCommAbort(comm: Comm) {
        end(comm, life::abort, || real!(ncclCommAbort(comm: Comm)))
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) {
        let real = || real!(ncclCommRevoke(comm: Comm, flags: c_int));
        end(comm, |own| life::revoke(own, flags), real)
    }
}

/// Ending a null communicator is no error.
fn end(
    comm: Comm,
    own: impl FnOnce(&'static Handle) -> Result,
    real: impl FnOnce() -> Result,
) -> Result {
    member(|| match Handle::of(comm) {
        Some(handle) => own(handle),
        None if comm == 0 => Ok(()),
        None => grouping::include_real(None).and_then(|()| real()),
    })
}

served! {
    grouped
    fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, out: Out<Comm>, config: In<Config>)
    comm => |own| life::split(own, (color, key), out, config);

    fn ncclCommShrink(
        comm: Comm, excluded: In<c_int>, count: c_int, out: Out<Comm>, config: In<Config>, flags: c_int
    ) comm => |own| life::shrink(own, excluded.array(count, "excluded ranks")?, out, config, flags);

    fn ncclCommSuspend(comm: Comm, flags: c_int) comm => |own| match flags {
        0 => own.get().map(drop),
        SUSPEND_MEMORY => life::suspend(own),
        _ => Err(Failure::argument(format_args!("the flags are {flags}, not NCCL_SUSPEND_MEM"))),
    };

    fn ncclCommResume(comm: Comm) comm => |own| life::resume(own);
}

served! {
    immediate
    fn ncclCommGetUniqueId(comm: Comm, id: Out<UniqueId>)
    comm => |own| own.get().and_then(|_| id.set(meeting::new_id()?.encode()));
}
