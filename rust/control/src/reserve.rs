//! Descriptors that are kept back, so that a rank which has run out can still tell the others so.

use rsccl_os::descriptor;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

const SPARES: usize = 4;
/// How long a connection may wait for a descriptor, which another thread may be about to close.
const GRACE: Duration = Duration::from_secs(1);

pub struct Reserve {
    spares: Vec<File>,
    /// Since when every connection has lacked a descriptor, and when one last did.
    shortage: Option<(Instant, Instant)>,
}

impl Reserve {
    pub fn new() -> Self {
        let mut reserve = Self { spares: Vec::new(), shortage: None };
        (0..SPARES).for_each(|_| reserve.take_back());
        reserve
    }

    /// Runs `open`, and gives up spares for it if need be.
    pub fn open<T>(&mut self, open: impl Fn() -> io::Result<T>) -> io::Result<T> {
        loop {
            let opened = open();
            if !opened.as_ref().is_err_and(descriptor::is_at_limit) {
                return opened;
            }
            if self.spares.pop().is_none() {
                let (now, lasting) = (Instant::now(), self.shortage);
                let lasting = lasting.filter(|(_, last)| now - *last < 2 * GRACE);
                self.shortage = Some((lasting.map_or(now, |(first, _)| first), now));
                return opened;
            }
        }
    }

    /// Comes after a connection has closed.
    pub fn take_back(&mut self) {
        if self.spares.len() < SPARES {
            self.spares.extend(descriptor::open(|| File::open("/dev/null")));
        }
    }

    /// Whether a connection has just failed, even with the spares.
    pub fn is_short(&self) -> bool {
        self.shortage.is_some_and(|(_, last)| last.elapsed() < GRACE)
    }

    /// Whether connections have kept failing, even with the spares.
    pub fn is_exhausted(&self) -> bool {
        self.shortage.is_some_and(|(first, last)| last - first >= GRACE) && self.is_short()
    }
}
