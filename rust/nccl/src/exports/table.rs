//! The forms that an exported function takes.

use crate::communicator::Communicator;
use crate::failure::{Failure, Result};
use crate::handle::Handle;
use rsccl_nccl_sys::Comm;
use std::sync::Arc;

/// Functions whose body gives a `Result`.
macro_rules! export {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> rsccl_nccl_sys::Status {
            $crate::failure::answer(stringify!($name), || $body)
        }
    )*};
}

/// Functions of a communicator: `|handle|` serves this library's, and the real NCCL the rest. They
/// are `grouped` if they can be part of a group, and else `immediate`.
macro_rules! served {
    (immediate $(fn $name:ident($($arg:ident: $type:ty),*) $comm:ident => |$handle:ident| $body:expr;)*) => {
        $crate::exports::table::export! {$(
            fn $name($($arg: $type),*) {
                match $crate::exports::table::own($comm)? {
                    Some($handle) => $body,
                    None => $crate::real::real!($name($($arg: $type),*)),
                }
            }
        )*}
    };
    (grouped $(fn $name:ident($($arg:ident: $type:ty),*) $comm:ident => |$handle:ident| $body:expr;)*) => {
        $crate::exports::table::export! {$(
            fn $name($($arg: $type),*) {
                $crate::grouping::member(|| match $crate::exports::table::own($comm)? {
                    Some($handle) => $body,
                    None => {
                        $crate::grouping::include_real(None)?;
                        $crate::real::real!($name($($arg: $type),*))
                    }
                })
            }
        )*}
    };
}

pub(super) use {export, served};

#[inline]
pub fn own(comm: Comm) -> Result<Option<&'static Handle>> {
    if comm == 0 {
        Err(Failure::argument("the communicator is null"))
    } else {
        Ok(Handle::of(comm))
    }
}

/// While it is held, an abort knows that a call is under way.
pub type Kept = Option<Arc<Communicator>>;

/// The real NCCL's communicator for a call that only it can serve.
pub fn real_of(comm: Comm) -> Result<(Comm, Kept)> {
    let kept = own(comm)?.map(Handle::get).transpose()?;
    Ok((kept.as_ref().map_or(Ok(comm), |own| own.real()?)?, kept))
}
