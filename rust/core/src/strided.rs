//! The geometry of a strided tensor: how far it reaches, whether it overlaps itself, and how split
//! sizes divide its rows.

use crate::{Buffer, Error, Result};

/// The sizes and strides of a tensor that is not empty, in elements. None is negative.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a> {
    /// The length of each dimension.
    pub sizes: &'a [i64],
    /// The step of each dimension.
    pub strides: &'a [i64],
}

impl Strided<'_> {
    /// The stride and size of each dimension that has more than one index.
    fn dims(self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let dims = self.strides.iter().zip(self.sizes);
        dims.filter(|(_, size)| **size > 1).map(|(stride, size)| (*stride as usize, *size as usize))
    }

    /// The number of elements from the first in memory to the last.
    pub fn extent(self) -> usize {
        extent(self.dims())
    }

    /// Whether two indices name one element. Torch's own test knows only strides of zero, and
    /// misses `unfold` and its kin.
    pub fn overlaps_itself(self) -> bool {
        if self.dims_nest() {
            return false;
        }
        let count = self.dims().fold(1_usize, |count, (_, size)| count.saturating_mul(size));
        if count > self.extent() {
            return true;
        }
        // Dimensions can interleave without meeting, and only a walk tells.
        let dims: Vec<_> = self.dims().collect();
        revisits(&dims, 0, &mut vec![0; self.extent().div_ceil(64)])
    }

    /// Whether each dimension steps over all those with smaller strides, as in any slice or
    /// permutation of a contiguous tensor.
    fn dims_nest(self) -> bool {
        let dims = self.dims().enumerate();
        dims.clone().all(|(outer, (step, _))| {
            let inner = dims.clone().filter(|&(dim, (stride, _))| dim != outer && stride <= step);
            step >= extent(inner.map(|(_, dim)| dim))
        })
    }
}

fn extent(dims: impl Iterator<Item = (usize, usize)>) -> usize {
    1 + dims.map(|(stride, size)| stride * (size - 1)).sum::<usize>()
}

/// Marks the elements that `dims` reach from `offset` in the bit set `seen`, until one is marked twice.
fn revisits(dims: &[(usize, usize)], offset: usize, seen: &mut [u64]) -> bool {
    let Some((&(stride, size), rest)) = dims.split_first() else {
        let (word, bit) = (&mut seen[offset / 64], 1 << (offset % 64));
        return std::mem::replace(word, *word | bit) & bit != 0;
    };
    (0..size).any(|index| revisits(rest, offset + index * stride, seen))
}

/// The consecutive parts of a contiguous buffer of `rows` rows, with `splits` rows each.
#[inline]
pub fn split_rows(
    whole: Buffer,
    element_bytes: usize,
    rows: usize,
    splits: &[i64],
) -> Result<impl Iterator<Item = Buffer>> {
    let add = |total: usize, split: &i64| total.checked_add(usize::try_from(*split).ok()?);
    if splits.iter().try_fold(0, add) != Some(rows) {
        let reason = format_args!("the split sizes {splits:?} do not add up to {rows} rows");
        return Err(Error::invalid(reason));
    }
    let row_length = whole.count.checked_div(rows).unwrap_or(0);
    Ok(splits.iter().scan(whole.addr, move |next, split| {
        let part = Buffer { addr: *next, count: row_length * *split as usize };
        *next += part.count * element_bytes;
        Some(part)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    #[test]
    fn windows_overlap_and_interleaved_dimensions_need_not() {
        let overlaps = |sizes, strides| Strided { sizes, strides }.overlaps_itself();
        assert!(overlaps(&[3, 4], &[2, 1]));
        assert!(overlaps(&[1 << 40, 1 << 40], &[0, 0]));
        assert!(overlaps(&[4, 3], &[20, 30]));
        assert!(!overlaps(&[3, 2], &[2, 3]));
        assert!(!overlaps(&[1, 4], &[0, 1]));
    }

    #[test]
    fn splits_that_do_not_add_up_are_refused() {
        let refusal = |splits| split_rows(Buffer { addr: 8, count: 6 }, 4, 3, splits).err();
        let message = refusal(&[1, 1]).unwrap().message;
        assert_eq!(message, "the split sizes [1, 1] do not add up to 3 rows");
        assert!(refusal(&[4, -1]).is_some());
        assert!(refusal(&[i64::MAX, i64::MAX, 5]).is_some());
    }

    proptest! {
        #[test]
        fn extent_and_overlap_agree_with_a_list_of_all_offsets(
            dims in vec((1_i64..5, 0_i64..40), 0..5),
        ) {
            let offsets = dims.iter().fold(vec![0], |offsets: Vec<i64>, &(size, stride)| {
                offsets.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect()
            });
            let distinct: BTreeSet<_> = offsets.iter().collect();
            let (sizes, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
            let tensor = Strided { sizes: &sizes, strides: &strides };
            prop_assert_eq!(tensor.extent() as i64, **distinct.last().unwrap() + 1);
            prop_assert_eq!(tensor.overlaps_itself(), distinct.len() < offsets.len());
        }

        #[test]
        fn parts_tile_the_buffer(splits in vec(0_i64..4, 1..6), row_length in 0_usize..4) {
            let rows = splits.iter().sum::<i64>() as usize;
            let whole = Buffer { addr: 64, count: rows * row_length };
            let parts: Vec<_> = split_rows(whole, 2, rows, &splits).unwrap().collect();
            prop_assert_eq!(parts.len(), splits.len());
            let mut next = whole.addr;
            for (part, split) in parts.iter().zip(&splits) {
                prop_assert_eq!(*part, Buffer { addr: next, count: *split as usize * row_length });
                next += 2 * part.count;
            }
        }
    }
}
