//! Moving bytes across islands. A byte enters each island that needs it once.

use super::{Call, Fabric, Span, Step};
use crate::Rank;

/// How many peers a pairwise exchange sends to at a time.
const PEERS_AT_ONCE: usize = 16;

impl<F: Fabric> Call<'_, F> {
    /// Each rank's `outgoing(peer)` arrives in that peer's `incoming(rank)`.
    pub async fn exchange_pairwise(
        &mut self,
        outgoing: impl Fn(Rank) -> Option<Span>,
        incoming: impl Fn(Rank) -> Option<Span>,
    ) -> Step {
        let topology = self.topology;
        let (rank, size, neighbours) = (topology.rank(), topology.size(), topology.neighbours());
        let one_island = topology.islands() == 1;
        if !one_island {
            self.agree().await?;
        }
        let rounds = self.pass(|m| outgoing(neighbours[m]), |m| incoming(neighbours[m])).await?;
        if one_island && rounds > 1 {
            return Ok(());
        }
        let is_remote = |peer: &Rank| topology.place(*peer).0 != topology.island();
        for first in (1..if one_island { 0 } else { size }).step_by(PEERS_AT_ONCE) {
            for distance in first..size.min(first + PEERS_AT_ONCE) {
                let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
                if let Some(span) = outgoing(to).filter(|_| is_remote(&to)) {
                    self.send(to, span);
                }
                if let Some(span) = incoming(from).filter(|_| is_remote(&from)) {
                    self.receive(from, span);
                }
            }
            self.flush().await?;
        }
        // No rank may report success while another could still find a part of the wrong size.
        self.agree().await
    }

    /// Pieces flow through one rank of each island: down a chain if there are enough of them to
    /// fill it, else down a binary tree.
    pub async fn broadcast_across(&mut self, root: Rank, input: Span, output: Span) -> Step {
        self.agree().await?;
        let topology = self.topology;
        let (islands, (origin, root_member)) = (topology.islands(), topology.place(root));
        // Short pieces help only where they are passed on.
        let piece = self.layout.sizes.network_piece * if islands == 2 { 4 } else { 1 };
        let pieces = output.len.div_ceil(piece);
        let fanout = if pieces >= 2 * islands { 1 } else { 2 };

        let depth = (topology.island() + islands - origin) % islands;
        let relay_at = |depth| match depth {
            0 => root,
            _ => topology.members((origin + depth) % islands)[0],
        };
        let relay = if depth == 0 { root_member } else { 0 };
        let source = if topology.rank() == root { input } else { output };
        for index in 0..=pieces {
            let ready = |span: Span| match index {
                0 => Span::EMPTY,
                _ => span.window((index - 1) * piece, piece),
            };
            if self.me == relay {
                if depth > 0 && index < pieces {
                    let parent = relay_at((depth - 1) / fanout);
                    self.receive(parent, output.window(index * piece, piece));
                }
                let children = depth * fanout + 1..islands.min((depth + 1) * fanout + 1);
                for child in children.filter(|_| index > 0) {
                    self.send(relay_at(child), ready(source));
                }
                self.flush().await?;
            }
            self.spread(relay, ready(source), ready(output)).await?;
        }
        Ok(())
    }

    /// Each rail gathers its share of the parts from every island, doubling what it holds in each
    /// step, then the members show each other what they got.
    pub async fn all_gather_across(&mut self, input: Span, part: impl Fn(Rank) -> Span) -> Step {
        self.agree().await?;
        let topology = self.topology;
        let (islands, here, rails) = (topology.islands(), topology.island(), topology.rails());
        let me = self.me;
        self.share(input, |member| part(topology.neighbours()[member])).await?;

        let carried =
            |island: usize| topology.members(island % islands)[me..].iter().step_by(rails);
        let mut held = 1;
        while me < rails && held < islands {
            let to = topology.members((here + islands - held) % islands)[me];
            let from = topology.members((here + held) % islands)[me];
            for index in 0..held.min(islands - held) {
                carried(here + index).for_each(|&rank| self.send(to, part(rank)));
                carried(here + held + index).for_each(|&rank| self.receive(from, part(rank)));
            }
            self.flush().await?;
            held *= 2;
        }

        if self.members > 1 {
            for island in (0..islands).filter(|&island| island != here) {
                for ranks in topology.members(island).chunks(rails) {
                    let got = |member| ranks.get(member).map_or(Span::EMPTY, |&rank| part(rank));
                    self.share(got(me), got).await?;
                }
            }
        }
        Ok(())
    }
}
