//! Keeps a channel's uses of peer memory in one order, on whatever streams and in whatever graphs they
//! are. NCCL does the same for its own calls.

use crate::device::{Device, Pooled};
use crate::sys::{Event, GraphRecord, Stream};
use parking_lot::Mutex;
use rsccl_core::Result;

#[derive(Default)]
struct State {
    /// The stream of the last call outside a graph.
    last: Option<Stream>,
    /// Whether `ended` has yet to be recorded behind that call.
    is_unrecorded: bool,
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

    /// Runs `launch` on `stream`, which is not capturing, after all earlier calls and replays.
    #[inline]
    pub fn eager(
        &self,
        stream: Stream,
        any_graph_lives: bool,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (cuda, mut state) = (self.device.cuda, self.state.lock());
        let may_meet_replays = any_graph_lives && self.orders_replays;
        let may_differ = |last| last != stream || stream == Stream::PER_THREAD;
        if may_meet_replays || state.last.is_some_and(may_differ) {
            self.record_last(&mut state)?;
            cuda.wait(stream, self.ended.get())?;
        }
        launch()?;
        // The event can wait until it is needed on a stream that is sure to be there then.
        let lasts = stream == Stream::DEFAULT || stream == self.own;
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
        let cuda = self.device.cuda;
        match state.last.filter(|_| std::mem::take(&mut state.is_unrecorded)) {
            Some(last) if cuda.is_outside_capture(last) => cuda.record(self.ended.get(), last),
            _ => Ok(()),
        }
    }
}
