//! What all groups on one GPU share: its context, its pools and its kernels.

use super::kernels::Kernels;
use super::marker::Marker;
use super::pool::Pooled;
use crate::sys::{Cuda, Event, Nccl, Stream};
use parking_lot::Mutex;
use rsccl_core::Result;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

pub struct Device {
    pub ordinal: i32,
    pub cuda: &'static dyn Cuda,
    pub nccl: &'static dyn Nccl,
    pub kernels: Kernels,
    pub marker: Marker,
    /// Each peer link on the device holds a clone.
    pub peer_links: Arc<()>,
    /// Untimed, then timed.
    events: [Mutex<Vec<Event>>; 2],
    /// Normal, then high priority.
    streams: [Mutex<Vec<Stream>>; 2],
    words: Mutex<Vec<&'static AtomicU32>>,
    spare_word: OnceLock<Result<Pooled<&'static AtomicU32>>>,
}

impl Device {
    pub fn new(
        ordinal: i32,
        cuda: &'static dyn Cuda,
        nccl: &'static dyn Nccl,
        kernels: Kernels,
    ) -> &'static Self {
        let (marker, peer_links, events, streams, words, spare_word) = Default::default();
        Box::leak(Box::new(Self {
            ordinal,
            cuda,
            nccl,
            kernels,
            marker,
            peer_links,
            events,
            streams,
            words,
            spare_word,
        }))
    }

    /// Makes the device current on this thread until the guard drops.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        Ok(Entered(self.cuda.enter()?.then_some(self.cuda)))
    }

    /// The same for one of rsccl's own threads.
    pub fn enter_in_background(&self) -> Result<Entered> {
        let entered = self.enter()?;
        self.cuda.ignore_captures();
        Ok(entered)
    }

    #[inline]
    pub fn event(&'static self, timed: bool) -> Result<Pooled<Event>> {
        Pooled::take(&self.events[usize::from(timed)], || self.cuda.create_event(timed))
    }

    pub fn stream(&'static self, high_priority: bool) -> Result<Pooled<Stream>> {
        let pool = &self.streams[usize::from(high_priority)];
        Pooled::take(pool, || self.cuda.create_stream(high_priority))
    }

    /// A word of host memory that streams can write.
    pub fn word(&'static self) -> Result<Pooled<&'static AtomicU32>> {
        Pooled::take(&self.words, || {
            let page = self.cuda.shared_words()?;
            self.words.lock().extend(&page[1..]);
            Ok(&page[0])
        })
    }

    /// The address of a word that anyone may write and nobody reads.
    pub fn spare_word(&'static self) -> Result<usize> {
        let word = self.spare_word.get_or_init(|| self.word()).as_ref().map_err(Clone::clone)?;
        Ok(word.get().as_ptr() as usize)
    }
}

pub struct Entered(Option<&'static dyn Cuda>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(cuda) = self.0 {
            cuda.leave();
        }
    }
}
