//! The libraries are loaded when a call first names a GPU.

use rsccl_core::Error;
use std::fmt::Display;

pub fn missing(library: &str, cause: impl Display) -> Error {
    Error::unsupported(format_args!("CUDA tensors need {library}, which did not load: {cause}"))
}
