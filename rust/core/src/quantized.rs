//! The lossy reductions: their block format, and the stages that every transport runs them in.
//!
//! Each rank encodes its input. The owner of a part adds the ranks' blocks in `f32`, in rank order.
//! In an all-reduce it encodes the sum, and all ranks decode that, the owner too. So a result
//! depends neither on who owns what nor on the size of the pieces.

use crate::{Buffer, Codec, DType, Kind, Op, Parts, Rank, ReduceOp};

/// The elements that share a scale. The last block of a buffer is padded with zeros.
pub const BLOCK: usize = 128;
/// So many elements encode to a multiple of 16 bytes, which suits NCCL's widest loads.
const GRAIN: usize = 4 * BLOCK;

/// A block is an `f32` scale and [`BLOCK`] codes. An element is the scale times its code's level,
/// which is a two's complement integer or a `float8_e4m3fn`. Of 4-bit codes, byte `i` holds that
/// of element `i` in its low half and that of element `i + BLOCK / 2` in its high half.
///
/// The scale puts the largest finite magnitude at `top`. If the block holds an infinity or a NaN,
/// it puts it at `below_top` and is stored negated; then `top` stands for infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Format {
    pub top: f32,
    pub below_top: f32,
    /// The code of NaN.
    pub nan: u8,
    pub bits: u8,
    pub is_float: bool,
}

impl Format {
    pub const FP8: Self = Self { top: 448., below_top: 416., nan: 0x7f, bits: 8, is_float: true };
    pub const INT8: Self = Self { top: 127., below_top: 126., nan: 0x80, bits: 8, is_float: false };
    pub const INT4: Self = Self { top: 7., below_top: 6., nan: 0x8, bits: 4, is_float: false };

    /// The format of a lossy codec.
    pub const fn of(codec: Codec) -> Option<Self> {
        match codec {
            Codec::Fp8 => Some(Self::FP8),
            Codec::Int8 => Some(Self::INT8),
            Codec::Int4 => Some(Self::INT4),
            Codec::Plain => None,
        }
    }

    /// The size of `count` elements once they are encoded.
    pub const fn bytes(self, count: usize) -> usize {
        count.div_ceil(BLOCK) * (size_of::<f32>() + BLOCK * self.bits as usize / 8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Task {
    /// From `elements` to `target`.
    Encode,
    /// From the sum of the `sources` to `target`.
    Recode,
    /// From the sum of the `sources` to `elements`.
    Decode,
}

/// One pass over `count` elements, which is never none. GPU kernels take it as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Conversion {
    pub elements: usize,
    pub count: usize,
    /// `runs` runs of blocks, which start `stride` bytes apart.
    pub sources: usize,
    pub stride: usize,
    pub target: usize,
    pub runs: u32,
    /// What the sum is divided by.
    pub divisor: f32,
    pub format: Format,
    pub task: Task,
    pub dtype: DType,
    /// What rounding lost replaces `elements` in an encoding, and is added to them in a recoding.
    pub keeps_loss: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Convert(Conversion),
    /// An all-to-all or an in-place all-gather of bytes in the scratch space.
    Move(Op),
}

/// How one rank runs a quantized operation, a piece at a time.
///
/// Scratch space is a row or two with a *slot* for each rank. The first row is what this rank has
/// encoded, and later what it gathers. The second is what it gets to add up.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    op: &'a Op,
    format: Format,
    rank: Rank,
    size: usize,
    /// The most elements in a slot.
    capacity: usize,
}

impl<'a> Plan<'a> {
    /// A row holds about `row` elements, which must be the same number on all ranks.
    ///
    /// # Panics
    /// If the operation's codec is not lossy.
    pub fn new(op: &'a Op, rank: Rank, size: usize, row: usize) -> Self {
        let format = Format::of(op.codec).expect("the codec is lossy");
        Self { op, format, rank, size, capacity: (row / size).max(1).next_multiple_of(GRAIN) }
    }

    pub fn scratch_bytes(&self) -> usize {
        let rows = if self.swaps_whole() { 1 } else { 2 };
        rows * self.size * self.format.bytes(self.slot(0))
    }

    /// All ranks get the same moves in the same order. An empty operation has none.
    pub fn stages(self, scratch: usize) -> impl Iterator<Item = Stage> {
        let pieces = (0..self.length()).step_by(self.capacity * self.slots_per_piece());
        pieces.flat_map(move |start| self.piece(start, scratch)).filter(|stage| match stage {
            Stage::Convert(conversion) => conversion.count > 0,
            Stage::Move(_) => true,
        })
    }

    /// Two ranks send no more by swapping everything, which saves a hop and a rounding.
    fn swaps_whole(&self) -> bool {
        self.op.kind == Kind::AllReduce && self.size <= 2
    }

    /// The elements that pieces are cut from: the whole input, or its longest part.
    fn length(&self) -> usize {
        match self.op.kind {
            Kind::AllReduce => self.op.input.count(),
            _ => (0..self.size).map(|owner| self.part(owner).count).max().unwrap_or(0),
        }
    }

    fn slots_per_piece(&self) -> usize {
        if self.op.kind == Kind::AllReduce && !self.swaps_whole() { self.size } else { 1 }
    }

    /// The elements in a slot, in the piece that begins at `start`.
    fn slot(&self, start: usize) -> usize {
        let share = (self.length() - start).div_ceil(self.slots_per_piece());
        share.next_multiple_of(GRAIN).min(self.capacity)
    }

    fn part(&self, owner: Rank) -> Buffer {
        self.op.input.part(owner, self.size, self.op.dtype)
    }

    fn piece(&self, start: usize, scratch: usize) -> Vec<Stage> {
        let Self { op, format, rank, size, .. } = *self;
        let slot = self.slot(start);
        let stride = format.bytes(slot);
        let (first_row, second_row) = (scratch, scratch + size * stride);
        let own_slot = first_row + rank * stride;
        let window = |buffer: Buffer, start: usize, count: usize| {
            let start = start.min(buffer.count);
            buffer.slice(start, count.min(buffer.count - start), op.dtype)
        };
        let input = window(op.input.whole(), start, slot * self.slots_per_piece());
        let output = window(op.output.whole(), start, slot * self.slots_per_piece());
        let share = |owner: Rank| match op.kind {
            Kind::AllReduce => window(input, owner * slot, slot),
            _ => window(self.part(owner), start, slot),
        };

        let convert = |task, Buffer { addr, count }, sources, runs: usize, target| {
            Stage::Convert(Conversion {
                elements: addr,
                count,
                sources,
                stride,
                target,
                runs: runs as u32,
                divisor: if op.reduce == ReduceOp::Avg { runs as f32 } else { 1. },
                format,
                task,
                dtype: op.dtype,
                keeps_loss: op.keeps_loss,
            })
        };
        let encode = |elements, target| convert(Task::Encode, elements, 0, 0, target);
        let decode = |sources, runs| convert(Task::Decode, output, sources, runs, 0);
        let moving =
            |kind, input, output| Stage::Move(Op { input, output, ..Op::new(kind, DType::U8) });
        let gather = || {
            let slots = |addr, slots| Parts::Whole(Buffer { addr, count: slots * stride });
            moving(Kind::AllGather, slots(own_slot, 1), slots(first_row, size))
        };
        let exchange = || {
            let filled = |row, peer, owner| Buffer {
                addr: row + peer * stride,
                count: format.bytes(share(owner).count),
            };
            let outgoing = (0..size).map(|peer| filled(first_row, peer, peer)).collect();
            let incoming = (0..size).map(|peer| filled(second_row, peer, rank)).collect();
            moving(Kind::AllToAll, Parts::PerRank(outgoing), Parts::PerRank(incoming))
        };

        if self.swaps_whole() {
            vec![encode(input, own_slot), gather(), decode(first_row, size)]
        } else if op.kind == Kind::AllReduce {
            let recode = convert(Task::Recode, share(rank), second_row, size, own_slot);
            vec![encode(input, first_row), exchange(), recode, gather(), decode(first_row, 1)]
        } else {
            let parts = (0..size).map(|owner| encode(share(owner), first_row + owner * stride));
            parts.chain([exchange(), decode(second_row, size)]).collect()
        }
    }
}
