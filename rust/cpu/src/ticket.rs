use rsccl_core::{Completion, Done, Error, Rank};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, OnceLock};

/// One operation's share in a [`Completion`].
#[derive(Clone)]
pub struct Ticket {
    completion: Arc<Completion>,
    batch: Option<Arc<Batch>>,
}

struct Batch {
    unfinished: AtomicUsize,
    /// That of the first receive to finish.
    source: OnceLock<Rank>,
}

impl Ticket {
    /// A ticket to clone for each of `operations`.
    pub fn new(completion: Arc<Completion>, operations: usize) -> Self {
        let batch = || Batch { unfinished: AtomicUsize::new(operations), source: OnceLock::new() };
        Self { completion, batch: (operations > 1).then(|| Arc::new(batch())) }
    }

    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    pub fn succeed(self, mut source: Option<Rank>) {
        if let Some(batch) = &self.batch {
            if let Some(source) = source {
                batch.source.get_or_init(|| source);
            }
            if batch.unfinished.fetch_sub(1, AcqRel) > 1 {
                return;
            }
            source = batch.source.get().copied();
        }
        self.completion.finish(Ok(Done { source }));
    }

    /// Fails the whole batch, so none of it may be running any more.
    pub fn fail(self, error: &Error) {
        self.completion.finish(Err(error.clone()));
    }
}
