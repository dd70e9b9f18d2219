//! The decoders, against peers that say anything.

use super::frame::{EAGER_BYTES, FRAME_BYTES, Frame, Label, MAX_OFFERS, WINDOW};
use super::*;
use crate::ticket::Ticket;
use proptest::prelude::*;
use rsccl_core::schedule::Span;
use rsccl_core::{Buffer, Completion, DType, Op, Parts};
use std::time::Duration;

const GUARD: usize = 8;

fn frame() -> impl Strategy<Value = Frame> {
    let number = || prop_oneof![4 => 0..3u64, 1 => any::<u64>()];
    let label = |bytes: BoxedStrategy<u64>| {
        (0..2, prop::sample::select(DType::ALL), bytes).prop_map(|(tag, dtype, bytes)| Label {
            tag,
            dtype,
            bytes,
        })
    };
    let short = prop_oneof![Just(FRAME_BYTES as u64), 0..=EAGER_BYTES as u64];
    let any_length = prop_oneof![Just(FRAME_BYTES as u64), any::<u64>()];
    prop_oneof![
        label(short.boxed()).prop_map(Frame::Eager),
        (label(any_length.boxed()), number()).prop_map(|(label, id)| Frame::Offer { label, id }),
        (number(), any::<bool>())
            .prop_map(|(id, is_in_pieces)| Frame::Payload { id, is_in_pieces }),
        number().prop_map(|id| Frame::Accept { id }),
        number().prop_map(|cost| Frame::Credit { cost }),
    ]
}

/// Mostly well-formed frames, in no sensible order.
fn babble() -> impl Strategy<Value = Vec<u8>> {
    let block = prop_oneof![9 => frame().prop_map(Frame::encode), 1 => any::<[u8; FRAME_BYTES]>()];
    prop::collection::vec(block, 0..12).prop_map(|blocks| blocks.concat())
}

fn say(pipe: &mut Pipe, bytes: &[u8]) {
    let mut rest = Span { addr: bytes.as_ptr() as usize, len: bytes.len() };
    while rest.len > 0 {
        // SAFETY: the span is part of `bytes`.
        let written = unsafe { pipe.write(&[rest]) }.unwrap();
        assert!(written > 0, "the pipe is full");
        rest = rest.window(written, usize::MAX);
    }
}

fn transfer(kind: Kind, buffer: &mut [u8], tag: i32) -> Transfer {
    let side = Parts::Whole(Buffer { addr: buffer.as_mut_ptr() as usize, count: buffer.len() });
    let op =
        Op { input: side.clone(), output: side, peer: Some(1), tag, ..Op::new(kind, DType::U8) };
    // SAFETY: the tests keep the buffer until they have dropped the transfer.
    unsafe { Transfer::new(&op, Duration::MAX, Ticket::new(Arc::new(Completion::default()), 1)) }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_frame_has_exactly_one_encoding(frame in frame(), at in 0..FRAME_BYTES, flip in 1..=255u8) {
        let mut bytes = frame.encode();
        prop_assert_eq!(Frame::decode(&bytes), Some(frame));
        bytes[at] ^= flip;
        match Frame::decode(&bytes) {
            Some(Frame::Eager(label)) if label.bytes > EAGER_BYTES as u64 => panic!("unbounded"),
            other => prop_assert!(other.is_none_or(|other| other.encode() == bytes)),
        }
    }

    #[test]
    fn a_receiver_stays_within_its_buffers_and_loses_no_receive(wire in babble(), step in 1..70usize) {
        let (mut peer, pipe) = Pipe::pair(8192).unwrap();
        let (mut receiver, mut progress) = (Receiver::new(0, 1, pipe), Progress::default());
        let mut buffers = [[0xee; FRAME_BYTES + GUARD]; 3];
        let receives = buffers.iter_mut().map(|buffer| transfer(Kind::Recv, &mut buffer[..FRAME_BYTES], 0));
        let mut posted = Posted::default();
        receives.for_each(|receive| _ = posted.push(receive));
        for fragment in wire.chunks(step) {
            say(&mut peer, fragment);
            if receiver.advance(&mut posted, true, &mut progress).is_err() {
                break;
            }
        }
        prop_assert_eq!(progress.finished + receiver.pending().count() + posted.iter().count(), 3);
        prop_assert!(buffers.iter().all(|buffer| buffer[FRAME_BYTES..] == [0xee; GUARD]));
    }

    #[test]
    fn a_sender_loses_no_send_whatever_the_answers(wire in babble()) {
        let (pipe, mut peer) = Pipe::pair(1 << 18).unwrap();
        let (mut sender, mut progress) = (Sender::default(), Progress::default());
        let mut buffer = vec![0; EAGER_BYTES + 1];
        sender.pipe = Some(pipe);
        (0..3).for_each(|tag| sender.push(transfer(Kind::Send, &mut buffer, tag)));
        say(&mut peer, &wire);
        let _ = (0..4).try_for_each(|_| sender.advance(&mut progress));
        prop_assert_eq!(progress.finished + sender.pending().count(), 3);
    }
}

#[test]
fn a_peer_that_ignores_the_limits_is_cut_off_at_them() {
    let label = Label { tag: 0, dtype: DType::U8, bytes: 4096 };
    for (frame, payload, allowed) in [
        (Frame::Eager(label), 4096, WINDOW / label.cost()),
        (Frame::Offer { label, id: 0 }, 0, MAX_OFFERS),
    ] {
        let (mut peer, pipe) = Pipe::pair(8192).unwrap();
        let mut receiver = Receiver::new(0, 1, pipe);
        let message = [&frame.encode()[..], &vec![0; payload]].concat();
        for _ in 0..=allowed {
            assert!(receiver.ended.is_none());
            say(&mut peer, &message);
            receiver.advance(&mut Posted::default(), true, &mut Progress::default()).unwrap();
        }
        assert_eq!(receiver.ended.unwrap().to_string(), "it sent a malformed message");
    }
}
