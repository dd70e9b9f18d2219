//! Reductions across domains.
//!
//! Every element is summed along the same tree: the members of each domain in rank order, then an
//! extra domain into its proxy, then the virtual ranks in pairs, pairs of pairs and so on. Which
//! rank does an addition varies with the size; the operands do not. Sums travel unrounded.

use super::collective::Collective;
use super::topology::Butterfly;
use super::{Fabric, Form, Span, Step, Term};
use crate::{Rank, ReduceOp};
use std::iter::once;
use std::ops::Range;

/// Values that a rail is reducing.
#[derive(Clone, Copy)]
struct Vector {
    addr: usize,
    form: Form,
}

/// The scratch areas.
#[derive(Clone, Copy)]
pub(super) enum Area {
    Inputs,
    Sums,
    Arrivals,
    Results,
}

impl<F: Fabric> Collective<'_, F> {
    pub async fn all_reduce_across(&mut self, input: Span, output: Span) -> Step {
        let (sizes, me) = (self.layout.sizes, self.me);
        let (element, partial) = (self.size(Form::Element), self.size(Form::Partial));
        let rails = if input.len > sizes.halve_above { self.topology.rails() } else { 1 };
        let per_rail = sizes.scratch.min(sizes.network_piece * self.topology.butterfly().vranks());
        let chunk = per_rail / partial * element * rails;
        let mut offset = 0;
        loop {
            let (from, to) = (input.window(offset, chunk), output.window(offset, chunk));
            let slice = from.slice_len(rails);
            let cut = |span: Span, member: usize| span.window(member * slice, slice);
            let mut vector = self.domain_vector();
            match vector.form {
                Form::Element => vector.addr = from.addr,
                Form::Partial => self.combine(|m| cut(from, m), vector.addr, Form::Partial).await?,
            }
            if me < rails {
                self.all_reduce_on_rail(vector, cut(to, me)).await?;
            }
            self.share(cut(to, me), |member| cut(to, member)).await?;
            offset += chunk;
            if offset >= input.len {
                return Ok(());
            }
        }
    }

    /// Halves the vector while it is long, exchanges the rest whole, then gathers the results by
    /// retracing the halvings.
    async fn all_reduce_on_rail(&mut self, vector: Vector, output: Span) -> Step {
        let butterfly = self.topology.butterfly();
        let (domain, element) = (self.topology.domain(), self.size(Form::Element));
        let (vrank, count) = (butterfly.vrank_of(domain), output.len / element);
        let bytes = count * self.size(Form::Partial);
        let is_long = |step: &u32| bytes >> step > self.layout.sizes.halve_above;
        let halvings = (0..butterfly.steps).take_while(is_long).count() as u32;
        let start = |position: usize| (count * position) >> butterfly.steps;
        let block = |vrank: usize, halved: u32| {
            let Range { start: low, end: high } = positions(butterfly, vrank, halved);
            output.window(start(low) * element, (start(high) - start(low)) * element)
        };
        self.reduce_on_rail(vector, start, halvings, block(vrank, halvings).addr).await?;

        if butterfly.proxy(vrank) != domain {
            self.receive(self.on_rail(butterfly.proxy(vrank)), output);
            return self.flush().await;
        }
        for step in (0..halvings).rev() {
            let other = vrank ^ 1 << step;
            let peer = self.on_rail(butterfly.proxy(other));
            self.send(peer, block(vrank, step + 1));
            self.receive(peer, block(other, step + 1));
            self.flush().await?;
        }
        if let Some(extra) = butterfly.extra(vrank) {
            self.send(self.on_rail(extra), output);
            self.flush().await?;
        }
        Ok(())
    }

    /// Reduces everyone's `part(rank)` into that rank's `output`. One pass serves one rank of each
    /// virtual rank on each rail, with one piece of its part.
    pub async fn reduce_scatter_across(
        &mut self,
        part: impl Fn(Rank) -> Span,
        output: Span,
    ) -> Step {
        let (topology, sizes) = (self.topology, self.layout.sizes);
        let (butterfly, rails) = (topology.butterfly(), topology.rails());
        let lengths = (0..topology.size()).map(|rank| part(rank).len).filter(|&len| len > 0);
        let (longest, blocks) = (lengths.clone().max().unwrap_or(0), lengths.count());
        // If every rank takes every step of the first pass, that is the opening pattern itself.
        let is_even =
            topology.widest() == 1 || topology.widest() == rails && blocks == topology.size();
        if !(is_even && longest > 0 && topology.domains() == butterfly.vranks()) {
            self.agree().await?;
        }
        let room = sizes.network_piece.min(sizes.scratch / blocks.clamp(1, butterfly.vranks()));
        let piece = room / self.size(Form::Partial) * self.size(Form::Element);

        for offset in (0..longest).step_by(piece) {
            for first in (0..topology.widest()).step_by(rails) {
                for for_extras in [false, true] {
                    let block = |vrank, rail| {
                        let proxy = Some(butterfly.proxy(vrank));
                        let domain = if for_extras { butterfly.extra(vrank) } else { proxy };
                        let rank = domain.and_then(|i| topology.members(i).get(first + rail));
                        match rank {
                            Some(&rank) if rail < rails => part(rank).window(offset, piece),
                            _ => Span::EMPTY,
                        }
                    };
                    let output = output.window(offset, piece);
                    self.reduce_scatter_pass(block, first, for_extras, output).await?;
                }
            }
        }
        Ok(())
    }

    /// Reduces `block(vrank, rail)` for member `first + rail` of each virtual rank's extra or
    /// proxy.
    async fn reduce_scatter_pass(
        &mut self,
        block: impl Fn(usize, usize) -> Span,
        first: usize,
        for_extras: bool,
        output: Span,
    ) -> Step {
        let topology = self.topology;
        let (butterfly, rails, me) = (topology.butterfly(), topology.rails(), self.me);
        let (domain, element) = (topology.domain(), self.size(Form::Element));
        let vrank = butterfly.vrank_of(domain);

        let vector = self.domain_vector();
        let mut end = vector.addr;
        for vrank in (0..butterfly.vranks()).map(|position| butterfly.reversed(position)) {
            if vector.form == Form::Element {
                self.copy(end, block(vrank, me));
            } else if (0..rails).any(|rail| block(vrank, rail).len > 0) {
                self.combine(|member| block(vrank, member), end, Form::Partial).await?;
            }
            end += block(vrank, me).len / element * self.size(vector.form);
        }

        let is_extra = butterfly.proxy(vrank) != domain;
        let ends_here = is_extra == for_extras;
        let addr = if ends_here && first == 0 { output.addr } else { self.area(Area::Results) };
        let result = Span { addr, len: block(vrank, me).len };
        if end > vector.addr {
            let len = |position| block(butterfly.reversed(position), me).len / element;
            let start = |position| (0..position).map(len).sum();
            self.reduce_on_rail(vector, start, butterfly.steps, result.addr).await?;
        }
        if for_extras && result.len > 0 {
            match butterfly.extra(vrank) {
                Some(extra) if !is_extra => self.send(self.on_rail(extra), result),
                _ => self.receive(self.on_rail(butterfly.proxy(vrank)), result),
            }
            self.flush().await?;
        }
        if ends_here && first > 0 && (0..rails).any(|rail| block(vrank, rail).len > 0) {
            let outgoing = |to| (to == first + me && me < rails).then_some(result);
            let incoming = |from| {
                let len = block(vrank, from).len;
                (me == first + from && from < rails).then_some(Span { addr: output.addr, len })
            };
            self.pass(outgoing, incoming).await?;
        }
        Ok(())
    }

    /// Runs the butterfly, halving the vector in the first `halvings` steps. The block at each
    /// position begins at value `start(position)`. A proxy's rounded share goes to `result`.
    async fn reduce_on_rail(
        &mut self,
        mut vector: Vector,
        start: impl Fn(usize) -> usize,
        halvings: u32,
        result: usize,
    ) -> Step {
        let butterfly = self.topology.butterfly();
        let domain = self.topology.domain();
        let vrank = butterfly.vrank_of(domain);
        let sums = Vector { addr: self.area(Area::Sums), form: Form::Partial };
        let everything = 0..start(butterfly.vranks());
        if butterfly.proxy(vrank) != domain {
            let proxy = self.on_rail(butterfly.proxy(vrank));
            self.send_in(vector.form, proxy, self.values(vector, everything));
            return self.flush().await;
        }
        if let Some(extra) = butterfly.extra(vrank) {
            self.absorb(extra, self.form_of(extra), vector, everything, sums).await?;
            vector = sums;
        }
        for step in 0..butterfly.steps {
            let other = vrank ^ 1 << step;
            let share = |vrank| {
                let positions = positions(butterfly, vrank, halvings.min(step + 1));
                start(positions.start)..start(positions.end)
            };
            let (proxy, kept) = (butterfly.proxy(other), share(vrank));
            let untouched = step == 0 && butterfly.extra(other).is_none();
            let form = if untouched { self.form_of(proxy) } else { Form::Partial };
            let target = match step + 1 == butterfly.steps {
                true => Vector { addr: result, form: Form::Element },
                false => Vector { addr: self.values(sums, kept.clone()).addr, ..sums },
            };
            self.send_in(vector.form, self.on_rail(proxy), self.values(vector, share(other)));
            self.absorb(proxy, form, vector, kept, target).await?;
            vector = sums;
        }
        Ok(())
    }

    /// Receives the values in `range` from `domain`, folds them with ours, and writes to `target`.
    async fn absorb(
        &mut self,
        domain: usize,
        form: Form,
        ours: Vector,
        range: Range<usize>,
        target: Vector,
    ) -> Step {
        let count = range.len();
        let theirs = Vector { addr: self.area(Area::Arrivals), form };
        self.receive(self.on_rail(domain), self.values(theirs, 0..count));
        self.flush().await?;
        let ours = Vector { addr: self.values(ours, range).addr, ..ours };
        let terms = [ours, theirs].map(|Vector { addr, form }| Term { addr, form, factor: 1.0 });
        if count > 0 {
            let outputs = once(target.addr);
            self.fabric.reduce(self.reduction, count, terms.into_iter(), target.form, outputs);
        }
        Ok(())
    }

    /// A rank that is alone sends its elements as they are, unless it has to scale them first.
    fn form_of(&self, domain: usize) -> Form {
        let alone = self.topology.members(domain).len() == 1;
        if alone && self.reduction.op != ReduceOp::PreMulSum {
            Form::Element
        } else {
            Form::Partial
        }
    }

    fn domain_vector(&self) -> Vector {
        let form = self.form_of(self.topology.domain());
        let area = if form == Form::Partial { Area::Sums } else { Area::Inputs };
        Vector { addr: self.area(area), form }
    }

    fn values(&self, vector: Vector, range: Range<usize>) -> Span {
        let size = self.size(vector.form);
        Span { addr: vector.addr + range.start * size, len: range.len() * size }
    }

    fn size(&self, form: Form) -> usize {
        self.reduction.size(form)
    }

    pub fn area(&self, area: Area) -> usize {
        self.layout.scratch + area as usize * self.layout.sizes.scratch
    }

    /// The rank of `domain` on this rank's rail.
    pub fn on_rail(&self, domain: usize) -> Rank {
        self.topology.members(domain)[self.me]
    }
}

/// The positions of the blocks that `vrank` holds after the vector has been `halved` times.
fn positions(butterfly: Butterfly, vrank: usize, halved: u32) -> Range<usize> {
    let width = butterfly.vranks() >> halved;
    let low = butterfly.reversed(vrank) / width * width;
    low..low + width
}
