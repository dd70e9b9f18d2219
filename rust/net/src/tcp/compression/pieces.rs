//! Takes a payload through a stream piece by piece, so that coding overlaps with the transfer.
//!
//! Both ends know the payload's length, and so that of each piece. A prefix can only choose a
//! shorter code for it.

use super::blocks::{Coder, Width, longest_code};
use super::gauge::Gauge;
use crate::tcp::Socket;
use rsccl_core::schedule::Span;
use rsccl_core::{Compression, DType};
use std::time::Instant;
use std::{io, slice};

pub(super) const PIECE: usize = 128 * 1024;
/// The length of the piece's bytes, with its [`Width`] in the highest byte if they are coded.
pub(super) const PREFIX: usize = 4;

/// What one turn did for a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    /// On the wire.
    pub bytes: usize,
    pub is_last: bool,
}

/// Where a payload stands at either end.
#[derive(Default)]
struct Position {
    /// The payload's bytes before the current piece.
    offset: usize,
    prefix: [u8; PREFIX],
    /// How much of the piece has passed, its prefix included.
    passed: usize,
    code: Vec<u8>,
}

impl Position {
    fn plain(&self, payload: Span) -> Span {
        payload.window(self.offset, PIECE)
    }

    fn prefix(&mut self) -> Span {
        Span { addr: self.prefix.as_mut_ptr() as usize, len: PREFIX }
    }

    fn code(&mut self) -> &mut [u8] {
        self.code.resize(longest_code(PIECE), 0);
        &mut self.code
    }

    /// Where the bytes that the prefix announces are, and their width if they are coded.
    fn body(&mut self, payload: Span) -> Option<(Span, Option<Width>)> {
        let (plain, [low, middle, high, width]) = (self.plain(payload), self.prefix);
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        if width == 0 {
            return (len == plain.len).then_some((plain, None));
        }
        let width = Width::from_repr(width).filter(|_| (1..plain.len).contains(&len))?;
        Some((Span { addr: self.code().as_mut_ptr() as usize, len }, Some(width)))
    }

    /// Goes on to the next piece, and says whether that is another payload's.
    fn finish_piece(&mut self, payload: Span) -> bool {
        let is_last = self.offset + PIECE >= payload.len;
        (self.offset, self.passed) = (if is_last { 0 } else { self.offset + PIECE }, 0);
        is_last
    }
}

/// The sending end of one connection. It takes one payload at a time.
#[derive(Default)]
pub struct Encoder {
    mode: Compression,
    gauge: Gauge,
    position: Position,
    is_prepared: bool,
}

impl Encoder {
    /// A shorter payload spends its time on latency, and always goes plain.
    pub const SHORTEST: usize = 32 * 1024;

    pub fn new(mode: Compression) -> Self {
        Self { mode, ..Self::default() }
    }

    /// The width to [`write`](Self::write) a payload with, unless it is to go plain and whole.
    #[inline]
    pub fn plan(&mut self, socket: Option<&Socket>, dtype: DType, bytes: usize) -> Option<Width> {
        let width = Width::of(dtype).filter(|_| bytes >= Self::SHORTEST)?;
        match self.mode {
            Compression::Off => None,
            Compression::Lossless => Some(width),
            // Between pieces, a new link can be measured.
            _ if !self.gauge.knows_link() => Some(width),
            _ => {
                self.gauge.note_deliveries(socket?.deliveries());
                (!self.gauge.skips(bytes.div_ceil(PIECE))).then_some(width)
            }
        }
    }

    /// Writes some more of `payload`.
    ///
    /// # Safety
    /// The payload is readable, and is the same until its last stride.
    pub unsafe fn write(
        &mut self,
        socket: &Socket,
        payload: Span,
        width: Width,
    ) -> io::Result<Stride> {
        // SAFETY: the conditions are the same, and the other spans are this encoder's.
        unsafe { self.write_to(payload, width, || socket.deliveries(), |it| socket.write(it)) }
    }

    pub(super) unsafe fn write_to(
        &mut self,
        payload: Span,
        width: Width,
        deliveries: impl FnOnce() -> (u64, u64),
        write: impl FnOnce(&[Span]) -> io::Result<usize>,
    ) -> io::Result<Stride> {
        if !std::mem::replace(&mut self.is_prepared, true) {
            let Span { addr, len } = self.position.plain(payload);
            // SAFETY: the caller vouches for the payload.
            self.prepare(unsafe { slice::from_raw_parts(addr as _, len) }, width, deliveries);
        }
        let position = &mut self.position;
        let (body, _) = position.body(payload).expect("the prefix is this end's own");
        let prefix = position.prefix().window(position.passed, PREFIX);
        let bytes = write(&[prefix, body.window(position.passed.saturating_sub(PREFIX), PIECE)])?;
        position.passed += bytes;
        self.is_prepared = position.passed < PREFIX + body.len;
        Ok(Stride { bytes, is_last: !self.is_prepared && position.finish_piece(payload) })
    }

    fn prepare(&mut self, plain: &[u8], width: Width, deliveries: impl FnOnce() -> (u64, u64)) {
        let is_forced = self.mode == Compression::Lossless;
        if !is_forced {
            self.gauge.note_deliveries(deliveries());
        }
        let mut prefix = plain.len() as u32;
        if is_forced || !self.gauge.skips(1) {
            let (code, start) = (self.position.code(), Instant::now());
            let len = Coder::best().encode(width, plain, code);
            self.gauge.note_try(plain.len().saturating_sub(len), start.elapsed());
            if len < plain.len() {
                prefix = len as u32 | (width as u32) << 24;
            }
        }
        self.position.prefix = prefix.to_le_bytes();
    }
}

/// The receiving end of one connection. It takes one payload at a time.
#[derive(Default)]
pub struct Decoder(Position);

impl Decoder {
    /// Fills some more of `payload`, and reads nothing that follows it.
    ///
    /// # Safety
    /// The payload is writable, and is the same until its last stride.
    pub unsafe fn read(&mut self, socket: &Socket, payload: Span) -> io::Result<Stride> {
        // SAFETY: the conditions are the same, and the other spans are this decoder's.
        unsafe { self.read_from(payload, |span| socket.read(&[span])) }
    }

    pub(super) unsafe fn read_from(
        &mut self,
        payload: Span,
        mut read: impl FnMut(Span) -> io::Result<usize>,
    ) -> io::Result<Stride> {
        let malformed =
            || io::Error::new(io::ErrorKind::InvalidData, "it sent a malformed message");
        let (position, mut bytes) = (&mut self.0, 0);
        if position.passed < PREFIX {
            bytes = read(position.prefix().window(position.passed, PREFIX))?;
        }
        let Some(filled) = (position.passed + bytes).checked_sub(PREFIX) else {
            position.passed += bytes;
            return Ok(Stride { bytes, is_last: false });
        };
        let (body, width) = position.body(payload).ok_or_else(malformed)?;
        bytes += read(body.window(filled, PIECE))?;
        position.passed += bytes;
        if position.passed < PREFIX + body.len {
            return Ok(Stride { bytes, is_last: false });
        }
        if let Some(width) = width {
            let Span { addr, len } = position.plain(payload);
            // SAFETY: the caller vouches for the payload.
            let values = unsafe { slice::from_raw_parts_mut(addr as _, len) };
            Coder::best()
                .decode(width, &position.code[..body.len], values)
                .ok_or_else(malformed)?;
        }
        Ok(Stride { bytes, is_last: position.finish_piece(payload) })
    }
}
