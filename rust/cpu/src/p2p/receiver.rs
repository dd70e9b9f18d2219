//! The receiving end of the channel from one peer.
//!
//! Whatever comes next on the channel has a place to go, a matched receive or the window, so one
//! message never holds up another.

use super::frame::{Frame, FrameReader, Label, MAX_OFFERS, OutgoingFrame, WINDOW, malformed};
use super::posted::{Key, Posted};
use super::transfer::{Progress, STEPS_PER_TURN, Transfer};
use crate::pipe::Pipe;
use rsccl_core::schedule::{Span, calls_differ};
use rsccl_core::{Kind, Rank, Signature, Symptom};
use rsccl_net::tcp::Traffic;
use rsccl_net::tcp::compression::Decoder;
use std::collections::{BTreeMap, VecDeque};
use std::io;

type Result<T, E = Symptom> = std::result::Result<T, E>;

pub struct Receiver {
    pub peer: Rank,
    rank: Rank,
    pipe: Pipe,
    frames: FrameReader,
    /// The payload that is arriving, and how much of it has.
    filling: Option<(Target, usize)>,
    /// Messages that no receive has matched, by tag and then by how many came before.
    unmatched: BTreeMap<(i32, u64), (Label, Arrival)>,
    arrivals: u64,
    offers: usize,
    /// Receives whose offers were accepted, in order.
    accepted: VecDeque<(u64, Transfer)>,
    decoder: Decoder,
    answers: VecDeque<OutgoingFrame>,
    /// The share of the window that is taken, and the share that the sender has yet to get back.
    held: usize,
    freed: usize,
    /// Why nothing more will come. That is no fault until a receive needs more.
    pub ended: Option<io::Error>,
}

enum Target {
    Receive(Transfer),
    Pieces(Transfer),
    Window(Label, Vec<u8>),
}

enum Arrival {
    Payload(Vec<u8>),
    Offer(u64),
}

impl Receiver {
    pub fn new(rank: Rank, peer: Rank, pipe: Pipe) -> Self {
        Self {
            frames: FrameReader::default(),
            filling: None,
            unmatched: BTreeMap::new(),
            arrivals: 0,
            offers: 0,
            accepted: VecDeque::new(),
            decoder: Decoder::default(),
            answers: VecDeque::new(),
            held: 0,
            freed: 0,
            ended: None,
            rank,
            peer,
            pipe,
        }
    }

    pub fn pending(&self) -> impl Iterator<Item = &Transfer> {
        let filling = match &self.filling {
            Some((Target::Receive(receive) | Target::Pieces(receive), _)) => Some(receive),
            _ => None,
        };
        self.accepted.iter().map(|(_, receive)| receive).chain(filling)
    }

    pub fn is_needed(&self, posted: &Posted) -> bool {
        self.pending().next().is_some() || posted.names(Some(self.peer)) || posted.names(None)
    }

    pub fn watch(&self) {
        if let Pipe::Socket(socket) = &self.pipe {
            socket.watch(Traffic::Transfers, true, !self.answers.is_empty());
        }
    }

    /// Gives the receive that was just posted a message that came before it, if there is one.
    pub fn offer_unmatched(
        &mut self,
        posted: &mut Posted,
        key @ (source, tag, _): Key,
        progress: &mut Progress,
    ) -> Result<bool> {
        let mut tagged = self.unmatched.range((tag, 0)..=(tag, u64::MAX));
        let is_wanted = source.is_none_or(|source| source == self.peer);
        let Some((&oldest, _)) = tagged.next().filter(|_| is_wanted) else { return Ok(false) };
        let (label, arrival) = self.unmatched.remove(&oldest).expect("just found");
        let receive = self.claim(posted, key, label)?;
        self.deliver(label, arrival, receive, progress);
        self.write_answers(progress);
        Ok(true)
    }

    /// Reads for as long as a receive needs it, or with `greedy` whatever has come.
    pub fn advance(
        &mut self,
        posted: &mut Posted,
        greedy: bool,
        progress: &mut Progress,
    ) -> Result<()> {
        for _ in 0..STEPS_PER_TURN {
            if self.ended.is_some() || !(greedy || self.is_needed(posted)) {
                break;
            }
            match self.step(posted, progress) {
                Ok(true) => progress.moved = true,
                Ok(false) => break,
                Err(Stop::Ended(cause)) => self.ended = Some(cause),
                Err(Stop::Mismatch(symptom)) => return Err(symptom),
            }
            self.write_answers(progress);
        }
        self.write_answers(progress);
        Ok(())
    }

    fn step(&mut self, posted: &mut Posted, progress: &mut Progress) -> Result<bool, Stop> {
        let Some((target, filled)) = &mut self.filling else {
            let Some(frame) = self.frames.next(&mut self.pipe)? else { return Ok(false) };
            self.on_frame(frame, posted, progress)?;
            return Ok(true);
        };
        let place = match target {
            Target::Receive(receive) => receive.buffer,
            Target::Pieces(receive) => {
                let socket = self.pipe.socket().ok_or_else(malformed)?;
                // SAFETY: a pending receive's buffer is valid.
                let stride = unsafe { self.decoder.read(socket, receive.buffer) }?;
                if !stride.is_last {
                    return Ok(stride.bytes > 0);
                }
                Span::EMPTY
            }
            Target::Window(_, bytes) => Span { addr: bytes.as_mut_ptr() as _, len: bytes.len() },
        };
        if *filled < place.len {
            // SAFETY: a pending receive's buffer is valid, and the window's is ours.
            let read = unsafe { self.pipe.read(place.window(*filled, usize::MAX)) }?;
            *filled += read;
            if *filled < place.len {
                return Ok(read > 0);
            }
        }
        match self.filling.take().expect("seen above").0 {
            Target::Receive(receive) | Target::Pieces(receive) => {
                progress.finish(receive, Some(self.peer))
            }
            Target::Window(label, bytes) => {
                self.on_arrival(label, Arrival::Payload(bytes), posted, progress)?;
            }
        }
        Ok(true)
    }

    fn on_frame(
        &mut self,
        frame: Frame,
        posted: &mut Posted,
        progress: &mut Progress,
    ) -> Result<(), Stop> {
        let target = match frame {
            Frame::Eager(label) if self.held + label.cost() <= WINDOW => {
                match self.find(posted, label)? {
                    Some(receive) => {
                        self.freed += label.cost();
                        Target::Receive(receive)
                    }
                    None => {
                        self.held += label.cost();
                        Target::Window(label, vec![0; label.bytes as usize])
                    }
                }
            }
            Frame::Offer { label, id } if self.offers < MAX_OFFERS => {
                self.offers += 1;
                return Ok(self.on_arrival(label, Arrival::Offer(id), posted, progress)?);
            }
            Frame::Payload { id, is_in_pieces }
                if self.accepted.front().is_some_and(|next| next.0 == id) =>
            {
                let (_, receive) = self.accepted.pop_front().expect("just seen");
                let is_in_pieces = is_in_pieces && receive.buffer.len > 0;
                if is_in_pieces { Target::Pieces(receive) } else { Target::Receive(receive) }
            }
            _ => return Err(malformed().into()),
        };
        self.filling = Some((target, 0));
        Ok(())
    }

    fn on_arrival(
        &mut self,
        label: Label,
        arrival: Arrival,
        posted: &mut Posted,
        progress: &mut Progress,
    ) -> Result<()> {
        match self.find(posted, label)? {
            Some(receive) => self.deliver(label, arrival, receive, progress),
            None => {
                self.arrivals += 1;
                self.unmatched.insert((label.tag, self.arrivals), (label, arrival));
            }
        }
        Ok(())
    }

    fn find(&self, posted: &mut Posted, label: Label) -> Result<Option<Transfer>> {
        posted.find(self.peer, label.tag).map(|key| self.claim(posted, key, label)).transpose()
    }

    /// Takes a receive that matches `label`. One of another size stays, to fail with the group.
    fn claim(&self, posted: &mut Posted, key: Key, label: Label) -> Result<Transfer> {
        let receive = posted.get(key);
        if receive.buffer.len as u64 != label.bytes {
            let send = Signature {
                kind: Kind::Send,
                dtype: label.dtype,
                peer: Some(self.rank as u32),
                count: label.bytes / label.dtype.size() as u64,
                ..receive.call
            };
            let error = calls_differ((self.peer, send), (self.rank, receive.call));
            return Err(Symptom::Mismatch { call: receive.call, error });
        }
        Ok(posted.remove(key))
    }

    fn deliver(
        &mut self,
        label: Label,
        arrival: Arrival,
        receive: Transfer,
        progress: &mut Progress,
    ) {
        match arrival {
            Arrival::Payload(bytes) => {
                let buffer = receive.buffer.addr as *mut u8;
                // SAFETY: a pending receive's buffer is valid, and its size was compared.
                unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                self.held -= label.cost();
                self.freed += label.cost();
                progress.finish(receive, Some(self.peer));
            }
            Arrival::Offer(id) => {
                self.offers -= 1;
                self.return_credit();
                self.answers.push_back(OutgoingFrame::new(Frame::Accept { id }, Span::EMPTY));
                self.accepted.push_back((id, receive));
            }
        }
    }

    fn return_credit(&mut self) {
        if let cost @ 1.. = std::mem::take(&mut self.freed) as u64 {
            self.answers.push_back(OutgoingFrame::new(Frame::Credit { cost }, Span::EMPTY));
        }
    }

    fn write_answers(&mut self, progress: &mut Progress) {
        // A sender may exit once a long payload is in its socket. Writing to it then would reset
        // the connection and lose the rest.
        if self.freed >= WINDOW / 4 && self.pending().next().is_none() {
            self.return_credit();
        }
        while let Some(answer) = self.answers.front_mut() {
            // SAFETY: answers have no payload.
            match unsafe { answer.write(&mut self.pipe) } {
                Ok(0) => return,
                Ok(_) if answer.is_written() => drop(self.answers.pop_front()),
                Ok(_) => {}
                // What the peer sent before it left can still be read.
                Err(_) => return self.answers.clear(),
            }
            progress.moved = true;
        }
    }
}

enum Stop {
    Ended(io::Error),
    Mismatch(Symptom),
}

impl From<io::Error> for Stop {
    fn from(cause: io::Error) -> Self {
        Self::Ended(cause)
    }
}

impl From<Symptom> for Stop {
    fn from(symptom: Symptom) -> Self {
        Self::Mismatch(symptom)
    }
}
