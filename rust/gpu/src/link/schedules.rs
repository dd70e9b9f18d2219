//! Who puts, publishes and reduces what, for each operation over the peer link.

use super::program::{Fan, From, To, Writer};
use rsccl_core::{Buffer, Kind, Op, Rank};

/// Slices start on multiples of this many elements, so that they stay aligned.
const SLICE_STEP: usize = 256;

impl Writer<'_> {
    /// Each rank gives its bytes straight to those that need them. What all need is published once.
    pub fn direct(mut self) {
        let (op, rank, size) = (self.op, self.rank, self.size);
        let (input, output, root) = (op.input.whole(), op.output.whole(), self.peer.unwrap_or(0));
        let input_for = |peer| op.input.part(peer, size, op.dtype);
        let output_for = |peer| op.output.part(peer, size, op.dtype);
        let each = Fan { moved: size - 1, staged: size - 1 };
        let shared = Fan { staged: 1, ..each };
        match op.kind {
            Kind::AllReduce => {
                self.add(From::Input(input), To::AllFirst, None, input.count, shared);
                self.receive(From::AllCollected(input), output, shared);
            }
            Kind::Reduce if rank == root => self.receive(From::AllTaken(input), output, shared),
            Kind::Reduce => self.put(input, root, shared),
            Kind::ReduceScatter => {
                self.peers().for_each(|peer| self.put(input_for(peer), peer, each));
                self.receive(From::AllTaken(input_for(rank)), output, each);
            }
            Kind::Broadcast if rank == root => {
                self.add(From::Input(input), To::All, Some(output), input.count, Fan::ONE);
            }
            Kind::Broadcast => self.receive(From::Collected(root), output, Fan::ONE),
            Kind::AllGather => {
                self.add(From::Input(input), To::All, Some(output_for(rank)), input.count, shared);
                for peer in self.peers() {
                    self.receive(From::Collected(peer), output_for(peer), shared);
                }
            }
            Kind::Gather if rank == root => {
                self.copy(input, output_for(rank), shared);
                for peer in self.peers() {
                    self.receive(From::Taken(peer), output_for(peer), shared);
                }
            }
            Kind::Gather => self.put(input, root, shared),
            Kind::Scatter if rank == root => {
                self.copy(input_for(rank), output, shared);
                self.peers().for_each(|peer| self.put(input_for(peer), peer, shared));
            }
            Kind::Scatter => self.receive(From::Taken(root), output, shared),
            Kind::AllToAll => {
                self.copy(input_for(rank), output_for(rank), each);
                for peer in self.peers() {
                    self.put(input_for(peer), peer, each);
                    self.receive(From::Taken(peer), output_for(peer), each);
                }
            }
            Kind::Send | Kind::Recv if root == rank => self.meet_itself(),
            Kind::Send => self.put(input, root, Fan::ONE),
            Kind::Recv => self.receive(From::Taken(root), output, Fan::ONE),
            Kind::Barrier => {}
        }
        self.finish();
    }

    /// A send to this rank and its receive become a copy, once both are known.
    fn meet_itself(&mut self) {
        let (op, unmet) = (self.op, &mut self.program.unmet);
        let data =
            |op: &Op| if op.kind == Kind::Send { op.input.whole() } else { op.output.whole() };
        let is_like = |other: &Op| {
            other.kind != op.kind
                && other.tag == op.tag
                && data(other).bytes(other.dtype) == data(op).bytes(op.dtype)
        };
        let Some(index) = unmet.iter().position(is_like) else { return unmet.push(op.clone()) };
        let (own, other) = (data(op), Buffer { addr: data(&unmet.remove(index)).addr, ..data(op) });
        let (input, output) = if op.kind == Kind::Send { (own, other) } else { (other, own) };
        self.copy(input, output, Fan::ONE);
    }

    /// Each slice of an all-reduce, reduce or broadcast goes to its owner, who passes it on. A root
    /// owns none, so that its link carries each byte once.
    pub fn relay(mut self) {
        let (op, rank, size) = (self.op, self.rank, self.size);
        let (input, output) = (op.input.whole(), op.output.whole());
        let (is_root, is_broadcast) = (op.peer == Some(rank), op.kind == Kind::Broadcast);
        let count = if is_broadcast { output.count } else { input.count };
        let slice = |of: Buffer, owner| slice(op, Buffer { count, ..of }, owner, size);
        let result = |owner| (op.kind != Kind::Reduce || is_root).then(|| slice(output, owner));
        let owners = self.peers().filter(|peer| op.peer != Some(*peer));
        let fan = Fan { moved: size - 1, staged: size - 1 };

        if is_root || !is_broadcast {
            owners.clone().for_each(|owner| self.put(slice(input, owner), owner, fan));
        }
        if !is_root {
            let own = slice(input, rank);
            let from = op.peer.filter(|_| is_broadcast).map_or(From::AllTaken(own), From::Taken);
            self.add(from, To::All, result(rank), own.count, fan);
        } else if is_broadcast {
            self.copy(input, output, Fan::ONE);
        }
        for owner in owners {
            // A rank that needs no slice still frees its slot.
            let output = result(owner).filter(|_| !(is_root && is_broadcast));
            self.add(From::Collected(owner), To::Nobody, output, slice(input, owner).count, fan);
        }
        self.finish();
    }
}

fn slice(op: &Op, whole: Buffer, owner: Rank, size: usize) -> Buffer {
    let owners = size - usize::from(op.peer.is_some());
    let index = owner - usize::from(op.peer.is_some_and(|root| root < owner));
    let each = whole.count.div_ceil(owners).next_multiple_of(SLICE_STEP);
    let start = (index * each).min(whole.count);
    whole.slice(start, each.min(whole.count - start), op.dtype)
}
