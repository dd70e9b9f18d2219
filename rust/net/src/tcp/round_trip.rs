//! What a connection's round trip says of its link. Behind a shaper the kernel's own rate stays at
//! that of a burst, but the queue shows here.

/// What a sender of long messages writes at once, even if all earlier bytes have arrived.
const LEAST_BURST_BYTES: u64 = 128 << 10;

/// In microseconds, as the kernel smooths them.
pub struct RoundTrip {
    pub mean: u64,
    pub variation: u64,
    pub least: u64,
}

impl RoundTrip {
    /// In bytes a second: a faster link would not keep `in_flight` bytes waiting so long.
    pub fn highest_rate(&self, in_flight: u64) -> u64 {
        // A delayed acknowledgement raises the variation by more than the mean.
        let queued = self.mean.saturating_sub(self.variation + self.least);
        let bytes = in_flight.max(LEAST_BURST_BYTES);
        bytes.saturating_mul(1_000_000).checked_div(queued).unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::RoundTrip;

    #[test]
    fn a_queue_bounds_the_rate_and_distance_or_a_delayed_acknowledgement_does_not() {
        let megabytes = |mean, variation, least, in_flight| {
            RoundTrip { mean, variation, least }.highest_rate(in_flight) / 1_000_000
        };
        assert_eq!(megabytes(1100, 90, 10, 0), 131);
        assert_eq!(megabytes(1100, 90, 10, 4_000_000), 4000);
        for (mean, variation, least) in [(30, 15, 5), (5156, 10_235, 7), (20_010, 30, 20_000)] {
            assert!(megabytes(mean, variation, least, 0) > 10_000);
        }
    }
}
