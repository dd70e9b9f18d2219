//! `ncclGroupStart` and `ncclGroupEnd`: what a thread calls between them waits for the outermost end.

use crate::call::{Batch, Call};
use crate::communicator::Communicator;
use crate::failure::{Failure, Result};
use crate::handle::Handle;
use crate::real::real;
use rsccl_engine::Stream;
use rsccl_nccl_sys::Status;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, mpsc};

/// Something that may wait for other ranks, such as making a communicator.
type Job = Box<dyn FnOnce() -> Result + Send>;
type Launch = (Arc<Communicator>, Batch);

#[derive(Default)]
struct Open {
    depth: usize,
    /// In the order of each communicator's first call.
    launches: Vec<Launch>,
    jobs: Vec<(&'static Handle, Vec<Job>)>,
    /// One bad call fails the group.
    failure: Option<Failure>,
    /// Whether the real NCCL has a group open for it.
    is_real_too: bool,
    /// Those that have calls in that one.
    passed_on: Vec<Arc<Communicator>>,
    /// Whether it has a non-blocking init.
    is_in_progress: bool,
}

thread_local! {
    /// Without a destructor it can still be used from an exit handler.
    static OPEN: ManuallyDrop<RefCell<Option<Open>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

fn with_open<T>(use_it: impl FnOnce(&mut Option<Open>) -> T) -> T {
    OPEN.with(|open| use_it(&mut open.borrow_mut()))
}

pub fn start() {
    with_open(|open| open.get_or_insert_default().depth += 1);
}

/// What a non-blocking init returns. Within a group, NCCL says so only at the end.
pub fn in_progress() -> Result {
    with_open(|open| open.as_mut().map(|it| it.is_in_progress = true).ok_or(Failure::IN_PROGRESS))
}

pub fn end() -> Result {
    let Some(open) = close()? else { return Ok(()) };
    // It comes first, because the engine's own calls to the real NCCL must not be put off.
    let real = if open.is_real_too { real!(ncclGroupEnd()) } else { Ok(()) };
    if let Some(failure) = open.failure {
        return cancel(&open.jobs, failure);
    }
    let launched = launch(open.launches);
    let ran = side_by_side(open.jobs.into_iter().map(|(_, jobs)| jobs).collect());
    launched.and(ran).and(real)?;
    if open.is_in_progress { Err(Failure::IN_PROGRESS) } else { Ok(()) }
}

/// Ends the group without running it. Only the real NCCL can `simulate` its calls.
pub fn end_by(simulate: impl FnOnce() -> Result) -> Result {
    let Some(open) = close()? else { return Ok(()) };
    let simulated = if open.is_real_too { simulate() } else { Ok(()) };
    if open.is_real_too && open.launches.is_empty() && open.jobs.is_empty() {
        return simulated;
    }
    cancel(
        &open.jobs,
        Failure::usage("rsccl cannot estimate a group's time; its calls are dropped"),
    )
}

/// Gives the group if this was its outermost end.
fn close() -> Result<Option<Open>> {
    with_open(|open| {
        open.as_mut().ok_or_else(|| Failure::usage("no group has been started"))?.depth -= 1;
        Ok(open.take_if(|open| open.depth == 0))
    })
}

fn cancel(jobs: &[(&Handle, Vec<Job>)], failure: Failure) -> Result {
    jobs.iter().for_each(|(handle, _)| drop(handle.settle(Err(failure.clone()))));
    Err(failure)
}

/// Runs a call that can be part of a group.
#[inline]
pub fn member(call: impl FnOnce() -> Result) -> Result {
    call().inspect_err(|failure| {
        with_open(|open| {
            if let Some(open) = open.as_mut().filter(|_| failure.status != Status::IN_PROGRESS) {
                open.failure.get_or_insert_with(|| failure.clone());
            }
        })
    })
}

/// Comes before such a call goes to the real NCCL.
pub fn include_real(own: Option<&Arc<Communicator>>) -> Result {
    if with_open(|open| open.as_ref().is_some_and(|open| !open.is_real_too)) {
        real!(ncclGroupStart())?;
        with_open(|open| open.iter_mut().for_each(|open| open.is_real_too = true));
    }
    with_open(|open| open.iter_mut().for_each(|open| open.passed_on.extend(own.cloned())));
    Ok(())
}

#[inline]
pub fn enqueue(handle: &Handle, call: Call) -> Result {
    let own = handle.get()?;
    let added = with_open(|open| {
        let launches = &mut open.as_mut()?.launches;
        let index = launches.iter().position(|(known, _)| Arc::ptr_eq(known, &own));
        let index = index.unwrap_or_else(|| {
            launches.push((own.clone(), Batch::default()));
            launches.len() - 1
        });
        Some(own.add(call, &mut launches[index].1))
    });
    added.unwrap_or_else(|| {
        let mut batch = Batch::default();
        own.add(call, &mut batch)?;
        own.launch(&mut batch)
    })
}

/// Runs `job` now, or at the group's end after the earlier jobs of `handle`.
pub fn run(handle: &'static Handle, job: impl FnOnce() -> Result + Send + 'static) -> Result {
    let now = with_open(|open| {
        let Some(Open { jobs, .. }) = open else { return Some(job) };
        match jobs.iter_mut().find(|(known, _)| std::ptr::eq(*known, handle)) {
            Some((_, earlier)) => earlier.push(Box::new(job)),
            None => jobs.push((handle, vec![Box::new(job)])),
        }
        None
    });
    now.map_or(Ok(()), |job| job())
}

/// A launch may wait for other ranks to connect, and this thread may be driving those too. So only
/// different groups on one GPU share a thread, where NCCL also launches them in order.
fn launch(mut launches: Vec<Launch>) -> Result {
    if let [(own, batch)] = &mut launches[..] {
        return own.launch(batch);
    }
    let mut threads: Vec<Vec<Launch>> = Vec::new();
    for (own, batch) in launches {
        let suits =
            |(other, _): &Launch| other.gpu.ordinal() == own.gpu.ordinal() && other.key != own.key;
        match threads.iter_mut().find(|thread| thread.iter().all(suits)) {
            Some(thread) => thread.push((own, batch)),
            None => threads.push(vec![(own, batch)]),
        }
    }
    let mut elsewhere = threads.iter().skip(1).flatten();
    if elsewhere.any(|(_, batch)| batch.streams.contains(&Stream::PER_THREAD)) {
        return Err(Failure::usage(
            "a group of calls on several GPUs cannot use cudaStreamPerThread",
        ));
    }
    let job = |(own, mut batch): Launch| Box::new(move || own.launch(&mut batch)) as Job;
    side_by_side(threads.into_iter().map(|thread| thread.into_iter().map(job).collect()).collect())
}

/// Runs each list on a thread, the first on this one, and waits for all.
fn side_by_side(lists: Vec<Vec<Job>>) -> Result {
    let in_order = |jobs: Vec<Job>| jobs.into_iter().try_for_each(|job| job());
    let (mut lists, (report, reports)) = (lists.into_iter(), mpsc::channel());
    let first = lists.next().unwrap_or_default();
    for jobs in lists {
        let (done, panicked) = (report.clone(), report.clone());
        let on_panic =
            move |error| drop(panicked.send(Err(Failure::new(Status::INTERNAL_ERROR, error))));
        rsccl_os::thread::spawn("group", move || drop(done.send(in_order(jobs))), on_panic)?;
    }
    drop(report);
    let own = in_order(first);
    own.and(Vec::from_iter(reports).into_iter().collect())
}
