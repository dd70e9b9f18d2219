//! Judges for `auto` whether coding a piece saves more time on the wire than it costs.

use std::time::Duration;

/// Above this many bytes a second, a core is busy enough with TCP alone.
const FASTEST_LINK: u64 = 2_000_000_000;
const SAMPLES: usize = 5;
/// Until so many more bytes have arrived, the kernel's rate is no news.
const BETWEEN_SAMPLES: u64 = 32 * 1024;
/// The most pieces that go plain between two tries.
const LONGEST_REST: usize = 256;

#[derive(Default)]
pub struct Gauge {
    /// The connection's latest rates, in bytes a second.
    rates: [u64; SAMPLES],
    samples: usize,
    sampled_at: u64,
    /// How many pieces go plain before the next try, and how many did before the last.
    rest: usize,
    last_rest: usize,
}

impl Gauge {
    /// A link whose kernel tells no rate counts as fast.
    pub fn note_deliveries(&mut self, (bytes, rate): (u64, u64)) {
        if rate == 0 || bytes >= self.sampled_at + BETWEEN_SAMPLES {
            self.rates[self.samples % SAMPLES] = if rate == 0 { u64::MAX } else { rate };
            (self.samples, self.sampled_at) = (self.samples + 1, bytes);
        }
    }

    pub fn knows_link(&self) -> bool {
        self.samples >= SAMPLES
    }

    /// The median, since a late receiver makes a sample too low, and a shaper's burst too high.
    fn rate(&self) -> u64 {
        let mut rates = self.rates;
        *rates.select_nth_unstable(SAMPLES / 2).1
    }

    /// Whether so many pieces can go plain without a try among them. They then count as sent.
    pub fn skips(&mut self, pieces: usize) -> bool {
        if !self.knows_link() || self.rate() > FASTEST_LINK {
            return true;
        }
        self.rest.checked_sub(pieces).map(|left| self.rest = left).is_some()
    }

    /// A piece has been coded in `time`, and came out shorter by `saved` bytes. Decoding is quicker,
    /// and passes while the next piece is on the wire.
    pub fn note_try(&mut self, saved: usize, time: Duration) {
        let wins = saved as f64 / self.rate() as f64 > time.as_secs_f64();
        self.last_rest = if wins { 0 } else { (2 * self.last_rest).clamp(1, LONGEST_REST) };
        self.rest = self.last_rest;
    }
}
