//! How elements are written on a link.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, IntoStaticStr, VariantArray};

/// The form in which a reduction's elements travel. All but the first are lossy: they send narrow
/// values with a scale for each block.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    FromRepr,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Codec {
    /// As they lie in memory.
    #[default]
    Plain,
    /// As `float8_e4m3fn`.
    Fp8,
    /// As 8-bit integers.
    Int8,
    /// As 4-bit integers.
    Int4,
}

impl Codec {
    /// Whether the result may differ from that of [`Plain`](Self::Plain).
    pub const fn is_lossy(self) -> bool {
        !matches!(self, Self::Plain)
    }
}
