//! The sending end of the channel to one peer.

use super::frame::{EAGER_BYTES, Frame, FrameReader, MAX_OFFERS, Parcel, WINDOW, malformed};
use super::{Progress, STEPS_PER_TURN, Transfer};
use crate::pipe::Pipe;
use rsccl_core::schedule::Span;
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
    parcels: VecDeque<(Parcel, Option<Transfer>)>,
    /// Eager sends that the kernel has yet to transmit. They do not count as done, because if this
    /// process exited now, the peer's next credit would reset the connection and lose them.
    unflushed: Vec<Transfer>,
    window_used: usize,
    answers: FrameReader,
}

impl Sender {
    pub fn push(&mut self, send: Transfer) {
        self.unannounced.push_back(send);
    }

    pub fn pending(&self) -> impl Iterator<Item = &Transfer> {
        let writing = self.parcels.iter().filter_map(|(_, send)| send.as_ref());
        self.unannounced.iter().chain(self.offered.values()).chain(writing).chain(&self.unflushed)
    }

    pub fn is_idle(&self) -> bool {
        self.pending().next().is_none()
    }

    pub fn watch(&self) {
        self.pipe.iter().for_each(|pipe| pipe.watch(!self.parcels.is_empty()));
    }

    pub fn advance(&mut self, progress: &mut Progress) -> io::Result<()> {
        if self.pipe.is_none() {
            return Ok(());
        }
        if !self.offered.is_empty() {
            self.read_answers(progress)?;
        }
        while !self.unannounced.is_empty() && self.offered.len() < MAX_OFFERS {
            self.announce(progress)?;
        }
        let pipe = self.pipe.as_mut().expect("checked above");
        for _ in 0..STEPS_PER_TURN {
            let Some((parcel, _)) = self.parcels.front_mut() else { break };
            // SAFETY: a pending send's buffer is valid.
            if !unsafe { parcel.write(pipe) }? {
                break;
            }
            progress.moved = true;
            if parcel.is_written() {
                match self.parcels.pop_front().and_then(|(_, send)| send) {
                    Some(send) if send.buffer.len <= EAGER_BYTES => self.unflushed.push(send),
                    Some(send) => progress.finish(send, None),
                    None => {}
                }
            }
        }
        if self.unflushed.is_empty() { Ok(()) } else { self.check_flushed(progress) }
    }

    fn check_flushed(&mut self, progress: &mut Progress) -> io::Result<()> {
        let is_flushed = |sender: &Self| sender.pipe.as_ref().is_some_and(Pipe::is_flushed);
        if !is_flushed(self) {
            // A broken connection never flushes, and only a read shows that. But the peer may also
            // have taken everything and left just now.
            let read = self.read_answers(progress);
            if !is_flushed(self) {
                return read;
            }
        }
        self.unflushed.drain(..).for_each(|send| progress.finish(send, None));
        Ok(())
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
            self.parcels.push_back((Parcel::new(Frame::Eager(label), send.buffer), Some(send)));
        } else {
            let id = self.next_offer;
            self.next_offer += 1;
            self.offered.insert(id, send);
            self.parcels.push_back((Parcel::new(Frame::Offer { label, id }, Span::EMPTY), None));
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
                    let parcel = Parcel::new(Frame::Payload { id }, send.buffer);
                    self.parcels.push_back((parcel, Some(send)));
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
