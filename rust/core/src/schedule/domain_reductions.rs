//! Reductions among the members of a domain. Whoever reduces an element folds the members' values
//! in rank order, so the bits do not depend on who that is. Each takes at least one round.

use super::collective::Collective;
use super::{Fabric, Form, Span, Step, Term};
use std::iter::once;

impl<F: Fabric> Collective<'_, F> {
    /// Reduces the members' `input` into the `output` of the member `root`, or of all.
    pub async fn reduce_in_domain(
        &mut self,
        input: Span,
        output: Span,
        root: Option<usize>,
    ) -> Step {
        let (layout, me) = (self.layout, self.me);
        let wants = move |member| root.is_none_or(|root| root == member);
        if self.members == 1 {
            return self.combine(|_| input, output.addr, Form::Element).await;
        }
        if input.len * (self.members - 1) <= layout.sizes.one_round
            && input.len <= layout.broadcast_capacity()
        {
            let round = self.round();
            let broadcast_slot = |member| layout.broadcast_slot(member, round, input.len);
            self.copy(broadcast_slot(me), input);
            self.meet().await?;
            if wants(me) {
                self.fold(input, broadcast_slot, Form::Element, once(output.addr));
            }
            return Ok(());
        }

        // Each member reduces one slice, and sends the result back in the staging slots that
        // brought it.
        let slice = input.slice_len(self.members);
        let piece = layout.slot.min(slice);
        let cut = |span: Span, member: usize, offset: usize| {
            span.window(member * slice, slice).window(offset, piece)
        };
        for peer in self.peers() {
            self.copy(self.slot(peer), cut(input, peer, 0));
        }
        for offset in (0..slice).step_by(piece) {
            self.meet().await?;
            let round = self.round();
            let slot = |peer| layout.slot(me, peer, round);
            let own = wants(me).then(|| cut(output, me, offset).addr);
            let outputs = self.peers().filter(|&peer| wants(peer)).map(slot).chain(own);
            self.fold(cut(input, me, offset), slot, Form::Element, outputs);
            self.meet().await?;
            for peer in self.peers() {
                if wants(me) {
                    self.fill(cut(output, peer, offset), self.slot(peer));
                }
                self.copy(self.slot(peer), cut(input, peer, offset + piece));
            }
        }
        Ok(())
    }

    /// Reduces everyone's `part(member)` into that member's `output`, where it is stored in `form`.
    pub async fn combine(
        &mut self,
        part: impl Fn(usize) -> Span,
        mut output: usize,
        form: Form,
    ) -> Step {
        let (layout, me) = (self.layout, self.me);
        let longest = (0..self.members).map(|member| part(member).len).max().unwrap_or(0);
        let piece = if self.members == 1 { layout.sizes.scratch } else { layout.slot };
        let mut offset = 0;
        loop {
            for peer in self.peers() {
                self.copy(self.slot(peer), part(peer).window(offset, piece));
            }
            self.meet().await?;
            let (round, own) = (self.round(), part(me).window(offset, piece));
            let count = self.fold(own, |peer| layout.slot(me, peer, round), form, once(output));
            output += count * self.reduction.size(form);
            offset += piece;
            if offset >= longest {
                return Ok(());
            }
        }
    }

    /// Folds `own` with as many elements at each `place(peer)`, and returns their number.
    #[inline]
    fn fold(
        &mut self,
        own: Span,
        place: impl Fn(usize) -> usize,
        form: Form,
        outputs: impl Iterator<Item = usize>,
    ) -> usize {
        let count = own.len >> self.reduction.dtype.size().ilog2();
        let terms = self.words.iter().enumerate().map(|(member, &factor)| Term {
            addr: if member == self.me { own.addr } else { place(member) },
            form: Form::Element,
            factor: f64::from_bits(factor),
        });
        if count > 0 {
            self.fabric.reduce(self.reduction, count, terms, form, outputs);
        }
        count
    }
}
