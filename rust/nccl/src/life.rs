//! How communicators are made and ended.

use crate::communicator::Communicator;
use crate::config::Settings;
use crate::failure::{Failure, Result};
use crate::handle::Handle;
use crate::pointers::{In, Out};
use crate::process::{self, stoppable};
use crate::unique_id::{Id, array};
use crate::{grouping, meeting};
use rsccl_engine::{Gpu, Group, Rank};
use rsccl_nccl_sys::{Comm, Config, NO_COLOR, Status, UniqueId};
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const SHRINK_ABORT: c_int = 1;

/// A communicator that is yet to be made.
struct Plan {
    handle: &'static Handle,
    /// The program can abort only this one until it has the new handle.
    parent: Option<&'static Handle>,
    gpu: Gpu,
    settings: Settings,
}

impl Plan {
    fn new(device: Option<i32>, settings: Settings) -> Result<Self> {
        let no_gpu = |error| Failure::new(Status::UNHANDLED_CUDA_ERROR, error);
        Ok(Self {
            gpu: Gpu::open(device).map_err(no_gpu)?,
            handle: Handle::joining(),
            parent: None,
            settings,
        })
    }

    /// For a communicator on the GPU of `parent`, and with its settings unless others are given.
    fn under(parent: &'static Handle, config: In<Config>) -> Result<Self> {
        let own = parent.get()?;
        let plan = Self::new(Some(own.gpu.ordinal()), own.settings.clone().with(config)?)?;
        Ok(Self { parent: Some(parent), ..plan })
    }

    fn is_called_off(&self) -> impl Fn() -> bool + Copy + use<> {
        let Self { handle, parent, .. } = *self;
        move || handle.is_destroyed() || parent.is_some_and(Handle::is_destroyed)
    }

    fn join(self, id: Id, place: (Rank, Vec<Rank>)) -> Result {
        let Settings { engine, timeout, .. } = self.settings.clone();
        let group = meeting::join(id, place, (engine, timeout), self.is_called_off());
        self.connect(group.map_err(Into::into), id.key)
    }

    fn connect(self, group: Result<Group>, key: u64) -> Result {
        let (is_called_off, Self { handle, gpu, settings, .. }) = (self.is_called_off(), self);
        let connect = || Communicator::connect(group?, gpu, key, settings);
        let connected = stoppable(is_called_off, connect);
        process::leave_at_exit();
        handle.settle(connected)
    }
}

fn place(rank: c_int, size: c_int) -> Result<(Rank, Vec<Rank>)> {
    if !(0..size).contains(&rank) {
        return Err(Failure::argument(format_args!("there is no rank {rank} among {size}")));
    }
    Ok((rank as Rank, (0..size as Rank).collect()))
}

/// The handle is there from the start, so that another thread can abort the wait.
pub fn init(
    out: Out<Comm>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: Option<In<Config>>,
) -> Result {
    out.set(0)?;
    process::start()?;
    let (place, id, settings) = (place(rank, size)?, Id::decode(id)?, Settings::new()?);
    let plan = Plan::new(None, config.into_iter().try_fold(settings, Settings::with)?)?;
    let (handle, is_blocking) = (plan.handle, plan.settings.is_blocking);
    out.set(handle.address())?;
    if is_blocking {
        return grouping::run(handle, move || {
            plan.join(id, place).or_else(|it| out.set(0).and(Err(it)))
        });
    }
    let on_panic = |error| drop(handle.settle(Err(Failure::new(Status::INTERNAL_ERROR, error))));
    rsccl_os::thread::spawn("init", move || drop(plan.join(id, place)), on_panic)?;
    grouping::in_progress()
}

pub fn init_all(out: Out<Comm>, count: c_int, devices: In<c_int>) -> Result {
    out.set(0)?;
    let (_, ranks) = place(0, count)?;
    let devices = match devices.raw() {
        Some(_) => devices.array(count, "devices")?,
        None => (0..count).collect(),
    };
    let (id, settings) = (meeting::new_id()?, Settings::new()?);
    let plans = devices.into_iter().map(|device| Plan::new(Some(device), settings.clone()));
    let plans = plans.collect::<Result<Vec<_>>>()?;
    grouping::start();
    let queued = plans.into_iter().enumerate().try_for_each(|(rank, plan)| {
        let place = (rank, ranks.clone());
        out.set_at(rank, plan.handle.address())?;
        grouping::run(plan.handle, move || plan.join(id, place))
    });
    grouping::end().and(queued)
}

/// Gives every rank the id of each rank that has one.
fn share_ids(parent: &Group, own: Option<UniqueId>) -> Result<Vec<UniqueId>> {
    let mut all = vec![0; 128 * parent.size()];
    parent.all_gather(&mut all, &own.map_or([0; 128], |id| id.0))?;
    Ok(all.chunks(128).map(|id| UniqueId(array(id))).collect())
}

pub fn split(
    parent: &'static Handle,
    (color, key): (c_int, c_int),
    out: Out<Comm>,
    config: In<Config>,
) -> Result {
    out.set(0)?;
    if color < NO_COLOR {
        return Err(Failure::argument(format_args!("the color {color} is negative")));
    }
    let own = parent.get()?;
    let plan = (color != NO_COLOR).then(|| Plan::under(parent, config)).transpose()?;
    grouping::run(parent, move || {
        let group = &own.group;
        let mut wishes = vec![0; 2 * group.size()];
        group.all_gather(&mut wishes, &[color, key])?;
        let mut members =
            Vec::from_iter((0..group.size()).filter(|rank| wishes[2 * rank] == color));
        members.sort_by_key(|rank| wishes[2 * rank + 1]);
        let is_first = plan.is_some() && members[0] == group.rank();
        let ids = share_ids(group, is_first.then(meeting::new_id).transpose()?.map(Id::encode))?;
        let (Some(plan), Some(subset)) = (plan, group.subset("", &members)?) else { return Ok(()) };
        let handle = plan.handle;
        plan.join(Id::decode(ids[members[0]])?, (subset.rank, subset.global_ranks))?;
        out.set(handle.address())
    })
}

pub fn shrink(
    parent: &'static Handle,
    excluded: Vec<c_int>,
    out: Out<Comm>,
    config: In<Config>,
    flags: c_int,
) -> Result {
    out.set(0)?;
    let own = parent.get()?;
    let size = own.group.size() as c_int;
    let excluded = excluded.into_iter().map(|rank| Ok(place(rank, size)?.0));
    let (excluded, plan) = (excluded.collect::<Result<Vec<_>>>()?, Plan::under(parent, config)?);
    grouping::run(parent, move || {
        // Its ranks would otherwise have the key of their parent's.
        let key = excluded.iter().fold(!own.key, |key, rank| key ^ 1u64.rotate_left(*rank as u32));
        let (handle, Settings { engine, timeout, .. }) = (plan.handle, plan.settings.clone());
        let shrink = || own.group.shrink_with(&excluded, timeout, engine);
        let group = stoppable(plan.is_called_off(), shrink);
        // Until now the survivors had to find each other at the parent's addresses.
        if flags & SHRINK_ABORT != 0 {
            stop(&own);
        }
        plan.connect(group.map_err(Into::into), key)?;
        out.set(handle.address())
    })
}

/// For the ranks that are there already, of which one has the id. New ones [`init`] with it.
pub fn grow(
    parent: &'static Handle,
    size: c_int,
    id: In<UniqueId>,
    out: Out<Comm>,
    config: In<Config>,
) -> Result {
    out.set(0)?;
    let own = parent.get()?;
    if size <= own.group.size() as c_int {
        let message = format!("a communicator of {} cannot grow to {size}", own.group.size());
        return Err(Failure::argument(message));
    }
    let (id, place) = (id.get(), place(own.group.rank() as c_int, size)?);
    let plan = Plan::under(parent, config)?;
    grouping::run(parent, move || {
        let id = share_ids(&own.group, id)?.into_iter().find(|id| id.0 != [0; 128]);
        let id = id.ok_or_else(|| Failure::argument("no rank has given the unique id"))?;
        let handle = plan.handle;
        plan.join(Id::decode(id)?, place)?;
        out.set(handle.address())
    })
}

pub fn finalize(handle: &'static Handle) -> Result {
    let own = handle.get()?;
    grouping::run(handle, move || {
        own.group.close();
        handle.health()?
    })
}

pub fn destroy(handle: &'static Handle) -> Result {
    grouping::run(handle, || {
        handle.destroy().map(|own| own.iter().for_each(|own| own.group.close()))
    })
}

pub fn abort(handle: &'static Handle) -> Result {
    grouping::run(handle, || {
        let Some(own) = handle.destroy()? else { return Ok(()) };
        // Programs also abort at a normal end, and that must not fail a peer's last call. Any other
        // holder of the communicator is a call that is waiting.
        match Arc::strong_count(&own) == 1 && own.group.is_gpu_idle() {
            true => own.group.discard(),
            false => own.group.abort(),
        }
        Ok(())
    })
}

pub fn revoke(handle: &'static Handle, flags: c_int) -> Result {
    if flags != 0 {
        return Err(Failure::argument(format_args!("the flags are {flags}, not 0")));
    }
    let own = handle.get()?;
    grouping::run(handle, move || {
        stop(&own);
        Ok(())
    })
}

fn stop(own: &Communicator) {
    own.is_revoked.store(true, Relaxed);
    own.group.abort();
}

pub fn suspend(handle: &'static Handle) -> Result {
    let own = handle.get()?;
    grouping::run(handle, move || Ok(own.group.suspend()?))
}

pub fn resume(handle: &'static Handle) -> Result {
    let own = handle.get()?;
    grouping::run(handle, move || Ok(own.group.resume()?))
}
