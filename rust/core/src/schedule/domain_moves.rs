//! Moving bytes among the members of a domain. Each of these takes at least one round.

use super::collective::Collective;
use super::{Fabric, Layout, Span, Step};

impl<F: Fabric> Collective<'_, F> {
    /// Every member's `input` arrives in everyone's `part(member)`.
    pub async fn share(&mut self, input: Span, part: impl Fn(usize) -> Span) -> Step {
        let layout = self.layout;
        let longest = (0..self.members).map(|member| part(member).len).max().unwrap_or(0);
        let piece = self.piece(longest, layout.broadcast_capacity());
        let own = part(self.me);
        // Several readers share what the first has fetched, and a pair that swaps is as fast without.
        let is_one_way = self.members == 2 && part(1 - self.me).len == 0;
        let streams = is_one_way && input.len > layout.sizes.stream_above;
        let mut offset = 0;
        loop {
            let (round, outgoing) = (self.round(), input.window(offset, piece));
            if self.members > 1 {
                let slot = layout.broadcast_slot(self.me, round, longest);
                if streams { self.fabric.stream(slot, outgoing) } else { self.copy(slot, outgoing) }
            }
            self.publish(0);
            self.copy(own.window(offset, piece).addr, outgoing);
            self.finish_round().await?;
            for peer in self.peers() {
                self.fill(
                    part(peer).window(offset, piece),
                    layout.broadcast_slot(peer, round, longest),
                );
            }
            offset += piece;
            if offset >= longest {
                return Ok(());
            }
        }
    }

    /// The `input` of the member `root` arrives in everyone's `output`.
    pub fn spread(&mut self, root: usize, input: Span, output: Span) -> impl Future<Output = Step> {
        let input = if self.me == root { input } else { Span::EMPTY };
        self.share(input, move |member| if member == root { output } else { Span::EMPTY })
    }

    /// Each member's `outgoing(peer)` arrives in that peer's `incoming(member)`. Only the receiver
    /// learns whether their lengths agree, in the first round. Returns the number of rounds.
    pub async fn pass(
        &mut self,
        outgoing: impl Fn(usize) -> Option<Span>,
        incoming: impl Fn(usize) -> Option<Span>,
    ) -> Result<usize, Box<super::Fault>> {
        let piece = if self.members == 1 { self.layout.sizes.scratch } else { self.layout.slot };
        let window = |span: Option<Span>, index: usize| {
            span.map_or(Span::EMPTY, |span| span.window(index * piece, piece))
        };
        let (own_from, own_to) = (outgoing(self.me), incoming(self.me));
        let mut longest = own_from.map_or(0, |span| span.len);
        for peer in self.peers() {
            if let Some(span) = outgoing(peer) {
                longest = longest.max(span.len);
                self.fabric.store_word(Layout::label(self.slot(peer)), span.len as u64);
                self.copy(self.slot(peer), span.window(0, piece));
            }
        }
        let mut rounds = 0;
        loop {
            self.publish(longest as u64);
            self.copy(window(own_to, rounds).addr, window(own_from, rounds));
            self.finish_round().await?;
            if rounds == 0 {
                longest = self.words.iter().fold(0, |longest, &word| longest.max(word as usize));
                self.check_labels(&incoming)?;
            }
            for peer in self.peers() {
                let slot = self.slot(peer);
                self.fill(window(incoming(peer), rounds), slot);
                self.copy(slot, window(outgoing(peer), rounds + 1));
            }
            rounds += 1;
            if rounds * piece >= longest {
                return Ok(rounds);
            }
        }
    }

    fn check_labels(&self, incoming: impl Fn(usize) -> Option<Span>) -> Step {
        for peer in self.peers() {
            if let Some(expected) = incoming(peer) {
                let sent = self.fabric.load_word(Layout::label(self.slot(peer)));
                self.check_neighbour(peer, expected.len, self.envelope(sent as usize))?;
            }
        }
        Ok(())
    }
}
