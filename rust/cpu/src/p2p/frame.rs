//! The wire format of sends and receives.

use crate::pipe::Pipe;
use rsccl_core::DType;
use rsccl_core::schedule::Span;
use rsccl_net::tcp::compression::{Encoder, Width};
use std::io;

/// A message up to this long is sent without waiting for its receive, if the window allows.
pub const EAGER_BYTES: usize = 64 * 1024;
/// What a receiver holds at most of one sender's unmatched messages, counted by [`Label::cost`].
pub const WINDOW: usize = 1 << 20;
/// How many of one sender's longer messages can be announced and unmatched.
pub const MAX_OFFERS: usize = 1 << 16;

/// A whole cache line, so that the payload behind a frame stays aligned for copying.
pub const FRAME_BYTES: usize = 64;

/// What a receive is matched and compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub tag: i32,
    pub dtype: DType,
    pub bytes: u64,
}

impl Label {
    /// The share of the window that the message takes, with something for its bookkeeping.
    pub fn cost(self) -> usize {
        self.bytes as usize + 128
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A short message. Its payload follows.
    Eager(Label),
    /// Announces a message.
    Offer { label: Label, id: u64 },
    /// The payload of an accepted offer follows. They come in the order of acceptance.
    Payload { id: u64, is_in_pieces: bool },
    /// From the receiver: a receive has matched the offer.
    Accept { id: u64 },
    /// From the receiver: so much of the window is free again.
    Credit { cost: u64 },
}

impl Frame {
    pub fn encode(self) -> [u8; FRAME_BYTES] {
        let (code, label, number, extra) = match self {
            Self::Eager(label) => (1, Some(label), 0, 0_u64),
            Self::Offer { label, id } => (2, Some(label), id, 0),
            Self::Payload { id, is_in_pieces } => (3, None, id, is_in_pieces.into()),
            Self::Accept { id } => (4, None, id, 0),
            Self::Credit { cost } => (5, None, cost, 0),
        };
        let mut bytes = [0; FRAME_BYTES];
        bytes[0] = code;
        bytes[16..24].copy_from_slice(&number.to_le_bytes());
        bytes[24..32].copy_from_slice(&extra.to_le_bytes());
        if let Some(label) = label {
            bytes[1] = label.dtype as u8;
            bytes[4..8].copy_from_slice(&label.tag.to_le_bytes());
            bytes[8..16].copy_from_slice(&label.bytes.to_le_bytes());
        }
        bytes
    }

    /// Accepts only what [`Self::encode`] can have written, and no eager message over the limit.
    pub fn decode(bytes: &[u8; FRAME_BYTES]) -> Option<Self> {
        let word =
            |at: usize| u64::from_le_bytes(*bytes[at..].first_chunk().expect("in the frame"));
        let dtype = *DType::ALL.get(usize::from(bytes[1]))?;
        let (label, number) =
            (Label { tag: (word(0) >> 32) as i32, dtype, bytes: word(8) }, word(16));
        let frame = match bytes[0] {
            1 if label.bytes <= EAGER_BYTES as u64 => Self::Eager(label),
            2 => Self::Offer { label, id: number },
            3 => Self::Payload { id: number, is_in_pieces: word(24) != 0 },
            4 => Self::Accept { id: number },
            5 => Self::Credit { cost: number },
            _ => return None,
        };
        (frame.encode() == *bytes).then_some(frame)
    }
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a malformed message")
}

/// Collects a frame that may arrive in fragments.
pub struct FrameReader {
    bytes: [u8; FRAME_BYTES],
    filled: usize,
}

impl Default for FrameReader {
    fn default() -> Self {
        Self { bytes: [0; FRAME_BYTES], filled: 0 }
    }
}

impl FrameReader {
    pub fn next(&mut self, pipe: &mut Pipe) -> io::Result<Option<Frame>> {
        let rest = &mut self.bytes[self.filled..];
        // SAFETY: the span is part of `self`.
        self.filled +=
            unsafe { pipe.read(Span { addr: rest.as_mut_ptr() as _, len: rest.len() }) }?;
        if self.filled < FRAME_BYTES {
            return Ok(None);
        }
        self.filled = 0;
        Frame::decode(&self.bytes).map(Some).ok_or_else(malformed)
    }
}

/// A frame and its payload, on their way out.
pub struct OutgoingFrame {
    header: [u8; FRAME_BYTES],
    payload: Span,
    written: usize,
    /// A payload that follows in pieces, until it has.
    pieces: Option<(Span, Width)>,
}

impl OutgoingFrame {
    pub fn new(frame: Frame, payload: Span) -> Self {
        Self { header: frame.encode(), payload, written: 0, pieces: None }
    }

    /// For a socket.
    pub fn in_pieces(id: u64, payload: Span, width: Width) -> Self {
        let frame = Self::new(Frame::Payload { id, is_in_pieces: true }, Span::EMPTY);
        Self { pieces: Some((payload, width)), ..frame }
    }

    pub fn is_written(&self) -> bool {
        self.written == FRAME_BYTES + self.payload.len && self.pieces.is_none()
    }

    /// Writes some more, and returns how much.
    ///
    /// # Safety
    /// The payload is readable.
    pub unsafe fn write(&mut self, pipe: &mut Pipe) -> io::Result<usize> {
        let header = Span { addr: self.header.as_ptr() as usize, len: FRAME_BYTES };
        let rest = [
            header.window(self.written, usize::MAX),
            self.payload.window(self.written.saturating_sub(FRAME_BYTES), usize::MAX),
        ];
        // SAFETY: the header is part of `self`, and the caller vouches for the payload.
        let written = unsafe { pipe.write(&rest) }?;
        self.written += written;
        Ok(written)
    }

    /// The same for a frame whose payload may be in pieces.
    ///
    /// # Safety
    /// The payload is readable.
    pub unsafe fn write_with(
        &mut self,
        pipe: &mut Pipe,
        encoder: &mut Encoder,
    ) -> io::Result<usize> {
        let pieces = self.pieces.filter(|_| self.written == FRAME_BYTES);
        let Some(((payload, width), socket)) = pieces.zip(pipe.socket()) else {
            // SAFETY: the conditions are the same.
            return unsafe { self.write(pipe) };
        };
        // SAFETY: as above.
        let stride = unsafe { encoder.write(socket, payload, width) }?;
        self.pieces.take_if(|_| stride.is_last);
        Ok(stride.bytes)
    }
}
