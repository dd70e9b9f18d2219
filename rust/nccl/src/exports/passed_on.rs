//! What only the real NCCL does: its memory, one-sided calls, the device API and its parameters.

use super::table::{Kept, export, own, real_of};
use crate::failure::{self, Failure, Result};
use crate::grouping::{include_real, member};
use crate::pointers::{In, Out};
use crate::real::{real, real_value};
use rsccl_nccl_sys::{Addr, Comm, DataType, Stream};
use std::ffi::{c_int, c_uint};

/// `ncclTeam_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Team([c_int; 3]);

/// How `ncclEncryptionConfig_t` starts.
#[derive(Clone, Copy)]
#[repr(C)]
struct Encryption {
    size: usize,
    magic_and_version: [c_uint; 2],
    mode: c_int,
}

/// A communicator that is named after `on` is replaced by the real one beneath it.
macro_rules! passed_on {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(on $comm:ident)?;)*) => {
        export! {$(
            fn $name($($arg: $type),*) {
                $(let ($comm, _kept) = real_of($comm)?;)?
                real!($name($($arg: $type),*))
            }
        )*}
    };
    (grouped $(fn $name:ident($($arg:ident: $type:ty),*) on $comm:ident;)*) => {
        export! {$(
            fn $name($($arg: $type),*) {
                member(|| {
                    let ($comm, kept) = real_of($comm)?;
                    include_real(kept.as_ref())?;
                    real!($name($($arg: $type),*))
                })
            }
        )*}
    };
    // These have no result code, so a failure is only logged and recorded.
    (values $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $(, on $comm:ident)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            let mut result = None;
            let _ = failure::answer(stringify!($name), || {
                $(let ($comm, _kept) = real_of($comm)?;)?
                real_value!($name($($arg: $type),*) -> $result).map(|value| result = Some(value))
            });
            result.unwrap_or_default()
        }
    )*};
}

/// A registration only speeds up the real NCCL. Where that has no part in a communicator the handle
/// is null, as it is in NCCL where a registration cannot be used.
fn registrar(comm: Comm) -> Result<Option<(Comm, Kept)>> {
    let Some(handle) = own(comm)? else { return Ok(Some((comm, None))) };
    let own = handle.get()?;
    Ok(own.real()?.ok().map(|real| (real, Some(own))))
}

/// A communicator that has ended took its registrations with it.
fn deregistrar(comm: Comm) -> Result<Option<(Comm, Kept)>> {
    match own(comm)? {
        Some(handle) if !handle.get()?.group.is_usable() => Ok(None),
        _ => registrar(comm),
    }
}

export! {
    fn ncclCommRegister(comm: Comm, at: Addr, bytes: usize, handle: Out<Addr>) {
        let Some((comm, _kept)) = registrar(comm)? else { return handle.set(0) };
        real!(ncclCommRegister(comm: Comm, at: Addr, bytes: usize, handle: Out<Addr>))
    }

    fn ncclCommDeregister(comm: Comm, handle: Addr) {
        let Some((comm, _kept)) = deregistrar(comm)? else { return Ok(()) };
        real!(ncclCommDeregister(comm: Comm, handle: Addr))
    }

    fn ncclCommWindowRegister(comm: Comm, at: Addr, bytes: usize, window: Out<Addr>, flags: c_int) {
        member(|| {
            let Some((comm, kept)) = registrar(comm)? else { return window.set(0) };
            include_real(kept.as_ref())?;
            real!(ncclCommWindowRegister(
                comm: Comm, at: Addr, bytes: usize, window: Out<Addr>, flags: c_int
            ))
        })
    }

    fn ncclCommWindowDeregister(comm: Comm, window: Addr) {
        let Some((comm, _kept)) = deregistrar(comm)? else { return Ok(()) };
        real!(ncclCommWindowDeregister(comm: Comm, window: Addr))
    }

    fn ncclSetEncryption(config: In<Encryption>) {
        if config.get().is_some_and(|config| config.mode != 0) {
            return Err(Failure::usage("rsccl's own connections cannot be encrypted"));
        }
        real!(ncclSetEncryption(config: In<Encryption>))
    }
}

passed_on! {
    grouped
    fn ncclPutSignal(
        from: Addr, count: usize, dtype: DataType, peer: c_int, window: Addr, offset: usize,
        signal: c_int, context: c_int, flags: c_uint, comm: Comm, stream: Stream
    ) on comm;
    fn ncclSignal(
        peer: c_int, signal: c_int, context: c_int, flags: c_uint, comm: Comm, stream: Stream
    ) on comm;
    fn ncclWaitSignal(count: c_int, signals: Addr, comm: Comm, stream: Stream) on comm;
    fn ncclDevCommCreate(comm: Comm, requirements: Addr, out: Addr) on comm;
}

passed_on! {
    fn ncclMemAlloc(out: Addr, bytes: usize);
    fn ncclMemFree(at: Addr);
    fn ncclWinGetUserPtr(comm: Comm, window: Addr, out: Addr) on comm;

    fn ncclCommQueryProperties(comm: Comm, properties: Addr) on comm;
    fn ncclDevCommDestroy(comm: Comm, on_device: Addr) on comm;
    fn ncclGetLsaMultimemDevicePointer(window: Addr, offset: usize, out: Addr);
    fn ncclGetMultimemDevicePointer(window: Addr, offset: usize, multimem: Addr, out: Addr);
    fn ncclGetLsaDevicePointer(window: Addr, offset: usize, rank: c_int, out: Addr);
    fn ncclGetPeerDevicePointer(window: Addr, offset: usize, peer: c_int, out: Addr);
    fn ncclGetMultimemDeviceLeInfo(window: Addr, offset: usize, id: Addr, at: Addr);
    fn ncclGetCftDeviceLeInfo(window: Addr, offset: usize, peer: c_int, team: Team, id: Addr, at: Addr);
    fn ncclGetPeerDeviceLeInfo(window: Addr, offset: usize, peer: c_int, id: Addr, at: Addr);
    fn ncclLsaBarrierCreateRequirement(team: Team, count: c_int, handle: Addr, out: Addr);
    fn ncclGinBarrierCreateRequirement(
        comm: Comm, team: Team, count: c_int, handle: Addr, out: Addr
    ) on comm;
    fn ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int, handle: Addr, out: Addr);

    fn ncclParamBind(out: Addr, key: Addr);
    fn ncclParamGet(parameter: Addr, out: Addr, room: c_int, length: Addr);
    fn ncclParamGetI8(parameter: Addr, out: Addr);
    fn ncclParamGetI16(parameter: Addr, out: Addr);
    fn ncclParamGetI32(parameter: Addr, out: Addr);
    fn ncclParamGetI64(parameter: Addr, out: Addr);
    fn ncclParamGetU8(parameter: Addr, out: Addr);
    fn ncclParamGetU16(parameter: Addr, out: Addr);
    fn ncclParamGetU32(parameter: Addr, out: Addr);
    fn ncclParamGetU64(parameter: Addr, out: Addr);
    fn ncclParamGetStr(parameter: Addr, out: Addr);
    fn ncclParamGetParameter(key: Addr, out: Addr, length: Addr);
    fn ncclParamGetAllParameterKeys(out: Addr, count: Addr);
}

passed_on! {
    values
    fn ncclTeamWorld(comm: Comm) -> Team, on comm;
    fn ncclTeamLsa(comm: Comm) -> Team, on comm;
    fn ncclTeamRail(comm: Comm) -> Team, on comm;
    fn ncclTeamCft(comm: Comm, mode: c_int) -> Team, on comm;
    fn ncclTeamCftMultimem(comm: Comm) -> Team, on comm;
    fn ncclTeamRankToWorld(comm: Comm, team: Team, rank: c_int) -> c_int, on comm;
    fn ncclTeamRankToLsa(comm: Comm, team: Team, rank: c_int) -> c_int, on comm;
    fn ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int) -> c_int;
    fn ncclParamDumpAll() -> ();
    fn ncclResetDebugInit() -> ();
}
