//! Which stages a rank runs for each collective.

use super::host::Host;
use super::lossy::{Lossy, Rows};
use super::pipeline::{Piece, overlap};
use super::stage::{Exchange, GRAIN, PARTIAL, Part, Stage, Transfer};
use crate::Rank;
use crate::schedule::{Span, Topology};
use std::mem::take;

/// Up to this many bytes to all peers together, sending them everything beats a second hop.
const ONE_HOP_BYTES: usize = 128 << 10;
/// Up to this many bytes of sums from a host, every rail may send them all. That takes as long at
/// 10 Gbit/s as the stage within the host that it saves.
const REPEATED_BYTES: usize = 32 << 10;

/// One rank's stages in one call.
pub struct Plan<'a> {
    topology: &'a Topology,
    /// For sums where some host has several ranks. Its length is equal on all ranks.
    workspace: Span,
    /// Present if those sums are quantized between hosts.
    rows: Option<Rows>,
    pub stages: Vec<Stage>,
}

impl<'a> Plan<'a> {
    pub fn new(topology: &'a Topology, workspace: Span) -> Self {
        Self { topology, workspace, rows: None, stages: Vec::new() }
    }

    /// A plan that quantizes the hosts' sums. Some host must have several ranks.
    pub fn quantized(topology: &'a Topology, workspace: Span, lossy: Lossy) -> Self {
        let half = |index| workspace.window(index * workspace.len / 2, workspace.len / 2);
        Self { rows: Some(Rows::new(lossy, half(1), topology)), ..Self::new(topology, half(0)) }
    }

    /// `element` is the bytes of one.
    pub fn all_reduce(&mut self, input: Span, output: Span, element: usize) {
        let (rails, me) = (self.topology.rails(), self.topology.member());
        if self.topology.widest() == 1 {
            return self.all_reduce_on_rail(input, output, element, false);
        }
        let (earlier, mut pieces) = (take(&mut self.stages), Vec::new());
        let slices = if self.is_repeated(input.len / element) { 1 } else { rails };
        let longest = slices * self.host().piece(1, input.len.div_ceil(slices), element);
        for start in (0..input.len).step_by(longest) {
            let [from, to] = [input, output].map(|it| it.window(start, longest));
            let slice = from.len.div_ceil(slices).next_multiple_of(GRAIN * element);
            let cut = |span: Span, rail: usize| span.window(rail % slices * slice, slice);
            let blocks: Vec<_> = (0..rails).map(|rail| (rail, cut(from, rail))).collect();
            let (before, sums) = self.host().sum(pieces.len(), &blocks, Some(from), slice, element);
            let partial = sums.first().copied();
            match (partial, self.rows) {
                (None, _) => {}
                (Some(partial), None) => {
                    self.all_reduce_on_rail(partial, cut(to, me), element, true)
                }
                (Some(partial), Some(rows)) => {
                    let rail: Vec<_> =
                        self.other_hosts().map(|host| self.carrier(host, me)).collect();
                    rows.all_reduce(&mut self.stages, &rail, partial, cut(to, me).addr);
                }
            }
            // The carrier of a slice answers for all that its host has lost there.
            if self.rows.is_some_and(|rows| rows.lossy.keeps_loss) {
                let lost = |(rail, to): Transfer| Stage::Round {
                    from: partial.filter(|_| rail == me).map(|it| it.addr),
                    to,
                };
                self.stages.extend(blocks.into_iter().filter(|it| it.1.len > 0).map(lost));
            }
            let part = |root| Part { root, from: cut(to, root).addr, to: cut(to, root) };
            let parts: Vec<_> = (0..rails).filter(|_| slices == rails).map(part).collect();
            let after = self.host().spread(&parts, true);
            pieces.push(Piece { before, network: take(&mut self.stages), after });
        }
        self.stages = earlier;
        overlap(pieces, &mut self.stages);
    }

    /// Whether every rail makes the whole of an all-reduce of `count` elements.
    fn is_repeated(&self, count: usize) -> bool {
        let (hosts, rails) = (self.topology.domains(), self.topology.rails());
        let is_short = rails * (hosts - 1) * count * PARTIAL <= REPEATED_BYTES;
        is_short && rails == self.topology.widest() && self.rows.is_none()
    }

    fn all_reduce_on_rail(&mut self, input: Span, output: Span, element: usize, is_partial: bool) {
        let topology = self.topology;
        let (hosts, here) = (topology.domains(), topology.domain());
        let peers = || self.other_hosts().map(|host| (host, self.carrier(host, topology.member())));
        // Two hosts send no more by swapping everything, unless the results are the narrower.
        let is_one_hop =
            (hosts - 1) * input.len <= ONE_HOP_BYTES || hosts == 2 && input.len == output.len;
        let count = (output.len / element).div_ceil(hosts).next_multiple_of(GRAIN);
        let share = |span: Span, size: usize, host: usize| match is_one_hop {
            true => span,
            false => span.window(host * count * size, count * size),
        };
        let term = |host| share(input, if is_partial { PARTIAL } else { element }, host);
        let result = |host| share(output, element, host);
        let (mut terms, mut results) = <(Exchange, Exchange)>::default();
        for (host, peer) in peers() {
            terms.send(peer, term(host));
            terms.receive(peer, term(here));
            if !is_one_hop {
                results.send(peer, result(here));
                results.receive(peer, result(host));
            }
        }
        self.sum(terms, term(here), is_partial, result(here).addr);
        self.exchange(results);
    }

    /// Adds up all ranks' `part(rank)` in that rank's `output`. The parts make up `whole`, if they
    /// lie end to end on every rank.
    pub fn reduce_scatter(
        &mut self,
        part: impl Fn(Rank) -> Span,
        whole: Option<Span>,
        output: Span,
        element: usize,
    ) {
        let topology = self.topology;
        let (hosts, rails, me) = (topology.domains(), topology.rails(), topology.member());
        if topology.widest() == 1 {
            let own = part(topology.rank());
            let mut terms = Exchange::default();
            for peer in self.other_hosts().map(|host| self.carrier(host, 0)) {
                terms.send(peer, part(peer));
                terms.receive(peer, own);
            }
            return self.sum(terms, own, false, output.addr);
        }
        let longest = (0..topology.size()).map(|rank| part(rank).len).max().unwrap_or(0);
        let (earlier, mut pieces) = (take(&mut self.stages), Vec::new());
        let piece = self.host().piece(hosts, longest, element);
        let whole = whole.filter(|_| rails == topology.widest());
        // A pass serves as many ranks of each host as there are rails, so no rank carries for two.
        for start in (0..longest).step_by(piece) {
            for first in (0..topology.widest()).step_by(rails) {
                let owners = (first..first + rails).flat_map(|member| {
                    (0..hosts).filter_map(move |host| topology.members(host).get(member).copied())
                });
                let block = |owner| (self.local_carrier(owner), part(owner).window(start, piece));
                let blocks: Vec<_> = owners.clone().map(block).collect();
                let carried: Vec<_> = owners.filter(|it| self.local_carrier(*it) == me).collect();
                let (mut terms, mut own) = (Exchange::default(), Span::EMPTY);
                let (before, sums) = self.host().sum(pieces.len(), &blocks, whole, piece, element);
                for (owner, sum) in carried.into_iter().zip(sums) {
                    if owner == topology.rank() { own = sum } else { terms.send(owner, sum) }
                }
                self.other_hosts().for_each(|host| terms.receive(self.carrier(host, me), own));
                self.sum(terms, own, true, output.addr + start);
                pieces.push(Piece { before, network: take(&mut self.stages), after: Vec::new() });
            }
        }
        self.stages = earlier;
        overlap(pieces, &mut self.stages);
    }

    /// Gives all ranks the `parts`. They are `packed` if they lie end to end on every rank.
    pub fn broadcast(&mut self, parts: &[Part], is_packed: bool) {
        let (topology, mut exchange) = (self.topology, Exchange::default());
        let (rank, hosts) = (topology.rank(), topology.domains());
        match parts {
            [part] if hosts > 2 && (hosts - 1) * part.to.len > 4 * ONE_HOP_BYTES => {
                self.scatter_and_gather(*part);
            }
            _ => parts.iter().for_each(|&Part { root, from, to }| {
                let (origin, member) = topology.place(root);
                if root == rank {
                    let carriers = self.other_hosts().map(|host| self.carrier(host, member));
                    carriers.for_each(|peer| exchange.send(peer, Span { addr: from, ..to }));
                } else if origin != topology.domain()
                    && self.local_carrier(root) == topology.member()
                {
                    exchange.receive(root, to);
                }
            }),
        }
        self.exchange(exchange);
        // Where it has neighbours, a root gets its own part along with them.
        if topology.neighbours().len() == 1 {
            let own = parts.iter().filter(|it| it.root == rank && it.from != it.to.addr);
            return self.stages.extend(own.map(|&Part { from, to, .. }| Stage::Copy { from, to }));
        }
        let carried = |&Part { root, from, to }: &Part| {
            let from = if root == rank { from } else { to.addr };
            Part { root: self.local_carrier(root), from, to }
        };
        let parts: Vec<_> = parts.iter().map(carried).collect();
        self.stages.extend(self.host().spread(&parts, is_packed));
    }

    /// The root sends each other host a share, so that it sends no byte twice.
    fn scatter_and_gather(&mut self, Part { root, from, to }: Part) {
        let topology = self.topology;
        let (origin, member) = topology.place(root);
        if self.local_carrier(root) != topology.member() {
            return;
        }
        let slice = to.slice_len(topology.domains() - 1);
        let share =
            |span: Span, host| span.window((host - usize::from(host > origin)) * slice, slice);
        let (mut scatter, mut gather) = <(Exchange, Exchange)>::default();
        for host in self.other_hosts() {
            let peer = self.carrier(host, member);
            if topology.rank() == root {
                scatter.send(peer, share(Span { addr: from, ..to }, host));
            } else if host == origin {
                scatter.receive(root, share(to, topology.domain()));
            } else {
                gather.send(peer, share(to, topology.domain()));
                gather.receive(peer, share(to, host));
            }
        }
        self.exchange(scatter);
        self.exchange(gather);
    }

    fn sum(&mut self, exchange: Exchange, own: Span, is_partial: bool, output: usize) {
        if let Some(rows) = self.rows {
            return rows.sum(&mut self.stages, &exchange, own, output);
        } else if own.len == 0 {
            return self.exchange(exchange);
        }
        let place = self.topology.domain();
        self.stages.push(Stage::Sum { exchange, own, place, is_partial, output });
    }

    fn exchange(&mut self, exchange: Exchange) {
        self.stages.extend((!exchange.is_empty()).then_some(Stage::Exchange(exchange)));
    }

    fn host(&self) -> Host<'a> {
        Host { topology: self.topology, workspace: self.workspace }
    }

    fn other_hosts(&self) -> impl Iterator<Item = usize> + use<> {
        let here = self.topology.domain();
        (0..self.topology.domains()).filter(move |host| *host != here)
    }

    /// The rank of `host` that deals with the ranks at index `member` of theirs.
    fn carrier(&self, host: usize, member: usize) -> Rank {
        let members = self.topology.members(host);
        members[member % members.len()]
    }

    /// The index of the rank that deals with `rank` for this host.
    fn local_carrier(&self, rank: Rank) -> usize {
        self.topology.place(rank).1 % self.topology.neighbours().len()
    }
}
