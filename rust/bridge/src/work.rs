//! The engine's work, in the types that cxx can carry.

use crate::failure::{Failure, category, guarded};
use crate::ffi::{Callback, Category};
use crate::timeouts::positive_millis;
use cxx::UniquePtr;
use rsccl_engine::Stream;

pub struct Work(pub rsccl_engine::Work);

impl Work {
    pub fn poll(&self) -> Category {
        match self.0.poll() {
            None => Category::Pending,
            Some(Ok(_)) => Category::Fine,
            Some(Err(error)) => category(error),
        }
    }

    pub fn wait(&self, limit_ms: i64) -> Result<(), Failure> {
        let wait = || match positive_millis(limit_ms) {
            // The shim holds the buffers for as long as the call runs.
            Some(limit) if self.0.is_on_host() => self.0.wait_for(limit),
            limit => self.0.wait(limit),
        };
        guarded(wait).map(drop)
    }

    pub fn start_timeout(&self) {
        self.0.start_timeout();
    }

    pub fn is_next(&self) -> bool {
        self.0.is_next()
    }

    /// # Safety
    /// As for [`rsccl_engine::Work::order_stream`].
    pub unsafe fn order_stream(&self, stream: usize) -> Result<(), Failure> {
        // SAFETY: the conditions are the same.
        guarded(|| unsafe { self.0.order_stream(Stream(stream)) })
    }

    pub fn own_stream(&self, stream: &mut usize) -> Result<bool, Failure> {
        guarded(|| Ok(self.0.own_stream()?.map(|own| *stream = own.0).is_some()))
    }

    pub fn streams(&self) -> Vec<usize> {
        self.0.streams().into_iter().flatten().map(|stream| stream.0).collect()
    }

    pub fn source(&self) -> i64 {
        let source = self.0.poll().and_then(|outcome| outcome.as_ref().ok()?.source);
        source.map_or(-1, |rank| rank as i64)
    }

    pub fn duration_ms(&self) -> f32 {
        self.0.duration().map_or(-1.0, |duration| duration.as_secs_f32() * 1e3)
    }

    pub fn timeout_ms(&self) -> i64 {
        self.0.timeout().as_millis() as i64
    }

    pub fn sequence_number(&self) -> u64 {
        self.0.sequence_number()
    }

    pub fn on_finish(&self, callback: UniquePtr<Callback>) {
        self.0.on_finish(move || callback.run_or_log());
    }

    pub fn on_finish_aside(&self, job: UniquePtr<Callback>) {
        self.0.on_finish_aside(move || job.run_or_log());
    }
}
