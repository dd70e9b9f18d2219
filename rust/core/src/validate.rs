//! The checks that one rank can make alone, before anything is sent.

use crate::{Buffer, DType, Error, Kind, Op, Parts, Rank, ReduceOp, Result, RmsNorm};
use std::fmt::Display;

impl Op {
    /// Checks the operation as called by `rank` of `size`, and turns a reduction of complex
    /// numbers into one of their halves, so that no transport has to.
    #[inline]
    pub fn validate(&mut self, rank: Rank, size: usize) -> Result<()> {
        self.check_peer(size)?;
        if self.kind.reduces() {
            self.check_reduction()?;
        }
        if let Some(norm) = self.epilogue {
            self.check_norm(norm)?;
        }
        let is_root = self.peer == Some(rank);
        let (input, output) = (&self.input, &self.output);
        let own = |side: &Parts, name: &str| self.own_part(side, name, rank, size);
        let whole = |side: &Parts, name: &str| self.single(side, name);
        // The input and output that this rank passes to itself.
        let (from, to) = match self.kind {
            Kind::Barrier => return Ok(()),
            Kind::Send => return whole(input, "input").map(drop),
            Kind::Recv => return whole(output, "output").map(drop),
            Kind::Reduce | Kind::Gather if !is_root => return whole(input, "input").map(drop),
            Kind::Broadcast | Kind::Scatter if !is_root => {
                return whole(output, "output").map(drop);
            }
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => {
                (whole(input, "input")?, whole(output, "output")?)
            }
            Kind::AllGather | Kind::Gather => (whole(input, "input")?, own(output, "output")?),
            Kind::Scatter | Kind::ReduceScatter => (own(input, "input")?, whole(output, "output")?),
            Kind::AllToAll => (own(input, "input")?, own(output, "output")?),
        };
        if from.count != to.count {
            return Err(self.refuse(format_args!(
                "rank {rank} passes itself {} elements, but its output has room for {} of them \
                 (the input holds {} elements and the output {}, in a group of {size})",
                from.count,
                to.count,
                input.count(),
                output.count(),
            )));
        }
        Ok(())
    }

    /// Whether writing an output could clobber an input that is still needed. Such a call must be
    /// given a copy of its input.
    pub fn clobbers_input(&self, rank: Rank, size: usize) -> bool {
        let part = |side: &Parts| side.part(rank, size, self.dtype);
        let is_root = self.peer == Some(rank);
        let in_place = match self.kind {
            Kind::Barrier | Kind::Send | Kind::Recv => return false,
            _ if self.kind.is_rooted() && !is_root => return false,
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => {
                let (input, output) = (self.input.whole(), self.output.whole());
                return input != output && input.overlaps(output, self.dtype);
            }
            Kind::AllGather | Kind::Gather => self.input.whole() == part(&self.output),
            Kind::Scatter | Kind::ReduceScatter => part(&self.input) == self.output.whole(),
            Kind::AllToAll => false,
        };
        // Most sides lie apart as a whole, which spares comparing every part with every other.
        if !hull(&self.input, self.dtype).overlaps(hull(&self.output, self.dtype), DType::U8) {
            return false;
        }
        let overlaps = self.input.buffers().iter().flat_map(|input| {
            self.output.buffers().iter().filter(|output| input.overlaps(**output, self.dtype))
        });
        overlaps.count() > usize::from(in_place)
    }

    /// Why something that sums floats, in operations of these `kinds`, cannot run this one.
    pub fn objection_to_float_sum(&self, kinds: &[Kind]) -> Option<&'static str> {
        Some(match self.dtype {
            _ if !kinds.contains(&self.kind) => "it is not for this operation",
            DType::F32 | DType::F16 | DType::BF16 => match self.reduce {
                ReduceOp::Sum | ReduceOp::Avg => return None,
                _ => "it takes SUM and AVG",
            },
            _ => "it takes float32, float16 and bfloat16",
        })
    }

    /// Why the operation's codec cannot carry it.
    pub fn objection_to_codec(&self) -> Option<&'static str> {
        let kinds = [Kind::AllReduce, Kind::ReduceScatter];
        self.codec.is_lossy().then(|| self.objection_to_float_sum(&kinds))?
    }

    /// The error for a call that the algorithm or codec that it `asked` for cannot serve.
    pub fn refusal(&self, asked: impl Display, reason: impl Display) -> Error {
        let kind = self.kind;
        Error::unsupported(format_args!("{kind}: \"{asked}\" cannot serve this call: {reason}"))
    }

    fn check_peer(&self, size: usize) -> Result<()> {
        let role = if self.kind.is_rooted() { "root" } else { "peer" };
        match self.peer {
            Some(peer) if peer >= size => Err(self.refuse(format_args!(
                "the {role} is rank {}, but the group has ranks 0 to {}",
                peer as isize,
                size - 1
            ))),
            None if self.kind.is_rooted() || self.kind == Kind::Send => {
                Err(self.refuse(format_args!("no {role} was given")))
            }
            _ => Ok(()),
        }
    }

    fn check_reduction(&mut self) -> Result<()> {
        if !self.dtype.supports(self.reduce) {
            return Err(
                self.refuse(format_args!("{} is not defined for {}", self.reduce, self.dtype))
            );
        }
        if let Some(half) = self.dtype.real_part() {
            self.dtype = half;
            for side in [&mut self.input, &mut self.output] {
                match side {
                    Parts::Whole(buffer) => buffer.count *= 2,
                    Parts::PerRank(buffers) => buffers.iter_mut().for_each(|part| part.count *= 2),
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn check_norm(&self, norm: RmsNorm) -> Result<()> {
        if let Some(reason) = self.objection_to_float_sum(&[Kind::AllReduce]) {
            return Err(self.refuse(format_args!("a norm cannot follow: {reason}")));
        }
        let (count, width) = (self.output.count(), norm.width);
        let (residual, weight) =
            (Buffer { addr: norm.residual, count }, Buffer { addr: norm.weight, count: width });
        let (input, output) = (self.input.whole(), self.output.whole());
        let pairs = [(input, residual), (output, residual), (output, weight), (residual, weight)];
        if !count.is_multiple_of(width) {
            Err(self.refuse(format_args!("{count} elements are no whole rows of {width}")))
        } else if pairs.iter().any(|(one, other)| one.overlaps(*other, self.dtype)) {
            Err(self
                .refuse(format_args!("the tensor, the residual and the weight must not overlap")))
        } else {
            Ok(())
        }
    }

    fn single(&self, side: &Parts, name: &str) -> Result<Buffer> {
        match side {
            Parts::Whole(buffer) => Ok(*buffer),
            Parts::PerRank(_) => Err(self.refuse(format_args!("the {name} must be one tensor"))),
        }
    }

    fn own_part(&self, side: &Parts, name: &str, rank: Rank, size: usize) -> Result<Buffer> {
        match side {
            Parts::Whole(buffer) if buffer.count % size != 0 => Err(self.refuse(format_args!(
                "the {name}'s {} elements do not divide among {size} ranks",
                buffer.count
            ))),
            Parts::PerRank(buffers) if buffers.len() != size => Err(self.refuse(format_args!(
                "the {name} has {} parts, but the group has {size} ranks",
                buffers.len()
            ))),
            _ => Ok(side.part(rank, size, self.dtype)),
        }
    }

    #[cold]
    fn refuse(&self, reason: std::fmt::Arguments<'_>) -> Error {
        Error::invalid(format_args!("{}: {reason}", self.kind))
    }
}

/// The bytes from a side's first to its last.
fn hull(side: &Parts, dtype: DType) -> Buffer {
    let parts = side.buffers().iter().filter(|part| part.count > 0);
    let addr = parts.clone().map(|part| part.addr).min().unwrap_or(0);
    let end = parts.map(|part| part.addr + part.bytes(dtype)).max().unwrap_or(0);
    Buffer { addr, count: end - addr }
}

#[cfg(test)]
mod tests {
    use crate::{Buffer, DType, Kind, Op, Parts, ReduceOp};

    fn op(kind: Kind, input: (usize, usize), output: (usize, usize)) -> Op {
        let side = |(addr, count)| Parts::Whole(Buffer { addr, count });
        Op { input: side(input), output: side(output), ..Op::new(kind, DType::U8) }
    }

    fn refusal(mut op: Op) -> String {
        op.validate(1, 2).unwrap_err().message
    }

    #[test]
    fn refusals_name_the_cause() {
        assert!(refusal(op(Kind::AllGather, (0, 4), (64, 7))).contains("7 elements do not divide"));
        assert!(refusal(op(Kind::AllGather, (0, 4), (64, 6))).contains("room for 3"));
        let far_root = Op { peer: Some(2), ..op(Kind::Broadcast, (0, 4), (0, 4)) };
        assert!(refusal(far_root).contains("the root is rank 2"));
        let float_xor = Op {
            dtype: DType::F32,
            reduce: ReduceOp::BitXor,
            ..op(Kind::AllReduce, (0, 1), (0, 1))
        };
        assert_eq!(refusal(float_xor), "all_reduce: BXOR is not defined for float32");
    }

    #[test]
    fn complex_sums_become_real_ones() {
        let mut sum = Op { dtype: DType::C64, ..op(Kind::AllReduce, (0, 3), (0, 3)) };
        sum.validate(0, 2).unwrap();
        assert_eq!((sum.dtype, sum.input.count(), sum.output.count()), (DType::F32, 6, 6));
    }

    #[test]
    fn only_exactly_in_place_overlap_is_safe() {
        assert!(!op(Kind::AllReduce, (8, 4), (8, 4)).clobbers_input(1, 2));
        assert!(op(Kind::AllReduce, (8, 4), (9, 4)).clobbers_input(1, 2));
        assert!(!op(Kind::AllGather, (12, 4), (8, 8)).clobbers_input(1, 2));
        assert!(op(Kind::AllGather, (8, 4), (8, 8)).clobbers_input(1, 2));
        assert!(op(Kind::AllToAll, (8, 4), (8, 4)).clobbers_input(1, 2));
    }
}
