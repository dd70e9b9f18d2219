//! A stream of bytes in memory.

use super::cursors::{Counter, Cursor};
use crate::streaming;
use rsccl_core::schedule::{Sizes, Span};

/// The other end gets to start on a long transfer after this many bytes.
const PIECE: usize = 32 * 1024;

/// One end of a ring buffer: the writer's counter, the reader's counter, then the data.
pub struct Ring {
    addr: usize,
    cursor: Cursor,
    writes: bool,
}

impl Ring {
    pub const HEADER: usize = 2 * size_of::<Counter>();

    /// # Safety
    /// `place` is aligned like a [`Counter`], zeroed before either end is used, longer than the
    /// header, outlives the ring, and has one end that `writes` and one that does not.
    pub unsafe fn new(place: Span, writes: bool) -> Self {
        let capacity = place.len - Self::HEADER;
        let cursor = if writes { Cursor::writer(capacity) } else { Cursor::reader(capacity) };
        Self { addr: place.addr, cursor, writes }
    }

    /// Copies from `spans` at the writing end, or into them at the reading end, as far as it can
    /// in one go. Returns the number of bytes.
    ///
    /// # Safety
    /// The spans are valid for that.
    pub unsafe fn transfer(&mut self, spans: &[Span]) -> usize {
        // SAFETY: `new` was promised that the counters are there.
        let [written, read] = unsafe { &*(self.addr as *const [Counter; 2]) };
        let (own, other) = if self.writes { (written, read) } else { (read, written) };
        let mut moved = 0;
        'spans: for span in spans {
            let mut rest = span.window(0, PIECE);
            while rest.len > 0 {
                let stretch = self.cursor.take(other, rest.len);
                if stretch.is_empty() {
                    break 'spans;
                }
                let inside = self.addr + Self::HEADER + stretch.start;
                let (from, to) =
                    if self.writes { (rest.addr, inside) } else { (inside, rest.addr) };
                let streams = self.writes && span.len > Sizes::TUNED.stream_above;
                let copy = if streams { streaming::copy } else { streaming::copy_plainly };
                // SAFETY: the stretch is this end's until it commits, and the span is the caller's.
                unsafe { copy(to, Span { addr: from, len: stretch.len() }) };
                moved += stretch.len();
                rest = rest.window(stretch.len(), usize::MAX);
            }
            if span.len > PIECE {
                break;
            }
        }
        if moved > 0 {
            self.cursor.commit(own);
        }
        moved
    }
}
