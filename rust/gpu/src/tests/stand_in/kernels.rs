//! Models of the kernels. Each is a few commands, between which other streams may run.

use super::memory::{View, bytes_of, floats};
use super::world::Command;
use crate::algo::peer_sum::Job;
use crate::algo::rank_order::Reduction;
use crate::link::Watch;
use crate::link::mailbox::Round;
use crate::link::peer::{ROW_BYTES, STAGING_ROWS};
use rsccl_core::ReduceOp;

/// As in `kernels/mailbox.cu`, with the offsets of `Control`'s arrays.
pub const ABORTED: i32 = 1 << 29;
const CONTROL_BYTES: usize = 512;
const FILLED: usize = 0;
const ROOM: usize = 32;
const SENT: usize = 64;
const RECEIVED: usize = 96;
const STAMPS: usize = 264;
const MISMATCHED: i32 = -(1 << 20);

/// The offsets in `Lane` of `kernels/lanes.cuh`. The model uses only the first lane.
const EPOCH: usize = 128;
const IS_DEAD: usize = 140;
const STAGING: usize = 256;

/// # Safety
/// `argument` points to the struct that the kernel takes.
pub unsafe fn model(entry: &str, argument: *const (), hears_abort: bool) -> Vec<Command> {
    // SAFETY: the caller vouches for the type.
    unsafe {
        match entry {
            "push" => vec![push(*argument.cast())],
            "pull" | "pull_and_reduce" => vec![pull(*argument.cast(), entry != "pull")],
            "reduce" => vec![reduce_pieces(*argument.cast())],
            _ => Block { job: *argument.cast(), hears_abort }.all_reduce(entry),
        }
    }
}

/// In rank order.
pub fn reduce(op: ReduceOp, inputs: &[Vec<u8>]) -> Vec<u8> {
    let inputs: Vec<_> = inputs.iter().map(|bytes| floats(bytes)).collect();
    let element = |index: usize| {
        let values = inputs.iter().map(|input| input[index]);
        match op {
            ReduceOp::Sum => values.sum(),
            ReduceOp::Avg => values.sum::<f32>() / inputs.len() as f32,
            ReduceOp::Product => values.product(),
            ReduceOp::Max => values.fold(f32::MIN, f32::max),
            _ => unimplemented!("no test uses {op}"),
        }
    };
    bytes_of(&(0..inputs[0].len()).map(element).collect::<Vec<_>>())
}

fn reduce_pieces(job: Reduction) -> Command {
    Command::once(move |view| {
        let piece = |rank| view.read(job.inputs + 4 * rank * job.stride, 4 * job.count);
        let pieces: Vec<_> = (0..job.ranks as usize).map(piece).collect();
        view.write(job.output, &reduce(job.reduce, &pieces));
    })
}

fn slot(round: &Round, owner: usize, sender: usize, turn: i32) -> usize {
    round.controls[owner] + CONTROL_BYTES + (2 * sender + turn as usize % 2) * round.slot_bytes
}

fn stamp(round: &Round, owner: usize, sender: usize, turn: i32) -> usize {
    round.controls[owner] + STAMPS + 8 * (2 * sender + turn as usize % 2)
}

/// The peers that take part. After an abort there are none.
fn peers(round: &Round, view: &mut View) -> Vec<usize> {
    let own = round.controls[round.rank as usize];
    let is_aborted = view.word(own + FILLED) > ABORTED;
    (0..round.ranks as usize).filter(|peer| round.bytes[*peer] > 0 && !is_aborted).collect()
}

fn push(round: Round) -> Command {
    let (rank, own) = (round.rank as usize, round.controls[round.rank as usize]);
    Command::once(move |view| {
        for peer in peers(&round, view) {
            let turn = view.word(own + SENT + 4 * peer);
            view.copy(round.data[peer], slot(&round, peer, rank, turn), round.bytes[peer]);
            view.write(stamp(&round, peer, rank, turn), &round.stamps[peer].to_le_bytes());
            view.add_to_word(own + SENT + 4 * peer, 1);
            view.add_to_word(own + ROOM + 4 * peer, -1);
            view.add_to_word(round.controls[peer] + FILLED + 4 * rank, 1);
        }
    })
}

fn pull(round: Round, reduces: bool) -> Command {
    let (rank, own) = (round.rank as usize, round.controls[round.rank as usize]);
    Command::once(move |view| {
        let mut chunks = Vec::new();
        for peer in peers(&round, view) {
            let turn = view.word(own + RECEIVED + 4 * peer);
            if view.read(stamp(&round, rank, peer, turn), 8) != round.stamps[peer].to_le_bytes() {
                return view.add_to_word(own + FILLED + 4 * peer, MISMATCHED);
            }
            let chunk = view.read(slot(&round, rank, peer, turn), round.bytes[peer]);
            if reduces {
                chunks.push(chunk)
            } else {
                view.write(round.data[peer], &chunk)
            }
            view.add_to_word(own + RECEIVED + 4 * peer, 1);
            view.add_to_word(own + FILLED + 4 * peer, -1);
            view.add_to_word(round.controls[peer] + ROOM + 4 * rank, 1);
        }
        if !chunks.is_empty() {
            view.write(round.data[0], &reduce(round.reduce, &chunks));
        }
    })
}

/// An all-reduce over peer memory, as one block.
#[derive(Clone, Copy)]
struct Block {
    job: Job,
    hears_abort: bool,
}

impl Block {
    fn all_reduce(self, entry: &str) -> Vec<Command> {
        let Job { inputs, outputs, .. } = self.job;
        let (rank, bytes) = (self.job.rank as usize, 4 * self.job.count);
        assert!(bytes <= STAGING_ROWS * ROW_BYTES, "the model takes only one tile");
        match entry {
            "await_peers" => self.barrier(),
            "gather_sum_direct" => [
                self.barrier(),
                self.work(move |view| {
                    let (sum, half) = (self.sum(view, 0..bytes, inputs), self.half(view, 1)[rank]);
                    view.write(half, &sum);
                }),
                self.barrier(),
                self.work(move |view| {
                    let half = self.half(view, 0)[rank];
                    view.copy(half, outputs[rank], bytes);
                }),
            ]
            .concat(),
            "two_shot_direct" => [
                self.barrier(),
                self.work(move |view| {
                    let edge = |rank| 4 * (self.job.count * rank / self.ranks().len());
                    let sum = self.sum(view, edge(rank)..edge(rank + 1), inputs);
                    self.ranks().for_each(|peer| view.write(outputs[peer] + edge(rank), &sum));
                }),
                self.barrier(),
            ]
            .concat(),
            _ => [
                self.work(move |view| {
                    let half = self.half(view, 1)[rank];
                    view.copy(inputs[rank], half, bytes);
                }),
                self.barrier(),
                self.work(move |view| {
                    let halves = self.half(view, 0);
                    let sum = self.sum(view, 0..bytes, halves);
                    view.write(outputs[rank], &sum);
                }),
            ]
            .concat(),
        }
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.job.arenas.iter().take_while(|arena| **arena != 0).count()
    }

    fn own(&self) -> usize {
        self.job.arenas[self.job.rank as usize]
    }

    /// Each rank's half of the staging space, for the epoch that is `ahead` of the last barrier's.
    fn half(&self, view: &mut View, ahead: i32) -> [usize; 8] {
        let half = (view.word(self.own() + EPOCH) + ahead) as usize % 2;
        self.job.arenas.map(|arena| arena + STAGING + half * STAGING_ROWS * ROW_BYTES)
    }

    fn sum(&self, view: &mut View, range: std::ops::Range<usize>, from: [usize; 8]) -> Vec<u8> {
        let part = |peer: usize| view.read(from[peer] + range.start, range.len());
        let sum = floats(&reduce(ReduceOp::Sum, &self.ranks().map(part).collect::<Vec<_>>()));
        bytes_of(&sum.iter().map(|sum| sum / self.job.divisor).collect::<Vec<_>>())
    }

    fn work(self, work: impl Fn(&mut View) + Send + Sync + 'static) -> Vec<Command> {
        vec![Command::once(move |view| {
            if view.word(self.own() + IS_DEAD) == 0 {
                work(view);
            }
        })]
    }

    fn barrier(self) -> Vec<Command> {
        let Job { arenas, watch: Watch { abort, stalled, call, .. }, rank, .. } = self.job;
        let mut steps = self.work(move |view| {
            view.add_to_word(self.own() + EPOCH, 1);
            let epoch = view.word(self.own() + EPOCH);
            self.ranks().for_each(|peer| view.set_word(arenas[peer] + 8 * rank as usize, epoch));
        });
        steps.push(Command::until(move |view| {
            let epoch = view.word(self.own() + EPOCH);
            let has_met = self.ranks().all(|peer| view.word(self.own() + 8 * peer) >= epoch);
            let gives_up = !has_met && self.hears_abort && view.word(abort) != 0;
            if gives_up {
                view.set_word(self.own() + IS_DEAD, 1);
            }
            if call != 0 && (has_met || gives_up || view.word(stalled) == 0) {
                view.set_word(stalled, if has_met || gives_up { 0 } else { call as i32 });
            }
            has_met || gives_up
        }));
        steps
    }
}
