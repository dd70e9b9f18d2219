//! The frames and the lossless code of the TCP link's kernels, run on the CPU.

use super::fixture::TIMEOUT;
use super::stand_in::run_block;
use crate::device::poll_for;
use crate::link::tcp::job::{Format, Job, TILE_BYTES, Transfer};
use half::{bf16, f16};
use rsccl_core::DType;
use rsccl_net::tcp::Ring;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::thread;
use std::time::Duration;

const FORMATS: [Format; 3] = [Format::BF16, Format::F16, Format::F32];
/// The offsets in `Header` of `kernels/frames.cuh`, and its length.
const PAYLOAD: usize = 40;
const HEADER: usize = 48;

/// As in `stand_in/tcp_entries.h`.
#[repr(C)]
struct Trial(*mut u8, *mut u8, u32, u32, *mut bool);

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    /// Close to a normal distribution.
    pub fn normal(&mut self) -> f32 {
        (0..12).map(|_| self.below(1 << 24) as f32 / (1 << 24) as f32).sum::<f32>() - 6.0
    }
}

fn run(entry: &str, frame: &mut [u8], tile: &mut [u8], format: Format) -> bool {
    let (length, mut is_accepted) = (tile.len() as u32, false);
    let trial =
        Trial(frame.as_mut_ptr(), tile.as_mut_ptr(), length, format as u32, &mut is_accepted);
    // SAFETY: the buffers have the lengths that the entries expect.
    unsafe { run_block(entry, &trial, 0, 1) };
    is_accepted
}

fn pack(tile: &[u8], format: Format) -> Vec<u8> {
    let mut frame = vec![0xaa; TILE_BYTES + 128];
    run("pack_tile", &mut frame, &mut tile.to_vec(), format);
    frame
}

fn payload(frame: &[u8]) -> usize {
    u32::from_le_bytes(*frame[PAYLOAD..].first_chunk().unwrap()) as usize
}

/// It writes to an odd address, and nothing around the tile.
fn unpack(frame: &mut [u8], length: usize) -> Option<Vec<u8>> {
    let mut room = vec![7; length + 100];
    let is_accepted = run("unpack_tile", frame, &mut room[1..=length], Format::Plain);
    let tile: Vec<_> = room.drain(1..=length).collect();
    assert!(room.iter().chain(tile.iter().filter(|_| !is_accepted)).all(|byte| *byte == 7));
    is_accepted.then_some(tile)
}

/// The share of its bytes that the tile takes in a frame, from which it must come back whole.
fn round_trip(tile: &[u8], format: Format) -> f64 {
    let mut frame = pack(tile, format);
    assert!(unpack(&mut frame, tile.len()).is_some_and(|back| back == tile));
    payload(&frame) as f64 / tile.len() as f64
}

fn tile_of(format: Format, mut value: impl FnMut() -> f32) -> Vec<u8> {
    let element = || match format {
        Format::BF16 => bf16::from_f32(value()).to_le_bytes().to_vec(),
        Format::F16 => f16::from_f32(value()).to_le_bytes().to_vec(),
        _ => value().to_le_bytes().to_vec(),
    };
    std::iter::repeat_with(element).flatten().take(TILE_BYTES).collect()
}

#[test]
fn every_bit_pattern_survives_among_neighbours_that_compress() {
    let mut random = Random(1);
    for format in FORMATS {
        let (mut tile, size) =
            (tile_of(format, || random.normal()), 2 << usize::from(format == Format::F32));
        tile.chunks_mut(4).filter(|_| size == 4).for_each(|element| element[..2].fill(0));
        // Every sixteenth element of a tile takes the next high half.
        let places = (size - 2..TILE_BYTES).step_by(16 * size);
        for first in (0..1 << 16).step_by(places.len()) {
            for (place, pattern) in places.clone().zip(first..) {
                tile[place..][..2].copy_from_slice(&(pattern as u16).to_le_bytes());
                if size == 4 && first % 1024 == 0 {
                    tile[place - 2..place].fill_with(|| random.below(256) as u8);
                }
            }
            // Half a tile of zeros keeps it worth coding.
            let halves =
                tile.chunks(TILE_BYTES / 2).map(|half| [half, &[0; TILE_BYTES / 2]].concat());
            halves.for_each(|tile| assert!(round_trip(&tile, format) < 0.52));
        }
    }
}

#[test]
fn tiles_of_any_length_and_of_special_values_survive() {
    let mut random = Random(2);
    let special = [0.0, -0.0, f32::NAN, f32::INFINITY, f32::MAX, f32::MIN_POSITIVE, 1e-40, 1e-7];
    for format in FORMATS {
        for value in special {
            assert!(round_trip(&tile_of(format, || value), format) < 0.92);
        }
        let tile = tile_of(format, || *special.get(random.below(40)).unwrap_or(&random.normal()));
        for length in [1, 2, 63, 64, 65, 257, 1000, 4099, TILE_BYTES - 1] {
            round_trip(&tile[..length], format);
        }
    }
}

#[test]
fn normal_values_shrink_and_random_bits_go_plain() {
    let mut random = Random(3);
    let mut share = |format, change: fn(f32) -> f32| {
        round_trip(&tile_of(format, || change(random.normal())), format)
    };
    assert!(share(Format::BF16, |it| it) < 0.72);
    assert!(share(Format::F16, |it| it) < 0.93);
    assert!(share(Format::F32, |it| it) < 0.91);
    assert!(share(Format::F32, |it| bf16::from_f32(it).to_f32()) < 0.40);
    assert!(share(Format::BF16, |it| it.max(0.0)) < 0.65);
    let noise: Vec<_> = (0..TILE_BYTES).map(|_| random.below(256) as u8).collect();
    assert_eq!(FORMATS.map(|format| round_trip(&noise, format)), [1.0; 3]);
}

#[test]
fn a_damaged_frame_is_refused_or_decoded_within_its_bounds() {
    let (mut random, mut refused) = (Random(4), 0);
    for trial in 0..600 {
        let (format, length) =
            (FORMATS[trial % 3], [TILE_BYTES, 1 + random.below(3000)][trial % 2]);
        let mut frame = pack(&tile_of(format, || 1.0 + random.below(9) as f32)[..length], format);
        let (table, end) = (HEADER + length.div_ceil(64), HEADER + payload(&frame));
        match trial / 6 % 4 {
            0 => frame[PAYLOAD + random.below(8)] ^= 1 << random.below(8),
            1 => frame[HEADER + random.below(table - HEADER)] = random.below(256) as u8,
            // The lengths still add up, so the records are read.
            2 => frame[table..].fill([0, 0xff][random.below(2)]),
            _ => frame[table.min(end)..end].fill_with(|| random.below(256) as u8),
        }
        refused += usize::from(unpack(&mut frame, length).is_none());
    }
    assert!(refused > 500, "{refused}");
}

/// Checks whether a kernel that sends `bytes` on one lane `waits` while they are in its ring.
fn assert_waits(ticket: u32, flusher: u32, receives: u32, bytes: usize, waits: bool) {
    // Room for the kernel's reports, its ring and its tensor, none of which has a pump.
    let memory: Vec<_> = (0..3 * Ring::BYTES / 8).map(|_| AtomicU64::new(0)).collect();
    let reports = (memory.as_ptr() as usize).next_multiple_of(128);
    let [rings, data] = [1, 2].map(|index| reports + index * Ring::BYTES);
    let job = Job::new([1; 3], DType::U8, Format::Plain, false, 1);
    let mut job = Job { reports, ticket, counts: [1, receives], ..job };
    job.transfers[0][0] = Transfer { rings, data, bytes };
    // SAFETY: the ring lies in `memory`.
    unsafe { Ring { addr: rings }.set_flusher(flusher) };
    // SAFETY: so does all that the job names, and `memory` outlives the thread.
    let kernel = thread::spawn(move || unsafe { run_block("exchange", &job, 0, 1) });

    let [head, tail] = [0, 128].map(|at| &memory[(rings + at - memory.as_ptr() as usize) / 8]);
    assert!(poll_for(TIMEOUT, || head.load(Acquire) > bytes as u64));
    let patience = if waits { Duration::from_millis(100) } else { TIMEOUT };
    let has_ended = poll_for(patience, || kernel.is_finished());
    tail.store(head.load(Acquire), Release);
    kernel.join().unwrap();
    assert_eq!(has_ended, !waits, "ticket {ticket}, {receives} receives, {bytes} bytes");
}

#[test]
fn a_send_waits_for_its_socket_unless_a_later_kernel_will() {
    for (ticket, flusher, waits) in [(1, 3, false), (3, 3, true), (1, 0, true), (0, 3, true)] {
        assert_waits(ticket, flusher, 0, 8, waits);
    }
}

#[test]
fn an_exchange_lets_no_later_call_overtake_it() {
    let long = 2 * TILE_BYTES;
    for (receives, bytes, waits) in [(1, long, true), (0, long, false), (1, 8, true)] {
        assert_waits(1, 3, receives, bytes, waits);
    }
}
