use super::round_trip::RoundTrip;
use crate::{Private, Stream};
use rsccl_core::schedule::Span;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::slice;
use std::sync::Arc;

/// Keeps one system call short.
const MAX_BYTES: usize = 1 << 20;

/// What a driver that sleeps is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Traffic {
    Collectives,
    /// Sends and receives.
    Transfers,
}

/// A connection whose other end has proved that it belongs to the group.
#[derive(Clone)]
pub struct Socket {
    stream: Arc<Stream>,
    epoll: Arc<Private<OwnedFd>>,
}

impl Socket {
    /// The most spans that one call looks at.
    pub const MAX_SPANS: usize = 16;

    pub(super) fn new(stream: Stream, epoll: Arc<Private<OwnedFd>>) -> Self {
        Self { stream: Arc::new(stream), epoll }
    }

    pub(super) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Writes a prefix of `spans`, and returns its length.
    ///
    /// # Safety
    /// The spans are readable.
    pub unsafe fn write(&self, spans: &[Span]) -> io::Result<usize> {
        let (mut slices, mut used) = ([IoSlice::new(&[]); Self::MAX_SPANS], 0);
        for span in bounded(spans) {
            // SAFETY: the caller vouches for the span, and it is not empty, hence not null.
            slices[used] = IoSlice::new(unsafe { slice::from_raw_parts(span.addr as _, span.len) });
            used += 1;
        }
        let control = &mut SendAncillaryBuffer::default();
        match net::sendmsg(&*self.stream, &slices[..used], control, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            written => Ok(written?),
        }
    }

    /// Fills a prefix of `spans`, and returns its length. The end of the stream is an error.
    ///
    /// # Safety
    /// The spans are writable, and not all empty.
    pub unsafe fn read(&self, spans: &[Span]) -> io::Result<usize> {
        let mut slices: [_; Self::MAX_SPANS] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let mut used = 0;
        for span in bounded(spans) {
            // SAFETY: the caller vouches for the span, and it is not empty, hence not null.
            let bytes = unsafe { slice::from_raw_parts_mut(span.addr as _, span.len) };
            slices[used] = IoSliceMut::new(bytes);
            used += 1;
        }
        let control = &mut RecvAncillaryBuffer::default();
        match net::recvmsg(&*self.stream, &mut slices[..used], control, RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Ok(message) if message.bytes == 0 => {
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection"))
            }
            received => Ok(received?.bytes),
        }
    }

    /// Has the drivers of `traffic` woken, once, when the socket is ready.
    pub fn watch(&self, traffic: Traffic, reading: bool, writing: bool) {
        let mut flags = EventFlags::ONESHOT;
        flags.set(EventFlags::IN, reading);
        flags.set(EventFlags::OUT, writing);
        // If this fails the sleeper still looks again, only later.
        let token = EventData::new_u64(traffic as u64);
        let _ = epoll::modify(&*self.epoll, &*self.stream, token, flags);
    }

    /// How many written bytes the kernel has yet to transmit.
    pub fn untransmitted(&self) -> u64 {
        self.queued(libc::SIOCOUTQNSD as _) as u64
    }

    /// How many bytes the peer's host has acknowledged, and how many a second of late. Both are zero
    /// where the kernel does not tell.
    pub fn deliveries(&self) -> (u64, u64) {
        // `tcp_info` up to `tcpi_delivery_rate`, which is beyond the end of libc's.
        let mut info = [0_u64; 21];
        let (fd, mut len) = (self.stream.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        let place = info.as_mut_ptr().cast();
        // SAFETY: it stores at most `len` bytes.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &raw mut len) };
        let word = |offset: usize| {
            let bytes = info[offset / 8].to_ne_bytes();
            u64::from(u32::from_ne_bytes(
                *bytes[offset % 8..].first_chunk().expect("it is aligned"),
            ))
        };
        let [segment, unacknowledged, mean, variation, least] = [16, 24, 68, 72, 148].map(word);
        let round_trip = RoundTrip { mean, variation, least };
        (info[15], info[20].min(round_trip.highest_rate(segment * unacknowledged)))
    }

    /// With a mark, the socket is writable only when no more than that is untransmitted.
    pub fn set_low_water_mark(&self, mark: Option<u64>) {
        // The kernel wakes a writer below half of the option; zero restores its default. If this
        // fails, a sleeper merely wakes more often.
        let option = mark.map_or(0, |bytes| 2 * bytes as u32 + 1);
        let _ = socket2::SockRef::from(&*self.stream).set_tcp_notsent_lowat(option);
    }

    /// Whether closing would lose nothing. It discards unread input, because closing on top of that
    /// resets the connection.
    pub(super) fn is_settled(&self) -> bool {
        let mut sink = [0; 4096];
        match net::recv(&*self.stream, &mut sink, RecvFlags::empty()) {
            Err(Errno::AGAIN) => self.queued(libc::TIOCOUTQ as _) == 0,
            Ok((1.., _)) | Err(Errno::INTR) => false,
            Ok(_) | Err(_) => true,
        }
    }

    /// A count of outgoing bytes, or zero where the kernel does not tell.
    fn queued(&self, request: libc::Ioctl) -> libc::c_int {
        let mut bytes: libc::c_int = 0;
        // SAFETY: both requests store one int.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), request, &raw mut bytes) };
        bytes
    }
}

fn bounded(spans: &[Span]) -> impl Iterator<Item = Span> {
    let mut room = MAX_BYTES;
    let clipped = spans.iter().take(Socket::MAX_SPANS).map(move |span| {
        let span = span.window(0, room);
        room -= span.len;
        span
    });
    clipped.filter(|span| span.len > 0)
}
