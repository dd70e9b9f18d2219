//! One TCP connection between two processes, carrying frames for any number of groups.

use crate::peer_info::{Contact, MemberId, encode};
use rsccl_core::Rank;
use rsccl_core::watch::Message;
use rsccl_net::{Claim, Handshake, Refusal, Secret, Stream};
use serde::{Deserialize, Serialize};
use std::collections::{HashSet, VecDeque};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::Instant;

/// The peer info of a few hundred thousand ranks fits.
const LARGEST_FRAME: usize = 128 << 20;
/// Buffers that grew beyond this are freed once empty.
const KEPT_CAPACITY: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct Frame {
    pub to: MemberId,
    pub from: MemberId,
    pub rank: Rank,
    /// `None` answers a frame for a member that is not here.
    pub message: Option<Message>,
}

/// One end of a link: a local member, and the rank at the other end.
pub type Link = (MemberId, Rank);

/// What it takes to dial a process again.
#[derive(Clone, Copy)]
pub struct Dialed {
    pub contact: Contact,
    pub claim: Claim,
    pub tries: u32,
}

pub struct Connection {
    stream: Stream,
    handshake: Option<Handshake>,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    /// Only the dialer opens links and only it closes the connection for lack of them, so the two
    /// never cross.
    pub dialed: Option<Dialed>,
    /// The link that the dialer named in its handshake, if this end accepted.
    pub claimed: Option<Link>,
    pub links: HashSet<Link>,
    /// When it was opened, or last lost its links.
    pub since: Instant,
    pub is_closing: bool,
}

impl Connection {
    pub fn new(stream: Stream, dialed: Option<Dialed>) -> Self {
        let dial = |it: Dialed| Handshake::dial(it.claim, &it.contact.key);
        Self {
            stream,
            handshake: Some(dialed.map_or_else(Handshake::accept, dial)),
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            dialed,
            claimed: None,
            links: HashSet::new(),
            since: Instant::now(),
            is_closing: false,
        }
    }

    /// Starts over on `stream`. Nothing is lost, since no frame is written before the proof.
    pub fn restart(&mut self, stream: Stream, dialed: Dialed) {
        let (outbox, links) = (std::mem::take(&mut self.outbox), std::mem::take(&mut self.links));
        *self = Self { outbox, links, ..Self::new(stream, Some(dialed)) };
    }

    pub fn is_proved(&self) -> bool {
        self.handshake.is_none()
    }

    /// Whether it came unasked and has not even named this process. One that has was answered, and
    /// may take itself for connected already.
    pub fn is_stray(&self) -> bool {
        self.dialed.is_none() && self.claimed.is_none()
    }

    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    /// Whether the other host's kernel has taken all that was written, as it does even for a
    /// stopped process.
    pub fn is_acknowledged(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the request writes one int.
        let status =
            unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        status == 0 && unacknowledged == 0 && self.stream.peer_addr().is_ok()
    }

    pub fn queue(&mut self, frame: &Frame) {
        let bytes = encode(frame);
        self.outbox.extend((bytes.len() as u32).to_le_bytes());
        self.outbox.extend(bytes);
    }

    /// A failure to write is left for the reading side to find, after whatever came before it.
    pub fn flush(&mut self) {
        while self.is_proved() && !self.outbox.is_empty() {
            match self.stream.write(self.outbox.as_slices().0) {
                Ok(written) => drop(self.outbox.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => self.outbox.clear(),
            }
        }
        self.outbox.shrink_to(KEPT_CAPACITY);
    }

    /// Closing outright could reset the connection and lose what was last written.
    pub fn finish_writing(&mut self) {
        self.is_closing = true;
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Adds to `frames` all that has arrived, also when the connection then turns out to be over.
    pub fn read(
        &mut self,
        secret_for: impl Fn(&Claim) -> Option<Secret>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Refusal> {
        if let Some(handshake) = &mut self.handshake {
            if handshake.advance(&*self.stream, secret_for)?.is_none() {
                return Ok(());
            }
            self.handshake = None;
        }
        let end = self.stream.read_to_end(&mut self.inbox);
        let used = decode(&self.inbox, frames)?;
        self.inbox.drain(..used);
        if self.inbox.is_empty() {
            self.inbox.shrink_to(KEPT_CAPACITY);
        }
        match end {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(error.into()),
            Ok(_) => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        }
    }
}

/// Returns how many bytes made whole frames.
fn decode(bytes: &[u8], frames: &mut Vec<Frame>) -> io::Result<usize> {
    let mut rest = bytes;
    while let Some((length, body)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        if length > LARGEST_FRAME {
            return Err(io::Error::other("it sent an oversized message"));
        }
        let Some((frame, after)) = body.split_at_checked(length) else { break };
        let garbled = |_| io::Error::other("it sent a garbled message");
        frames.push(postcard::from_bytes(frame).map_err(garbled)?);
        rest = after;
    }
    Ok(bytes.len() - rest.len())
}
