//! The sending end of the channel to one peer.

use super::frame::{EAGER_BYTES, Frame, FrameReader, MAX_OFFERS, OutgoingFrame, WINDOW, malformed};
use super::transfer::{Progress, STEPS_PER_TURN, Transfer};
use crate::pipe::Pipe;
use rsccl_core::Compression;
use rsccl_core::schedule::Span;
use rsccl_net::tcp::Traffic;
use rsccl_net::tcp::compression::Encoder;
use std::collections::{BTreeMap, VecDeque};
use std::io;

#[derive(Default)]
pub struct Sender {
    /// Absent until the connection is made.
    pub pipe: Option<Pipe>,
    /// Sends that the peer has not been told of, in order.
    unannounced: VecDeque<Transfer>,
    offered: BTreeMap<u64, Transfer>,
    next_offer: u64,
    /// What is to be written, each with the send that it completes.
    outgoing: VecDeque<(OutgoingFrame, Option<Transfer>)>,
    written: u64,
    /// Eager sends that the kernel has yet to transmit, each with what was `written` by its end.
    /// They are not done: if this process exited now, the peer's next credit would reset the
    /// connection and lose them.
    untransmitted: VecDeque<(u64, Transfer)>,
    has_low_water_mark: bool,
    window_used: usize,
    answers: FrameReader,
    encoder: Encoder,
}

impl Sender {
    pub fn new(compression: Compression) -> Self {
        Self { encoder: Encoder::new(compression), ..Self::default() }
    }

    pub fn push(&mut self, send: Transfer) {
        self.unannounced.push_back(send);
    }

    pub fn pending(&self) -> impl Iterator<Item = &Transfer> {
        let writing = self.outgoing.iter().filter_map(|(_, send)| send.as_ref());
        let written = self.untransmitted.iter().map(|(_, send)| send);
        self.unannounced.iter().chain(self.offered.values()).chain(written).chain(writing)
    }

    pub fn is_idle(&self) -> bool {
        self.pending().next().is_none()
    }

    pub fn watch(&mut self) {
        let Some(Pipe::Socket(socket)) = &self.pipe else { return };
        if let (true, Some((end, _))) = (self.outgoing.is_empty(), self.untransmitted.front()) {
            socket.set_low_water_mark(Some(self.written - end));
            self.has_low_water_mark = true;
        }
        socket.watch(
            Traffic::Transfers,
            true,
            self.has_low_water_mark || !self.outgoing.is_empty(),
        );
    }

    pub fn advance(&mut self, progress: &mut Progress) -> io::Result<()> {
        match &self.pipe {
            None => return Ok(()),
            Some(Pipe::Socket(socket)) if self.has_low_water_mark => {
                socket.set_low_water_mark(None)
            }
            Some(_) => {}
        }
        self.has_low_water_mark = false;
        if !self.offered.is_empty() {
            self.read_answers(progress)?;
        }
        while !self.unannounced.is_empty() && self.offered.len() < MAX_OFFERS {
            self.announce(progress)?;
        }
        let pipe = self.pipe.as_mut().expect("checked above");
        for _ in 0..STEPS_PER_TURN {
            let Some((frame, _)) = self.outgoing.front_mut() else { break };
            // SAFETY: a pending send's buffer is valid.
            let written @ 1.. = (unsafe { frame.write_with(pipe, &mut self.encoder) })? else {
                break;
            };
            self.written += written as u64;
            progress.moved = true;
            if frame.is_written() {
                match self.outgoing.pop_front().and_then(|(_, send)| send) {
                    Some(send) if send.buffer.len > EAGER_BYTES => progress.finish(send, None),
                    send => self.untransmitted.extend(send.map(|send| (self.written, send))),
                }
            }
        }
        if !self.finish_transmitted(progress) {
            // A broken connection transmits no more, and only a read shows that. But the peer may
            // also have taken everything and left just now.
            let read = self.read_answers(progress);
            if !self.finish_transmitted(progress) {
                return read;
            }
        }
        Ok(())
    }

    /// Says whether that was all of them.
    fn finish_transmitted(&mut self, progress: &mut Progress) -> bool {
        let waiting = match &self.pipe {
            Some(Pipe::Socket(socket)) if !self.untransmitted.is_empty() => socket.untransmitted(),
            _ => 0,
        };
        let gone = self.untransmitted.partition_point(|(end, _)| end + waiting <= self.written);
        self.untransmitted.drain(..gone).for_each(|(_, send)| progress.finish(send, None));
        self.untransmitted.is_empty()
    }

    /// Queues the first unannounced send: whole if it may go eagerly, else as an offer.
    fn announce(&mut self, progress: &mut Progress) -> io::Result<()> {
        let label = self.unannounced[0].label();
        let is_short = label.bytes <= EAGER_BYTES as u64;
        if is_short && self.window_used + label.cost() > WINDOW / 2 {
            self.read_answers(progress)?;
        }
        let send = self.unannounced.pop_front().expect("the caller saw it");
        if is_short && self.window_used + label.cost() <= WINDOW {
            self.window_used += label.cost();
            self.outgoing
                .push_back((OutgoingFrame::new(Frame::Eager(label), send.buffer), Some(send)));
        } else {
            let id = self.next_offer;
            self.next_offer += 1;
            self.offered.insert(id, send);
            let offer = Frame::Offer { label, id };
            self.outgoing.push_back((OutgoingFrame::new(offer, Span::EMPTY), None));
        }
        Ok(())
    }

    fn read_answers(&mut self, progress: &mut Progress) -> io::Result<()> {
        let pipe = self.pipe.as_mut().expect("answers come on a connection");
        while let Some(answer) = self.answers.next(pipe)? {
            progress.moved = true;
            match answer {
                Frame::Accept { id } => {
                    let send = self.offered.remove(&id).ok_or_else(malformed)?;
                    let payload = send.buffer;
                    let plan =
                        |socket| self.encoder.plan(Some(socket), send.call.dtype, payload.len);
                    let frame = match pipe.socket().and_then(plan) {
                        Some(width) => OutgoingFrame::in_pieces(id, payload, width),
                        None => {
                            OutgoingFrame::new(Frame::Payload { id, is_in_pieces: false }, payload)
                        }
                    };
                    self.outgoing.push_back((frame, Some(send)));
                    if self.offered.is_empty() {
                        break;
                    }
                }
                Frame::Credit { cost } if cost <= self.window_used as u64 => {
                    self.window_used -= cost as usize;
                }
                _ => return Err(malformed()),
            }
        }
        Ok(())
    }
}
