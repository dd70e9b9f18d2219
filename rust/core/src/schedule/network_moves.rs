//! Moving bytes across domains. A byte enters each domain that needs it once.

use super::collective::Collective;
use super::{Fabric, Span, Step};
use crate::{Buffer, DType, Rank};

/// How many peers a pairwise exchange sends to at a time.
pub(super) const PEERS_AT_ONCE: usize = 16;

impl<F: Fabric> Collective<'_, F> {
    /// Each rank's `outgoing(peer)` arrives in that peer's `incoming(rank)`.
    pub async fn exchange_pairwise(
        &mut self,
        outgoing: impl Fn(Rank) -> Option<Span>,
        incoming: impl Fn(Rank) -> Option<Span>,
    ) -> Step {
        let topology = self.topology;
        let (rank, size, neighbours) = (topology.rank(), topology.size(), topology.neighbours());
        let one_domain = topology.domains() == 1;
        if !one_domain {
            self.agree().await?;
        }
        let rounds = self.pass(|m| outgoing(neighbours[m]), |m| incoming(neighbours[m])).await?;
        if one_domain && rounds > 1 {
            return Ok(());
        }
        let is_remote = |peer: &Rank| topology.place(*peer).0 != topology.domain();
        for first in (1..if one_domain { 0 } else { size }).step_by(PEERS_AT_ONCE) {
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

    /// Pieces flow through one rank of each domain: down a chain if there are enough of them to
    /// fill it, else down a binary tree.
    pub async fn broadcast_across(&mut self, root: Rank, input: Span, output: Span) -> Step {
        let topology = self.topology;
        let (domains, (origin, root_member)) = (topology.domains(), topology.place(root));
        // Short pieces help only where they are passed on.
        let piece = self.layout.sizes.network_piece * if domains == 2 { 4 } else { 1 };
        let pieces = output.len.div_ceil(piece);
        if pieces <= 1 {
            return self.broadcast_in_opening(root, input, output).await;
        }
        self.agree().await?;
        let fanout = if pieces >= 2 * domains { 1 } else { 2 };

        let depth = (topology.domain() + domains - origin) % domains;
        let relay_at = |depth| match depth {
            0 => root,
            _ => topology.members((origin + depth) % domains)[0],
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
                let children = depth * fanout + 1..domains.min((depth + 1) * fanout + 1);
                for child in children.filter(|_| index > 0) {
                    self.send(relay_at(child), ready(source));
                }
                self.flush().await?;
            }
            self.spread(relay, ready(source), ready(output)).await?;
        }
        Ok(())
    }

    /// Ranks pass on what they have gathered, so `parts` that overlap would spoil the results of
    /// others. They are gathered aside, and then written in rank order.
    pub async fn all_gather_aside(&mut self, input: Span, parts: &[Buffer], dtype: DType) -> Step {
        let mut next = self.fabric.workspace(parts.iter().map(|part| part.bytes(dtype)).sum());
        let place = |part: &Buffer| {
            let span = Span { addr: next, len: part.bytes(dtype) };
            next += span.len;
            span
        };
        let aside: Vec<_> = parts.iter().map(place).collect();
        self.all_gather_across(input, |rank| aside[rank]).await?;
        parts.iter().zip(aside).for_each(|(part, span)| self.copy(part.addr, span));
        self.fabric.workspace(0);
        Ok(())
    }

    /// Each rail gathers its share of the parts from every domain, doubling what it holds in each
    /// step, then the members show each other what they got.
    pub async fn all_gather_across(&mut self, input: Span, part: impl Fn(Rank) -> Span) -> Step {
        let topology = self.topology;
        let (domains, here, rails) = (topology.domains(), topology.domain(), topology.rails());
        let me = self.me;
        // Extra domains cost the opening pattern a step that carries nearly everything.
        let total = || (0..topology.size()).map(|rank| part(rank).len).sum::<usize>();
        let is_in_opening = domains.is_power_of_two() || total() <= self.layout.sizes.halve_above;
        if !is_in_opening {
            self.agree().await?;
        }
        self.share(input, |member| part(topology.neighbours()[member])).await?;

        let carried =
            |domain: usize| topology.members(domain % domains)[me..].iter().step_by(rails);
        if me < rails && is_in_opening {
            self.gather_in_opening(|domain| carried(domain).map(|&rank| part(rank))).await?;
        }
        let mut held = 1;
        while me < rails && !is_in_opening && held < domains {
            let to = topology.members((here + domains - held) % domains)[me];
            let from = topology.members((here + held) % domains)[me];
            for index in 0..held.min(domains - held) {
                carried(here + index).for_each(|&rank| self.send(to, part(rank)));
                carried(here + held + index).for_each(|&rank| self.receive(from, part(rank)));
            }
            self.flush().await?;
            held *= 2;
        }

        if self.members > 1 {
            for domain in (0..domains).filter(|&domain| domain != here) {
                for ranks in topology.members(domain).chunks(rails) {
                    let got = |member| ranks.get(member).map_or(Span::EMPTY, |&rank| part(rank));
                    self.share(got(me), got).await?;
                }
            }
        }
        Ok(())
    }
}
