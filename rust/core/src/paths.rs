//! The settings that say over which links a group's tensors move, and in what form.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

macro_rules! setting {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[derive(Display, IntoStaticStr, VariantArray)]
        #[strum(serialize_all = "lowercase")]
        #[non_exhaustive]
        pub enum $name {
            /// rsccl chooses.
            #[default]
            Auto,
            $($(#[$about])* $variant),*
        }

        impl std::str::FromStr for $name {
            type Err = crate::Error;

            fn from_str(word: &str) -> crate::Result<Self> {
                parse(word)
            }
        }
    };
}

setting! {
    /// How CUDA tensors move within a host.
    LocalTransport {
        /// Through NCCL.
        Nccl,
        /// Through the peers' GPU memory.
        Peer,
        /// Through pinned host memory.
        Host,
    }
}

setting! {
    /// How CUDA tensors move between hosts.
    NetworkTransport {
        /// Through NCCL.
        Nccl,
        /// Over rsccl's own TCP streams.
        Tcp,
    }
}

setting! {
    /// Whether floating-point tensors are compressed on rsccl's own links. It changes no result.
    Compression {
        /// Wherever a link can.
        Lossless,
        /// Never.
        Off,
    }
}

fn parse<T: VariantArray + Copy + Into<&'static str>>(word: &str) -> crate::Result<T> {
    T::VARIANTS.iter().copied().find(|value| (*value).into() == word).ok_or_else(|| {
        let valid: Vec<&str> = T::VARIANTS.iter().map(|value| (*value).into()).collect();
        crate::Error::invalid(format_args!("{word} is not valid; use one of {}", valid.join(", ")))
    })
}

/// The three settings of a group. They are equal on all its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    /// Within a host.
    pub local: LocalTransport,
    /// Between hosts.
    pub network: NetworkTransport,
    /// On either.
    pub compression: Compression,
}
