//! What the shim asks about a tensor's geometry.

use crate::failure::{Failure, guarded};
use crate::ffi::{Kind, Span};
use rsccl_core::strided::{self, Strided};
use rsccl_core::{Buffer, Error};

pub fn extent(sizes: &[i64], strides: &[i64]) -> usize {
    Strided { sizes, strides }.extent()
}

pub fn overlaps_itself(sizes: &[i64], strides: &[i64]) -> bool {
    Strided { sizes, strides }.overlaps_itself()
}

pub fn split_rows(
    kind: Kind,
    whole: Span,
    element_bytes: usize,
    rows: usize,
    splits: &[i64],
    parts: &mut [Span],
) -> Result<(), Failure> {
    guarded(|| {
        let whole = Buffer { addr: whole.addr, count: whole.count };
        let found = strided::split_rows(whole, element_bytes, rows, splits).map_err(|error| {
            Error::invalid(format_args!("{}: {error}", crate::group::operation_name(kind)))
        })?;
        for (part, Buffer { addr, count }) in parts.iter_mut().zip(found) {
            *part = Span { addr, count };
        }
        Ok(())
    })
}
