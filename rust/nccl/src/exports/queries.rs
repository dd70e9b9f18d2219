//! What a program asks about the library, a communicator or an error.

use super::table::{export, served};
use crate::failure;
use crate::handle::Handle;
use crate::pointers::Out;
use crate::real::{real, real_value};
use rsccl_nccl_sys::{Comm, Config, Status, library};
use std::ffi::{c_char, c_int};

export! {
    // Programs choose by it among the calls that go to the real NCCL, so it is that one's.
    fn ncclGetVersion(version: Out<c_int>) {
        version.set(Config::VERSION as c_int)?;
        library().map_or(Ok(()), |_| real!(ncclGetVersion(version: Out<c_int>)))
    }
}

served! {
    immediate
    fn ncclCommCount(comm: Comm, size: Out<c_int>)
    comm => |own| size.set(own.get()?.group.size() as c_int);

    fn ncclCommUserRank(comm: Comm, rank: Out<c_int>)
    comm => |own| rank.set(own.get()?.group.rank() as c_int);

    fn ncclCommCuDevice(comm: Comm, device: Out<c_int>)
    comm => |own| device.set(own.get()?.gpu.ordinal());

    fn ncclCommGetAsyncError(comm: Comm, status: Out<Status>) comm => |own| {
        let failure = own.health()?.err().inspect(|failure| _ = failure.record());
        status.set(failure.map_or(Status::SUCCESS, |failure| failure.status))
    };

    fn ncclCommMemStats(comm: Comm, statistic: c_int, value: Out<u64>)
    comm => |own| value.set(own.get()?.memory_statistic(statistic)?);
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    failure::describe(status).as_ptr()
}

/// A failed communicator's own message comes before the process's last one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetLastError(comm: Comm) -> *const c_char {
    let message = match Handle::of(comm) {
        Some(own) => {
            own.health().ok().and_then(|it| it.err()?.message).or_else(failure::last_message)
        }
        None if comm == 0 => failure::last_message(),
        None => None,
    };
    let comm = 0;
    let real =
        || real_value!(ncclGetLastError(comm: Comm) -> *const c_char).unwrap_or(c"".as_ptr());
    message.map_or_else(real, |message| failure::lend(&message))
}
