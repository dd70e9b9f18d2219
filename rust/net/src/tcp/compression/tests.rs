use super::blocks::{Coder, Width, longest_code};
use super::gauge::Gauge;
use super::pieces::{PIECE, PREFIX};
use super::{Decoder, Encoder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rsccl_core::Compression;
use rsccl_core::schedule::Span;
use std::io::{self, Read};
use std::slice;
use std::time::Duration;

const WIDTHS: [Width; 2] = [Width::Half, Width::Single];
const GUARD: [u8; 16] = [0xee; 16];

fn noise(seed: u8, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut noise);
    noise
}

/// Normally distributed, as float32.
fn normal(count: usize) -> Vec<u32> {
    let value = |bytes: &[u8]| {
        let uniform = |at: usize| f32::from(u16::from_le_bytes([bytes[at], bytes[at + 1]])) + 0.5;
        let (radius, turn) = (uniform(0) / 65536.0, uniform(2) / 65536.0);
        (0.02 * (-2.0 * radius.ln()).sqrt() * (turn * std::f32::consts::TAU).cos()).to_bits()
    };
    noise(0, 4 * count).chunks(4).map(value).collect()
}

fn bfloat16(count: usize) -> Vec<u8> {
    normal(count).into_iter().flat_map(|bits| ((bits >> 16) as u16).to_le_bytes()).collect()
}

fn encoded(coder: Coder, width: Width, values: &[u8]) -> Vec<u8> {
    let mut code = vec![0; longest_code(values.len())];
    let len = coder.encode(width, values, &mut code);
    code[..len].to_vec()
}

/// Checks the round trip on every instruction set, and gives the length of the code.
fn round_trip(width: Width, values: &[u8]) -> usize {
    let code = encoded(Coder::best(), width, values);
    for coder in Coder::available() {
        let mut decoded = vec![0xee; values.len()];
        assert_eq!(coder.decode(width, &code, &mut decoded), Some(()));
        assert!(decoded == values && encoded(coder, width, values) == code);
    }
    code.len()
}

#[test]
fn every_16_bit_pattern_survives_among_its_like_and_as_an_escape() {
    let all: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let mut mixed = bfloat16(4 << 16);
    mixed.chunks_mut(8).zip(all.chunks(2)).for_each(|(to, odd)| to[2..4].copy_from_slice(odd));
    for width in WIDTHS {
        round_trip(width, &all);
        assert!(round_trip(width, &mixed) < mixed.len());
    }
}

#[test]
fn normal_values_shrink() {
    let ratio = |width, values: &[u8]| values.len() as f64 / round_trip(width, values) as f64;
    let singles = |mask: u32| -> Vec<u8> {
        normal(1 << 15).into_iter().flat_map(|bits| (bits & mask).to_le_bytes()).collect()
    };
    assert!(ratio(Width::Half, &bfloat16(1 << 15)) > 1.38);
    assert!(ratio(Width::Single, &singles(u32::MAX)) > 1.15);
    // Gradients that autocast made in bfloat16, and in float16.
    assert!(ratio(Width::Single, &singles(!0xffff)) > 2.75);
    assert!(ratio(Width::Single, &singles(!0x1fff)) > 2.15);
    assert!(ratio(Width::Single, &singles(0)) > 500.0);
}

/// What an encoder writes for `values`, at most `limit` bytes at a time, on a link of that `rate`.
fn wire(encoder: &mut Encoder, values: &[u8], limit: usize, rate: u64) -> Vec<u8> {
    let (payload, mut wire) = (Span { addr: values.as_ptr() as _, len: values.len() }, Vec::new());
    loop {
        let deliveries = (wire.len() as u64, rate);
        let write = |spans: &[Span]| {
            let before = wire.len();
            for span in spans.iter().filter(|span| span.len > 0) {
                let len = span.len.min(limit - (wire.len() - before));
                // SAFETY: the spans are the payload's and the encoder's.
                wire.extend_from_slice(unsafe { slice::from_raw_parts(span.addr as _, len) });
            }
            Ok(wire.len() - before)
        };
        // SAFETY: the payload is `values`.
        if unsafe { encoder.write_to(payload, Width::Half, || deliveries, write) }.unwrap().is_last
        {
            return wire;
        }
    }
}

fn read(decoder: &mut Decoder, wire: &mut &[u8], len: usize, limit: usize) -> io::Result<Vec<u8>> {
    let mut values = [&vec![0; len][..], &GUARD].concat();
    let payload = Span { addr: values.as_mut_ptr() as _, len };
    let outcome = loop {
        let read = |span: Span| {
            // SAFETY: the span is the payload's or the decoder's.
            let place = unsafe { slice::from_raw_parts_mut(span.addr as _, span.len.min(limit)) };
            wire.read_exact(place).map(|()| place.len())
        };
        // SAFETY: the payload lies in `values`.
        match unsafe { decoder.read_from(payload, read) } {
            Ok(stride) if !stride.is_last => {}
            outcome => break outcome,
        }
    };
    assert_eq!(values.split_off(len), GUARD);
    outcome.map(|_| values)
}

#[test]
fn payloads_survive_any_fragmentation_and_noise_goes_plain() {
    let payloads = [[bfloat16(PIECE / 2), noise(1, PIECE + 3)].concat(), noise(2, 2 * PIECE)];
    let (mut encoder, mut decoder) = (Encoder::new(Compression::Lossless), Decoder::default());
    for (writes, reads) in [(3, usize::MAX), (usize::MAX, 3), (70_001, 999)] {
        let wires = payloads.each_ref().map(|values| wire(&mut encoder, values, writes, 0));
        assert!(wires[0].len() < 2 * PIECE * 9 / 10);
        assert_eq!(wires[1].len(), 2 * (PREFIX + PIECE));
        let mut stream = &wires.concat()[..];
        for values in &payloads {
            assert!(read(&mut decoder, &mut stream, values.len(), reads).unwrap() == *values);
        }
    }
}

#[test]
fn auto_codes_only_on_a_slow_link() {
    let values = bfloat16(PIECE / 2).repeat(12);
    let shrinks = |rate| wire(&mut Encoder::default(), &values, PIECE, rate).len() < values.len();
    assert_eq!([0, 1000, 5_000_000_000].map(shrinks), [false, true, false]);
}

#[test]
fn auto_tries_ever_less_often_while_coding_loses() {
    let tries = |saved, micros| {
        let mut gauge = Gauge::default();
        (1..=5).for_each(|turn| gauge.note_deliveries((turn << 20, 1_250_000_000)));
        // Nothing has arrived since, so this is one burst seen many times.
        (0..5).for_each(|_| gauge.note_deliveries((5 << 20, u64::MAX)));
        let time = Duration::from_micros(micros);
        let mut tries = 0;
        for _ in 0..1000 {
            if !gauge.skips(1) {
                gauge.note_try(saved, time);
                tries += 1;
            }
        }
        tries
    };
    assert_eq!([tries(38_000, 12), tries(38_000, 40), tries(0, 1)], [1000, 11, 11]);
}

/// Noise of which only some bits are left, so that every kind of plane comes up.
fn sparse_noise() -> impl Strategy<Value = Vec<u8>> {
    let mask = prop_oneof![Just(0), Just(0xff), any::<u8>()];
    (any::<u8>(), 1..9000_usize, prop::collection::vec(mask, 4)).prop_map(|(seed, len, masks)| {
        noise(seed, len).iter().zip(masks.iter().cycle()).map(|(byte, mask)| byte & mask).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_survive(values in sparse_noise(), width in prop::sample::select(&WIDTHS)) {
        round_trip(width, &values);
    }

    #[test]
    fn a_decoder_stays_within_its_payload_whatever_it_reads(
        values in sparse_noise(),
        flips in prop::collection::vec((prop_oneof![0..8_usize, 0..9000_usize], any::<u8>()), 1..6),
        cut in any::<bool>(),
    ) {
        let mut wire = wire(&mut Encoder::new(Compression::Lossless), &values, PIECE, 0);
        let len = wire.len();
        flips.into_iter().for_each(|(at, flip)| wire[at % len] ^= flip);
        wire.extend(noise(0, if cut { 0 } else { 9000 }));
        let mut stream = &wire[..];
        let _ = read(&mut Decoder::default(), &mut stream, values.len(), usize::MAX);
        prop_assert!(wire.len() - stream.len() <= PREFIX + values.len());
    }

    #[test]
    fn only_a_code_of_the_right_length_is_accepted(values in sparse_noise(), junk in sparse_noise()) {
        let (coder, mut decoded) = (Coder::best(), values.clone());
        for width in WIDTHS {
            let code = encoded(coder, width, &values);
            prop_assert_eq!(coder.decode(width, &code[..code.len() - 1], &mut decoded), None);
            prop_assert_eq!(coder.decode(width, &[&code[..], &[0]].concat(), &mut decoded), None);
            let _ = coder.decode(width, &junk, &mut decoded);
        }
    }
}
