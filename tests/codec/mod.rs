//! The codec against `amq-protocol`, an independent one, on seeded random input.
//!
//! Throughout, "ours" is shardmq's form of a value and "theirs" is `amq-protocol`'s.

mod twin;

mod content;
mod frames;
mod garbage;
mod methods;
mod tables;

use amq_protocol::frame::{AMQPFrame, gen_frame, parse_frame};
use rand::{SeedableRng, rngs::StdRng};
use shardmq::internals::amqp::Frame;

const FRAME_MAX: usize = 131_072;

/// Runs `case` once for each seed. The last line of a failed test's output names the seed.
fn for_seeds(count: u64, mut case: impl FnMut(&mut StdRng)) {
    for seed in 0..count {
        eprintln!("with seed {seed}");
        case(&mut StdRng::seed_from_u64(seed));
    }
}

fn they_encode(frame: &AMQPFrame) -> Vec<u8> {
    gen_frame(frame)(Vec::new().into()).expect("amq-protocol encodes its own frame").write
}

fn they_decode(bytes: &[u8]) -> AMQPFrame {
    let (rest, frame) = parse_frame(bytes).expect("amq-protocol accepts the frame");
    assert!(rest.is_empty(), "bytes follow the frame");
    frame
}

fn we_decode(mut bytes: &[u8]) -> Frame<'_> {
    let frame = Frame::take(&mut bytes, FRAME_MAX).unwrap().expect("the frame is whole");
    assert!(bytes.is_empty(), "bytes follow the frame");
    frame
}
