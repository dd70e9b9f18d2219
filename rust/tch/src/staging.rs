//! Turns tensors into the engine's buffers. Those are contiguous, so other tensors are copied.

use rsccl_engine::{Buffer, DType, Error, Kind, Op, Parts, Place, Result, Stream};
use tch::{Device, TchError, Tensor};

pub fn failure(cause: TchError) -> Error {
    Error::system("torch failed", cause)
}

pub fn place(device: Device) -> Result<Place> {
    match device {
        Device::Cpu => Ok(Place::Host),
        Device::Cuda(index) => Ok(Place::Gpu { device: index as i32, stream: Stream(0) }),
        _ => Err(Error::invalid(format_args!("{device:?} is neither CPU nor CUDA"))),
    }
}

fn dtype(tensor: &Tensor) -> Result<DType> {
    use tch::Kind::*;
    Ok(match tensor.f_kind().map_err(failure)? {
        Bool => DType::Bool,
        Uint8 => DType::U8,
        Int8 => DType::I8,
        Int16 => DType::I16,
        Int => DType::I32,
        Int64 => DType::I64,
        Float8e4m3fn => DType::F8E4M3,
        Float8e5m2 => DType::F8E5M2,
        Half => DType::F16,
        BFloat16 => DType::BF16,
        Float => DType::F32,
        Double => DType::F64,
        ComplexHalf => DType::C32,
        ComplexFloat => DType::C64,
        ComplexDouble => DType::C128,
        other => {
            return Err(Error::unsupported(format_args!("rsccl cannot move {other:?} tensors")));
        }
    })
}

/// The tensor itself where the engine can use its memory, and else a copy.
fn packed(tensor: &Tensor) -> Result<Tensor> {
    let resolved = tensor.f_resolve_conj().and_then(|it| it.f_resolve_neg());
    resolved.and_then(|it| it.f_contiguous()).map_err(failure)
}

/// Whether no two elements can share memory: each dimension steps over all the finer ones.
fn is_spread(tensor: &Tensor) -> bool {
    let dims = tensor.stride().into_iter().zip(tensor.size());
    let mut dims: Vec<_> = dims.filter(|(_, size)| *size > 1).collect();
    dims.sort_unstable();
    let step = |reach, (stride, size)| (stride >= reach).then(|| reach + (size - 1) * stride);
    tensor.numel() == 0 || dims.into_iter().try_fold(1_i64, step).is_some()
}

pub struct Staged<'a> {
    kind: Kind,
    dtype: DType,
    device: Device,
    input: Option<Tensor>,
    /// The caller's tensor, and the one that the engine writes.
    output: Option<(&'a Tensor, Tensor)>,
}

impl<'a> Staged<'a> {
    /// There is at least one tensor.
    pub fn new(kind: Kind, output: Option<&'a Tensor>, input: Option<&Tensor>) -> Result<Self> {
        let refuse = |reason: &str| Err(Error::invalid(format_args!("{kind}: {reason}")));
        let tensors: Vec<&Tensor> = output.into_iter().chain(input).collect();
        if tensors.iter().any(|it| !it.defined() || it.is_sparse() || it.is_mkldnn()) {
            return refuse("a tensor is undefined, or is not dense");
        }
        let (first, last) = (tensors[0], tensors[tensors.len() - 1]);
        let (ours, device) = (dtype(first)?, first.device());
        if (ours, device) != (dtype(last)?, last.device()) {
            return refuse("the tensors differ in type or device");
        }
        if output.is_some_and(|it| !is_spread(it)) {
            return refuse("the output may overlap itself; copy it first");
        }
        let output = output.map(|it| Ok::<_, Error>((it, packed(it)?))).transpose()?;
        let input = match (input, &output) {
            (Some(it), Some((given, written))) if std::ptr::eq(it, *given) => {
                Some(written.shallow_clone())
            }
            _ => input.map(packed).transpose()?,
        };
        Ok(Self { kind, dtype: ours, device, input, output })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn op(&self) -> Op {
        let parts = |tensor: Option<&Tensor>| {
            let buffer = |it: &Tensor| Buffer { addr: it.data_ptr() as usize, count: it.numel() };
            Parts::Whole(tensor.map(buffer).unwrap_or_default())
        };
        let (input, output) = (self.input.as_ref(), self.output.as_ref().map(|(_, it)| it));
        Op { input: parts(input), output: parts(output), ..Op::new(self.kind, self.dtype) }
    }

    /// Gives the caller's output its values, if the engine wrote a copy.
    pub fn finish(self) -> Result<()> {
        match self.output {
            Some((given, written)) if given.data_ptr() != written.data_ptr() => {
                given.shallow_clone().f_copy_(&written).map_err(failure)
            }
            _ => Ok(()),
        }
    }
}
