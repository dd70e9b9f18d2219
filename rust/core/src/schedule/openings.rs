//! Moves across domains that need no separate agreement, because their own messages open the call.
//!
//! A call opens with a round in each domain, then the butterfly's steps, then another round.

use super::collective::Collective;
use super::network_reductions::Area;
use super::span::CACHE_LINE;
use super::{Fabric, Span, Step};
use crate::Rank;

impl<F: Fabric> Collective<'_, F> {
    /// The butterfly's steps on this rank's rail, after which every domain holds the spans that
    /// each has `carried`.
    pub async fn gather_in_opening<I: Iterator<Item = Span>>(
        &mut self,
        carried: impl Fn(usize) -> I,
    ) -> Step {
        let (butterfly, here) = (self.topology.butterfly(), self.topology.domain());
        let (vrank, domains) = (butterfly.vrank_of(here), self.topology.domains());
        let all_but =
            |domain| (0..domains).filter(move |other| *other != domain).flat_map(&carried);
        if butterfly.proxy(vrank) != here {
            let proxy = self.on_rail(butterfly.proxy(vrank));
            self.queue_all(Self::send, proxy, carried(here));
            self.queue_all(Self::receive, proxy, all_but(here));
            return self.flush().await;
        }
        if let Some(extra) = butterfly.extra(vrank) {
            self.queue_all(Self::receive, self.on_rail(extra), carried(extra));
            self.flush().await?;
        }
        for step in 0..butterfly.steps {
            let held_by = |vrank: usize| {
                let first = vrank >> step << step;
                (butterfly.proxy(first)..butterfly.proxy(first + (1 << step))).flat_map(&carried)
            };
            let other = vrank ^ 1 << step;
            let peer = self.on_rail(butterfly.proxy(other));
            self.queue_all(Self::send, peer, held_by(vrank));
            self.queue_all(Self::receive, peer, held_by(other));
            self.flush().await?;
        }
        if let Some(extra) = butterfly.extra(vrank) {
            self.queue_all(Self::send, self.on_rail(extra), all_but(extra));
            self.flush().await?;
        }
        Ok(())
    }

    /// A step with nothing to carry still has a message, for the signature.
    fn queue_all(
        &mut self,
        queue: fn(&mut Self, Rank, Span),
        peer: Rank,
        spans: impl Iterator<Item = Span>,
    ) {
        let mut spans = spans.filter(|span| span.len > 0);
        queue(self, peer, spans.next().unwrap_or(Span::EMPTY));
        spans.for_each(|span| queue(self, peer, span));
    }

    pub async fn broadcast_in_opening(&mut self, root: Rank, input: Span, output: Span) -> Step {
        let (origin, root_member) = self.topology.place(root);
        let is_origin = self.topology.domain() == origin;
        let (early, late) = if is_origin { (output, Span::EMPTY) } else { (Span::EMPTY, output) };
        self.spread(root_member, if is_origin { input } else { Span::EMPTY }, early).await?;
        if self.me == 0 {
            self.gather_in_opening(|domain| (domain == origin).then_some(output).into_iter())
                .await?;
        }
        self.spread(0, late, late).await
    }

    /// An all-to-all among so few that each rank sends to all at once. A rank in any other call then
    /// hears from its partners in the butterfly, as it expects.
    ///
    /// Each rank also sends its *balance*: the digests of the lengths that it gives, less those of the
    /// lengths that it takes. The balances add up to zero if no rank can find a wrong length.
    pub async fn exchange_with_all(
        &mut self,
        outgoing: impl Fn(Rank) -> Span,
        incoming: impl Fn(Rank) -> Span,
    ) -> Step {
        let topology = self.topology;
        let (rank, size, neighbours) = (topology.rank(), topology.size(), topology.neighbours());
        let peers = (1..size).map(|distance| (rank + distance) % size);
        let balance = peers.clone().fold(0_u64, |balance, peer| {
            let given = digest(rank, peer, outgoing(peer).len);
            balance.wrapping_add(given).wrapping_sub(digest(peer, rank, incoming(peer).len))
        });
        self.publish(balance);
        self.finish_round().await?;
        let local = self.words.iter().fold(0_u64, |sum, word| sum.wrapping_add(*word));

        // A whole line, so that the part behind it stays aligned on the wire.
        let lines = self.area(Area::Arrivals);
        let line = |rank| Span { addr: lines + rank * CACHE_LINE, len: CACHE_LINE };
        self.fabric.store_word(line(rank).addr, balance);
        let remote = peers.filter(|peer| topology.place(*peer).0 != topology.domain());
        for peer in remote.clone() {
            self.send(peer, line(rank));
            self.send(peer, outgoing(peer));
            self.receive(peer, line(peer));
            self.receive(peer, incoming(peer));
        }
        self.flush().await?;
        self.pass(|m| Some(outgoing(neighbours[m])), |m| Some(incoming(neighbours[m]))).await?;
        let balances = remote.map(|peer| self.fabric.load_word(line(peer).addr));
        match balances.fold(local, u64::wrapping_add) {
            0 => Ok(()),
            // The rank that finds the wrong length never comes, and fails the group.
            _ => self.agree().await,
        }
    }
}

/// Each step is one to one, so a single wrong length always shows.
fn digest(from: Rank, to: Rank, bytes: usize) -> u64 {
    [from, to, bytes].into_iter().fold(0, |digest: u64, word| {
        let mixed = (digest ^ word as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(29)
    })
}
