use super::numbers::Number;
use super::*;
use half::{bf16, f16};
use proptest::prelude::*;
use rsccl_core::schedule::{Form, Term};

/// Folds `inputs` into a fresh output, with a factor of 1.5 plus the input's index.
fn fold(isa: Isa, reduction: Reduction, inputs: &[(&[u8], Form)], form: Form) -> Vec<u8> {
    let count = inputs[0].0.len() / reduction.size(inputs[0].1);
    let mut output = vec![0xee; count * reduction.size(form) + 1];
    let terms = inputs.iter().enumerate().map(|(index, &(bytes, form))| Term {
        addr: bytes.as_ptr() as usize,
        form,
        factor: 1.5 + index as f64,
    });
    let (terms, outputs) = (&terms.collect::<Vec<_>>(), &[output.as_mut_ptr() as usize]);
    // SAFETY: all buffers hold `count` values, and callers pass an available instruction set.
    unsafe { Job { reduction, count, terms, form, outputs }.run(isa) };
    assert_eq!(output.pop(), Some(0xee), "wrote past the end");
    output
}

/// The value of a narrow float, from the definition of its format.
fn decode(dtype: DType, code: u16) -> f32 {
    let (mantissa_bits, bias) = match (dtype, code) {
        (DType::F16, _) => return f16::from_bits(code).to_f32(),
        (DType::BF16, _) => return bf16::from_bits(code).to_f32(),
        (DType::F8E5M2, _) => return f16::from_bits(code << 8).to_f32(),
        (DType::F8E4M3, 0x7f | 0xff) => return f32::NAN,
        (DType::F8E4M3, _) => (3, 7),
        (_, 0x80) => return f32::NAN,
        (DType::F8E4M3Fnuz, _) => (3, 8),
        _ => (2, 16),
    };
    let exponent = i32::from(code & 0x7f) >> mantissa_bits;
    let fraction = f32::from(code % (1 << mantissa_bits)) / (1 << mantissa_bits) as f32;
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

/// Every code widens to its value, every value narrows to its code, and what lies between two
/// neighbours goes to the nearer, or to the even one.
fn check_conversions<T: Number<Wide = f32>>(dtype: DType, of: fn(u16) -> T, code_of: fn(T) -> u16) {
    let narrow = |value: f32| code_of(T::narrow(value));
    let sign = 1 << (8 * dtype.size() - 1);
    for code in 0..=(sign - 1) | sign {
        let value = decode(dtype, code);
        assert!(same(of(code).widen(), value), "{dtype} {code:#x}");
        assert_eq!(narrow(value), if value.is_nan() { narrow(f32::NAN) } else { code });
    }
    assert!(decode(dtype, narrow(f32::NAN)).is_nan());
    let finite = (0..sign).take_while(|&code| decode(dtype, code).is_finite()).count() as u16;
    for low in 0..finite {
        let below = decode(dtype, low);
        let last = low + 1 == finite;
        let gap =
            if last { below - decode(dtype, low - 1) } else { decode(dtype, low + 1) - below };
        let (middle, high) =
            (below + gap / 2.0, if last { narrow(f32::INFINITY) } else { low + 1 });
        let nearest = [middle.next_down(), middle, middle.next_up()].map(narrow);
        assert_eq!(nearest, [low, if low % 2 == 0 { low } else { high }, high], "{dtype} {low:#x}");
    }
    assert!(!decode(dtype, narrow(f32::MAX)).is_finite());
    assert_eq!(decode(dtype, narrow(-1e-44)), 0.0);
}

#[test]
fn narrow_floats_convert_exactly() {
    check_conversions(DType::F16, F16, |it| it.0);
    check_conversions(DType::BF16, Bf16, |it| it.0);
    check_conversions(DType::F8E4M3, |code| F8E4M3(code as u8), |it| it.0.into());
    check_conversions(DType::F8E5M2, |code| F8E5M2(code as u8), |it| it.0.into());
    check_conversions(DType::F8E4M3Fnuz, |code| F8E4M3Fnuz(code as u8), |it| it.0.into());
    check_conversions(DType::F8E5M2Fnuz, |code| F8E5M2Fnuz(code as u8), |it| it.0.into());
}

fn integer_reference(dtype: DType, op: ReduceOp, codes: &[u64]) -> u64 {
    let unused = 64 - 8 * dtype.size();
    let values = codes.iter().map(|&code| match dtype {
        DType::Bool => i128::from(code != 0),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            ((code << unused) as i64 >> unused).into()
        }
        _ => code.into(),
    });
    let combine = |a: i128, b: i128| match op {
        ReduceOp::Product => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => a + b,
    };
    let result = values.reduce(combine).unwrap();
    match (dtype, op) {
        (DType::Bool, _) => u64::from(result != 0),
        (_, ReduceOp::Avg) => (result / codes.len() as i128) as u64,
        _ => result as u64,
    }
}

/// Rounding `f64` arithmetic to `f32` after every step gives what `f32` arithmetic does.
fn float_reference(dtype: DType, op: ReduceOp, codes: &[u64]) -> u64 {
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let values = codes.iter().enumerate().map(|(index, &code)| {
        let value = match dtype {
            DType::F64 => f64::from_bits(code),
            DType::F32 => f32::from_bits(code as u32).into(),
            _ => decode(dtype, code as u16).into(),
        };
        if op == ReduceOp::PreMulSum { round(value * (1.5 + index as f64)) } else { value }
    });
    let combine = |a: f64, b: f64| match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        ReduceOp::Product => round(a * b),
        _ => round(a + b),
    };
    let divisor = if op == ReduceOp::Avg { codes.len() as f64 } else { 1.0 };
    let result = values.reduce(combine).unwrap() / divisor;
    let (double, single) =
        if result.is_nan() { (f64::NAN, f32::NAN) } else { (result, result as f32) };
    match dtype {
        DType::F64 => double.to_bits(),
        DType::F32 => single.to_bits().into(),
        DType::F16 => f16::from_f32(single).to_bits().into(),
        DType::BF16 => bf16::from_f32(single).to_bits().into(),
        DType::F8E4M3 => F8E4M3::narrow(single).0.into(),
        DType::F8E5M2 => F8E5M2::narrow(single).0.into(),
        DType::F8E4M3Fnuz => F8E4M3Fnuz::narrow(single).0.into(),
        _ => F8E5M2Fnuz::narrow(single).0.into(),
    }
}

/// Random bits, of which a type takes the highest. Zeros, infinities and NaNs are frequent.
fn bits() -> impl Strategy<Value = u64> {
    let specials = [0, 0x8000, 0x7c00, 0x7f80, 0xff80, 0x7ff0, 0xfff0, 0xffff, 0x7fff];
    prop_oneof![any::<u64>(), prop::sample::select(specials.map(|top: u64| top << 48).to_vec())]
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    #[test]
    fn every_kernel_matches_a_scalar_reference(
        ranks in 1..5usize,
        columns in prop::collection::vec([bits(), bits(), bits(), bits()], 1..150),
    ) {
        let pairs = DType::ALL.iter().flat_map(|&d| ReduceOp::ALL.iter().map(move |&op| (d, op)));
        for (dtype, op) in pairs.filter(|(d, op)| d.supports(*op) && d.real_part().is_none()) {
            let (size, reduction) = (dtype.size(), Reduction { dtype, op, ranks });
            let codes = columns.iter().map(|column| column.map(|bits| bits >> (64 - 8 * size)));
            let bytes = |code: u64| code.to_le_bytes().into_iter().take(size);
            let input = |rank: usize| codes.clone().flat_map(|codes| bytes(codes[rank])).collect();
            let inputs: Vec<Vec<u8>> = (0..ranks).map(input).collect();
            let terms: Vec<_> = inputs.iter().map(|input| (&input[..], Form::Element)).collect();
            let reference = if dtype.is_float() { float_reference } else { integer_reference };
            let expected = codes.clone().flat_map(|codes| bytes(reference(dtype, op, &codes[..ranks])));
            let expected: Vec<u8> = expected.collect();

            for isa in Isa::available() {
                let whole = fold(isa, reduction, &terms, Form::Element);
                prop_assert_eq!(&whole, &expected, "{} of {} with {:?}", op, dtype, isa);
                let partial = fold(isa, reduction, &terms, Form::Partial);
                let finished = fold(isa, reduction, &[(&partial, Form::Partial)], Form::Element);
                prop_assert_eq!(&finished, &expected, "partial {} of {} with {:?}", op, dtype, isa);
            }
        }
    }
}
