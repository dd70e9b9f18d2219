use crate::{Buffer, DType};

pub(super) const CACHE_LINE: usize = 64;

/// `len` bytes at `addr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub addr: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { addr: 0, len: 0 };

    #[inline]
    pub const fn of(buffer: Buffer, dtype: DType) -> Self {
        Self { addr: buffer.addr, len: buffer.bytes(dtype) }
    }

    /// What lies in the `len` bytes that start `offset` bytes in. Past the end it is empty.
    #[inline]
    pub fn window(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { addr: self.addr + offset, len: len.min(self.len - offset) }
    }

    /// The length of the slices when the span is cut into `slices` between cache lines.
    /// The last ones may come out short or empty.
    #[inline]
    pub(super) fn slice_len(self, slices: usize) -> usize {
        self.len.div_ceil(slices).next_multiple_of(CACHE_LINE)
    }
}
