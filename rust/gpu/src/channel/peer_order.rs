//! Keeps a channel's uses of peer memory in one order, on whatever streams and in whatever graphs they
//! are. NCCL does the same for its own calls.

use crate::device::{Device, Pooled};
use crate::sys::{Event, GraphRecord, Stream};
use parking_lot::Mutex;
use rsccl_core::Result;
use std::sync::Arc;

#[derive(Default)]
struct State {
    /// The stream of the last call outside a graph.
    last: Option<Stream>,
    /// Whether `ended` has yet to be recorded behind that call.
    is_unrecorded: bool,
    /// The event that the call has anyway, where that spares it `ended`.
    mark: Option<Arc<Pooled<Event>>>,
    /// Passes a mark on to `ended`. No caller has it, so it is never capturing.
    aside: Option<Pooled<Stream>>,
    /// The capture of the last captured call, that call's stream, and the node behind it.
    captured: Option<(u64, Stream, Option<GraphRecord>)>,
}

pub struct PeerOrder {
    device: &'static Device,
    /// The channel's own stream.
    own: Stream,
    /// Graphs wait for it and record it too, through nodes of their own.
    ended: Pooled<Event>,
    /// Orders the streams of one capture.
    ended_in_capture: Pooled<Event>,
    /// `NCCL_GRAPH_MIXING_SUPPORT=0` promises that the program orders its replays itself.
    orders_replays: bool,
    state: Mutex<State>,
}

impl PeerOrder {
    pub fn new(device: &'static Device, own: Stream) -> Result<Self> {
        let (ended, ended_in_capture) = (device.event(false)?, device.event(false)?);
        let orders_replays = !std::env::var("NCCL_GRAPH_MIXING_SUPPORT").is_ok_and(|it| it == "0");
        Ok(Self { device, own, ended, ended_in_capture, orders_replays, state: Mutex::default() })
    }

    /// Runs `launch` on `stream`, which is not capturing, after all earlier calls and replays. The
    /// caller records `mark` behind it, before the channel's next call.
    #[inline]
    pub fn eager(
        &self,
        stream: Stream,
        mark: Option<Arc<Pooled<Event>>>,
        any_graph_lives: bool,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (cuda, mut state) = (self.device.cuda, self.state.lock());
        let may_meet_replays = any_graph_lives && self.orders_replays;
        let may_differ = |last| last != stream || stream == Stream::PER_THREAD;
        if may_meet_replays || state.last.is_some_and(may_differ) {
            let event = match &state.mark {
                Some(mark) if !may_meet_replays => mark.get(),
                _ => self.record_last(&mut state).map(|()| self.ended.get())?,
            };
            cuda.wait(stream, event)?;
        }
        launch()?;
        state.mark = mark.filter(|_| !may_meet_replays);
        // `ended` can wait until it is needed, if the mark or the stream is sure to be there then.
        let lasts = state.mark.is_some() || stream == Stream::DEFAULT || stream == self.own;
        (state.last, state.is_unrecorded) = (Some(stream), lasts && !may_meet_replays);
        if state.is_unrecorded { Ok(()) } else { cuda.record(self.ended.get(), stream) }
    }

    /// Comes before a capture can draw in the channel's own stream.
    pub fn before_capture(&self) -> Result<()> {
        self.record_last(&mut self.state.lock())
    }

    /// Comes before the default stream takes other work, which later calls must not wait for.
    pub fn leave_default_stream(&self) -> Result<()> {
        let mut state = self.state.lock();
        if state.last == Some(Stream::DEFAULT) { self.record_last(&mut state) } else { Ok(()) }
    }

    /// Captures `launch`, so that each replay comes after all earlier calls and replays.
    pub fn captured(
        &self,
        stream: Stream,
        capture: u64,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (cuda, mut state) = (self.device.cuda, self.state.lock());
        let earlier = state.captured.take().filter(|(earlier, ..)| *earlier == capture);
        match &earlier {
            None if self.orders_replays => cuda.wait_in_graph(stream, self.ended.get())?,
            Some((_, last, _)) if *last != stream => {
                cuda.wait(stream, self.ended_in_capture.get())?
            }
            _ => {}
        }
        launch()?;
        cuda.record(self.ended_in_capture.get(), stream)?;
        let record = || cuda.record_in_graph(self.ended.get(), stream, earlier.and_then(|it| it.2));
        state.captured = Some((capture, stream, self.orders_replays.then(record).transpose()?));
        Ok(())
    }

    fn record_last(&self, state: &mut State) -> Result<()> {
        let (cuda, ended) = (self.device.cuda, self.ended.get());
        match (state.last.filter(|_| std::mem::take(&mut state.is_unrecorded)), &state.mark) {
            (Some(_), Some(mark)) => {
                let aside = state.aside.take().map_or_else(|| self.device.stream(false), Ok)?;
                let aside = state.aside.insert(aside).get();
                cuda.wait(aside, mark.get())?;
                cuda.record(ended, aside)
            }
            (Some(last), None) if cuda.is_outside_capture(last) => cuda.record(ended, last),
            _ => Ok(()),
        }
    }
}
