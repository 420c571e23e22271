//! Finding frames in a stream, wherever the network cuts it.

use amq_protocol::frame::AMQPFrame;
use rand::{RngExt, rngs::StdRng, seq::SliceRandom};
use shardmq::internals::amqp::Frame;

use super::{
    FRAME_MAX, content::random_header, for_seeds, methods::every_method, they_decode, they_encode, twin::random_bytes,
};

#[test]
fn frame_cut_at_any_byte_waits_for_the_rest() {
    for_seeds(5, |rng| {
        for bytes in every_frame(rng).iter().map(they_encode) {
            for cut in 0..bytes.len() {
                let mut input = &bytes[..cut];
                assert_eq!(Frame::take(&mut input, FRAME_MAX), Ok(None));
                assert_eq!(input.len(), cut, "a partial frame must stay in the input");
                assert!((1..=bytes.len() - cut).contains(&Frame::missing(input)), "cut at {cut} of {}", bytes.len());
            }
            assert_eq!(Frame::missing(&bytes), 0);
        }
    });
}

#[test]
fn stream_read_in_any_pieces_gives_the_same_frames() {
    for_seeds(30, |rng| {
        let sent = every_frame(rng);
        let stream: Vec<_> = sent.iter().flat_map(they_encode).collect();

        let (mut buffer, mut received) = (Vec::new(), Vec::new());
        for piece in stream.chunks(rng.random_range(1..500)) {
            buffer.extend_from_slice(piece);
            let mut input = &buffer[..];
            while let Some(frame) = Frame::take(&mut input, FRAME_MAX).unwrap() {
                let mut bytes = Vec::new();
                frame.encode(&mut bytes);
                received.push(they_decode(&bytes));
            }
            buffer = input.to_vec();
        }
        assert_eq!(received, sent);
        assert!(buffer.is_empty());
    });
}

/// Every method and every other kind of frame, in random order.
pub fn every_frame(rng: &mut StdRng) -> Vec<AMQPFrame> {
    let mut frames = vec![AMQPFrame::Heartbeat, AMQPFrame::Body(1, Vec::new())];
    for (_, method) in every_method(rng) {
        frames.push(AMQPFrame::Method(if method.is_channel0_only() { 0 } else { 1 }, method));
    }
    for _ in 0..10 {
        frames.push(AMQPFrame::Header(1, random_header(rng).1));
        frames.push(AMQPFrame::Body(1, random_bytes(rng, 1000)));
    }
    frames.shuffle(rng);
    frames
}
