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

/// Whether any two of `parts` share memory. It allocates only for many parts that are out of order.
pub fn any_overlap(parts: &[Buffer], dtype: DType) -> bool {
    const FEW: usize = 32;
    let ascend = |parts: &[Buffer]| parts.is_sorted_by(|a, b| a.addr + a.bytes(dtype) <= b.addr);
    if ascend(parts) {
        return false;
    }
    if parts.len() <= FEW {
        let meets_earlier = |at: usize| parts[..at].iter().any(|it| it.overlaps(parts[at], dtype));
        return (1..parts.len()).any(meets_earlier);
    }
    let mut sorted: Vec<_> = parts.iter().copied().filter(|part| part.count > 0).collect();
    sorted.sort_unstable_by_key(|part| part.addr);
    !ascend(&sorted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_found_among_few_parts_and_many_in_any_order() {
        for count in [3, 100] {
            let mut parts: Vec<_> =
                (0..count).map(|at| Buffer { addr: 8 * at, count: 2 }).collect();
            parts.reverse();
            parts.push(Buffer { addr: 4, count: 0 });
            assert!(!any_overlap(&parts, DType::F32));
            parts.insert(0, Buffer { addr: 4, count: 1 });
            assert!(any_overlap(&parts, DType::F32));
        }
    }
}
