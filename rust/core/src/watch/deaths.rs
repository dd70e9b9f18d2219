//! The ranks whose links have ended without a notice. Only their neighbours see that, and the
//! group's error should list them all.

use super::Message;
use super::overlay::Overlay;
use crate::Rank;
use std::collections::BTreeSet;

/// A host's deaths spread at once, and a crowd's in batches.
const FLOODS_PER_TICK: usize = 8;

#[derive(Default)]
pub(super) struct Deaths {
    known: BTreeSet<Rank>,
    untold: Vec<Rank>,
    floods: usize,
}

impl Deaths {
    pub fn all(&self) -> impl Iterator<Item = Rank> {
        self.known.iter().copied()
    }

    pub fn note(&mut self, ranks: &[Rank], overlay: &mut Overlay) {
        self.untold.extend(ranks.iter().filter(|rank| self.known.insert(**rank)));
        if self.floods < FLOODS_PER_TICK && !self.untold.is_empty() {
            self.floods += 1;
            overlay.flood(&Message::Died(std::mem::take(&mut self.untold)));
        }
    }

    pub fn tick(&mut self, overlay: &mut Overlay) {
        self.floods = 0;
        self.note(&[], overlay);
    }
}
