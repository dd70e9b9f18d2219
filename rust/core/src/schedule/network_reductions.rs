//! Reductions across islands.
//!
//! Every element is summed along the same tree: the members of each island in rank order, then a
//! guest into its holder, then the seats in pairs, pairs of pairs and so on. Which rank does an
//! addition varies with the size; the operands do not. Sums travel unrounded.

use super::topology::Butterfly;
use super::{Call, Fabric, Form, Span, Step, Term};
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
enum Area {
    Inputs,
    Sums,
    Arrivals,
    Results,
}

impl<F: Fabric> Call<'_, F> {
    pub async fn all_reduce_across(&mut self, input: Span, output: Span) -> Step {
        let (sizes, me) = (self.layout.sizes, self.me);
        let (element, partial) = (self.size(Form::Element), self.size(Form::Partial));
        let rails = if input.len > sizes.halve_above { self.topology.rails() } else { 1 };
        let per_rail = sizes.scratch.min(sizes.network_piece * self.topology.butterfly().seats());
        let chunk = per_rail / partial * element * rails;
        let mut offset = 0;
        loop {
            let (from, to) = (input.window(offset, chunk), output.window(offset, chunk));
            let slice = from.slice_len(rails);
            let cut = |span: Span, member: usize| span.window(member * slice, slice);
            let mut vector = self.island_vector();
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
        let (island, element) = (self.topology.island(), self.size(Form::Element));
        let (seat, count) = (butterfly.seat_of(island), output.len / element);
        let bytes = count * self.size(Form::Partial);
        let is_long = |step: &u32| bytes >> step > self.layout.sizes.halve_above;
        let halvings = (0..butterfly.steps).take_while(is_long).count() as u32;
        let start = |position: usize| (count * position) >> butterfly.steps;
        let block = |seat: usize, halved: u32| {
            let Range { start: low, end: high } = positions(butterfly, seat, halved);
            output.window(start(low) * element, (start(high) - start(low)) * element)
        };
        self.reduce_on_rail(vector, start, halvings, block(seat, halvings).addr).await?;

        if butterfly.holder(seat) != island {
            self.receive(self.on_rail(butterfly.holder(seat)), output);
            return self.flush().await;
        }
        for step in (0..halvings).rev() {
            let other = seat ^ 1 << step;
            let peer = self.on_rail(butterfly.holder(other));
            self.send(peer, block(seat, step + 1));
            self.receive(peer, block(other, step + 1));
            self.flush().await?;
        }
        if let Some(guest) = butterfly.guest(seat) {
            self.send(self.on_rail(guest), output);
            self.flush().await?;
        }
        Ok(())
    }

    /// Reduces everyone's `part(rank)` into that rank's `output`. One pass serves one rank of each
    /// seat on each rail, with one piece of its part.
    pub async fn reduce_scatter_across(
        &mut self,
        part: impl Fn(Rank) -> Span,
        output: Span,
    ) -> Step {
        self.agree().await?;
        let (topology, sizes) = (self.topology, self.layout.sizes);
        let (butterfly, rails) = (topology.butterfly(), topology.rails());
        let lengths = (0..topology.size()).map(|rank| part(rank).len).filter(|&len| len > 0);
        let (longest, blocks) = (lengths.clone().max().unwrap_or(0), lengths.count());
        let room = sizes.network_piece.min(sizes.scratch / blocks.clamp(1, butterfly.seats()));
        let piece = room / self.size(Form::Partial) * self.size(Form::Element);

        for offset in (0..longest).step_by(piece) {
            for first in (0..topology.widest()).step_by(rails) {
                for for_guests in [false, true] {
                    let block = |seat, rail| {
                        let holder = Some(butterfly.holder(seat));
                        let island = if for_guests { butterfly.guest(seat) } else { holder };
                        let rank = island.and_then(|i| topology.members(i).get(first + rail));
                        match rank {
                            Some(&rank) if rail < rails => part(rank).window(offset, piece),
                            _ => Span::EMPTY,
                        }
                    };
                    let output = output.window(offset, piece);
                    self.reduce_scatter_pass(block, first, for_guests, output).await?;
                }
            }
        }
        Ok(())
    }

    /// Reduces `block(seat, rail)` for member `first + rail` of each seat's guest or holder.
    async fn reduce_scatter_pass(
        &mut self,
        block: impl Fn(usize, usize) -> Span,
        first: usize,
        for_guests: bool,
        output: Span,
    ) -> Step {
        let topology = self.topology;
        let (butterfly, rails, me) = (topology.butterfly(), topology.rails(), self.me);
        let (island, element) = (topology.island(), self.size(Form::Element));
        let seat = butterfly.seat_of(island);

        let vector = self.island_vector();
        let mut end = vector.addr;
        for seat in (0..butterfly.seats()).map(|position| butterfly.reversed(position)) {
            if vector.form == Form::Element {
                self.copy(end, block(seat, me));
            } else if (0..rails).any(|rail| block(seat, rail).len > 0) {
                self.combine(|member| block(seat, member), end, Form::Partial).await?;
            }
            end += block(seat, me).len / element * self.size(vector.form);
        }

        let is_guest = butterfly.holder(seat) != island;
        let ends_here = is_guest == for_guests;
        let addr = if ends_here && first == 0 { output.addr } else { self.area(Area::Results) };
        let result = Span { addr, len: block(seat, me).len };
        if end > vector.addr {
            let len = |position| block(butterfly.reversed(position), me).len / element;
            let start = |position| (0..position).map(len).sum();
            self.reduce_on_rail(vector, start, butterfly.steps, result.addr).await?;
        }
        if for_guests && result.len > 0 {
            match butterfly.guest(seat) {
                Some(guest) if !is_guest => self.send(self.on_rail(guest), result),
                _ => self.receive(self.on_rail(butterfly.holder(seat)), result),
            }
            self.flush().await?;
        }
        if ends_here && first > 0 && (0..rails).any(|rail| block(seat, rail).len > 0) {
            let outgoing = |to| (to == first + me && me < rails).then_some(result);
            let incoming = |from| {
                let len = block(seat, from).len;
                (me == first + from && from < rails).then_some(Span { addr: output.addr, len })
            };
            self.pass(outgoing, incoming).await?;
        }
        Ok(())
    }

    /// Runs the butterfly, halving the vector in the first `halvings` steps. The block at each
    /// position begins at value `start(position)`. A holder's rounded share goes to `result`.
    async fn reduce_on_rail(
        &mut self,
        mut vector: Vector,
        start: impl Fn(usize) -> usize,
        halvings: u32,
        result: usize,
    ) -> Step {
        let butterfly = self.topology.butterfly();
        let island = self.topology.island();
        let seat = butterfly.seat_of(island);
        let sums = Vector { addr: self.area(Area::Sums), form: Form::Partial };
        let everything = 0..start(butterfly.seats());
        if butterfly.holder(seat) != island {
            self.send(self.on_rail(butterfly.holder(seat)), self.values(vector, everything));
            return self.flush().await;
        }
        if let Some(guest) = butterfly.guest(seat) {
            self.absorb(guest, self.form_of(guest), vector, everything, sums).await?;
            vector = sums;
        }
        for step in 0..butterfly.steps {
            let other = seat ^ 1 << step;
            let share = |seat| {
                let positions = positions(butterfly, seat, halvings.min(step + 1));
                start(positions.start)..start(positions.end)
            };
            let (holder, kept) = (butterfly.holder(other), share(seat));
            let untouched = step == 0 && butterfly.guest(other).is_none();
            let form = if untouched { self.form_of(holder) } else { Form::Partial };
            let target = match step + 1 == butterfly.steps {
                true => Vector { addr: result, form: Form::Element },
                false => Vector { addr: self.values(sums, kept.clone()).addr, ..sums },
            };
            self.send(self.on_rail(holder), self.values(vector, share(other)));
            self.absorb(holder, form, vector, kept, target).await?;
            vector = sums;
        }
        Ok(())
    }

    /// Receives the values in `range` from `island`, folds them with ours, and writes to `target`.
    async fn absorb(
        &mut self,
        island: usize,
        form: Form,
        ours: Vector,
        range: Range<usize>,
        target: Vector,
    ) -> Step {
        let count = range.len();
        let theirs = Vector { addr: self.area(Area::Arrivals), form };
        self.receive(self.on_rail(island), self.values(theirs, 0..count));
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
    fn form_of(&self, island: usize) -> Form {
        let alone = self.topology.members(island).len() == 1;
        if alone && self.reduction.op != ReduceOp::PreMulSum {
            Form::Element
        } else {
            Form::Partial
        }
    }

    fn island_vector(&self) -> Vector {
        let form = self.form_of(self.topology.island());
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

    fn area(&self, area: Area) -> usize {
        self.layout.scratch + area as usize * self.layout.sizes.scratch
    }

    /// The rank of `island` on this rank's rail.
    fn on_rail(&self, island: usize) -> Rank {
        self.topology.members(island)[self.me]
    }
}

/// The positions of the blocks that `seat` holds after the vector has been `halved` times.
fn positions(butterfly: Butterfly, seat: usize, halved: u32) -> Range<usize> {
    let width = butterfly.seats() >> halved;
    let low = butterfly.reversed(seat) / width * width;
    low..low + width
}
