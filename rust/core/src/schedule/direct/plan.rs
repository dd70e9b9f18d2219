//! Which stages a rank runs for each collective.

use super::lossy::{Lossy, Rows};
use super::stage::{Exchange, PARTIAL, Part, Stage, Transfer};
use crate::Rank;
use crate::schedule::{Span, Topology};

/// Shares are a multiple of this many elements, so that each is aligned for wide loads.
const GRAIN: usize = 64;
/// Up to this many bytes to all peers together, sending them everything beats a second hop.
const ONE_HOP_BYTES: usize = 128 << 10;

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
        let longest = self.piece(1, element);
        for start in (0..input.len).step_by(rails * longest) {
            let [from, to] = [input, output].map(|it| it.window(start, rails * longest));
            let slice = from.len.div_ceil(rails).next_multiple_of(GRAIN * element);
            let cut = |span: Span, rail: usize| span.window(rail * slice, slice);
            let blocks: Vec<_> = (0..rails).map(|rail| (rail, cut(from, rail))).collect();
            let partial = self.sum_in_host(&blocks, slice, element).pop();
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
            self.spread_in_host(&(0..rails).map(part).collect::<Vec<_>>(), true);
        }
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

    /// Adds up all ranks' `part(rank)` in that rank's `output`.
    pub fn reduce_scatter(&mut self, part: impl Fn(Rank) -> Span, output: Span, element: usize) {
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
        let piece = self.piece(hosts, element).min(longest.next_multiple_of(GRAIN * element));
        // A pass serves as many ranks of each host as there are rails, so no rank carries for two.
        for start in (0..longest).step_by(piece.max(1)) {
            for first in (0..topology.widest()).step_by(rails) {
                let owners = (first..first + rails).flat_map(|member| {
                    (0..hosts).filter_map(move |host| topology.members(host).get(member).copied())
                });
                let block = |owner| (self.local_carrier(owner), part(owner).window(start, piece));
                let blocks: Vec<_> = owners.clone().map(block).collect();
                let carried: Vec<_> = owners.filter(|it| self.local_carrier(*it) == me).collect();
                let (mut terms, mut own) = (Exchange::default(), Span::EMPTY);
                for (owner, sum) in
                    carried.into_iter().zip(self.sum_in_host(&blocks, piece, element))
                {
                    if owner == topology.rank() { own = sum } else { terms.send(owner, sum) }
                }
                self.other_hosts().for_each(|host| terms.receive(self.carrier(host, me), own));
                self.sum(terms, own, true, output.addr + start);
            }
        }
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
        let own = parts.iter().filter(|it| it.root == rank && it.from != it.to.addr);
        self.stages.extend(own.map(|&Part { from, to, .. }| Stage::Copy { from, to }));
        let carried =
            |it: &Part| Part { root: self.local_carrier(it.root), from: it.to.addr, ..*it };
        self.spread_in_host(&parts.iter().map(carried).collect::<Vec<_>>(), is_packed);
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

    /// Has the rank that each of `blocks` names add it up over this host. Returns this rank's sums.
    fn sum_in_host(&mut self, blocks: &[Transfer], stride: usize, element: usize) -> Vec<Span> {
        let (me, members) = (self.topology.member(), self.topology.neighbours().len());
        let (mut exchange, mut own, mut sums) = (Exchange::default(), Vec::new(), Vec::new());
        let (terms, output) = (self.workspace.addr, self.workspace.addr + members * stride);
        let step = members * stride + stride / element * PARTIAL;
        for &(carrier, block) in blocks {
            if carrier != me {
                exchange.send(carrier, block);
                continue;
            }
            let offset = own.len() * step;
            for member in (0..members).filter(|member| *member != me) {
                exchange.receive(member, Span { addr: terms + offset + member * stride, ..block });
            }
            sums.push(Span { addr: output + offset, len: block.len / element * PARTIAL });
            own.push(block);
        }
        self.stages.extend((!exchange.is_empty()).then_some(Stage::HostExchange(exchange)));
        if own.iter().any(|block| block.len > 0) {
            self.stages.push(Stage::HostSums { terms, stride, own, output, step });
        }
        sums
    }

    fn spread_in_host(&mut self, mut parts: &[Part], is_packed: bool) {
        let members = self.topology.neighbours().len();
        let (mut gathers, mut rest) = (Vec::new(), Vec::new());
        while let Some(first) = parts.first().filter(|_| members > 1) {
            let is_alike =
                |(member, it): (usize, &Part)| it.root == member && it.to.len == first.to.len;
            let row = parts.get(..members).filter(|row| row.iter().enumerate().all(is_alike));
            if is_packed && row.is_some() && first.to.len > 0 {
                gathers.push(first.to);
                parts = &parts[members..];
            } else {
                rest.extend((first.to.len > 0).then_some(*first));
                parts = &parts[1..];
            }
        }
        self.stages.extend((!gathers.is_empty()).then_some(Stage::HostGathers(gathers)));
        self.stages.extend((!rest.is_empty()).then_some(Stage::HostBroadcasts(rest)));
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

    /// The most bytes in each of `blocks` whose terms and sums fit the workspace together.
    fn piece(&self, blocks: usize, element: usize) -> usize {
        let each = blocks * (self.topology.widest() * element + PARTIAL);
        self.workspace.len / each / GRAIN * GRAIN * element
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
