//! What a plan asks of a stream.

use crate::Rank;
use crate::quantized::Conversion;
use crate::schedule::Span;

/// The bytes of an unrounded sum.
pub const PARTIAL: usize = 4;
/// Shares are a multiple of this many elements, so that each is aligned for wide loads.
pub const GRAIN: usize = 64;

/// Bytes to or from a peer. Those between two ranks meet in order.
pub type Transfer = (Rank, Span);

/// Bytes that every rank gets from `root`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub root: Rank,
    /// Where they are on the root.
    pub from: usize,
    pub to: Span,
}

/// Transfers that do not wait for each other. None is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exchange {
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
}

/// Within a host, ranks go by their index there.
#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Copy {
        from: usize,
        to: Span,
    },
    /// Between hosts.
    Exchange(Exchange),
    /// The same, but what arrives is added to `own`, which comes at `place` among the receives. Those
    /// give only a length. The terms may be unrounded sums, and the result is rounded.
    Sum {
        exchange: Exchange,
        own: Span,
        place: usize,
        is_partial: bool,
        output: usize,
    },
    HostExchange(Exchange),
    HostBroadcasts(Vec<Part>),
    /// All-gathers, each given as where this rank's bytes are, and where the first rank's go.
    HostGathers(Vec<(usize, Span)>),
    /// Adds up the host's terms, unrounded, once for each of this rank's `own`. The others lie
    /// `stride` bytes apart. Each sum's `terms` and `output` are `step` bytes after the last one's.
    HostSums {
        terms: usize,
        stride: usize,
        own: Vec<Span>,
        output: usize,
        step: usize,
    },
    Convert(Conversion),
    /// Rounds the sums at `from` to elements, or else writes zeros.
    Round {
        from: Option<usize>,
        to: Span,
    },
    /// Two rows of stages that may run at once.
    Beside {
        network: Vec<Stage>,
        host: Vec<Stage>,
    },
}

impl Exchange {
    pub(super) fn send(&mut self, to: Rank, span: Span) {
        self.sends.extend((span.len > 0).then_some((to, span)));
    }

    pub(super) fn receive(&mut self, from: Rank, span: Span) {
        self.receives.extend((span.len > 0).then_some((from, span)));
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }
}
