//! Reductions among the members of an island. Whoever reduces an element folds the members' values
//! in rank order, so the bits do not depend on who that is. Each takes at least one round.

use super::{Call, Fabric, Form, Span, Step, Term};
use std::iter::once;

impl<F: Fabric> Call<'_, F> {
    /// Reduces the members' `input` into the `output` of the member `root`, or of all.
    pub async fn reduce_in_island(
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
            && input.len <= layout.board_capacity()
        {
            let round = self.round();
            let board = |member| layout.board(member, round, input.len);
            self.copy(board(me), input);
            self.meet().await?;
            if wants(me) {
                self.fold(input, board, Form::Element, once(output.addr));
            }
            return Ok(());
        }

        // Each member reduces one slice, and sends the result back in the trays that brought it.
        let slice = input.slice_len(self.members);
        let piece = layout.tray.min(slice);
        let cut = |span: Span, member: usize, offset: usize| {
            span.window(member * slice, slice).window(offset, piece)
        };
        for peer in self.peers() {
            self.copy(self.tray(peer), cut(input, peer, 0));
        }
        for offset in (0..slice).step_by(piece) {
            self.meet().await?;
            let round = self.round();
            let tray = |peer| layout.tray(me, peer, round);
            let own = wants(me).then(|| cut(output, me, offset).addr);
            let outputs = self.peers().filter(|&peer| wants(peer)).map(tray).chain(own);
            self.fold(cut(input, me, offset), tray, Form::Element, outputs);
            self.meet().await?;
            for peer in self.peers() {
                if wants(me) {
                    self.fill(cut(output, peer, offset), self.tray(peer));
                }
                self.copy(self.tray(peer), cut(input, peer, offset + piece));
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
        let piece = if self.members == 1 { layout.sizes.scratch } else { layout.tray };
        let mut offset = 0;
        loop {
            for peer in self.peers() {
                self.copy(self.tray(peer), part(peer).window(offset, piece));
            }
            self.meet().await?;
            let (round, own) = (self.round(), part(me).window(offset, piece));
            let count = self.fold(own, |peer| layout.tray(me, peer, round), form, once(output));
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
