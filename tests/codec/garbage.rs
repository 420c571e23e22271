//! No input makes the decoders panic, and what they accept they can write again.

use rand::{RngExt, rngs::StdRng};
use shardmq::internals::amqp::{ContentHeader, Frame, Method, Outgoing, Properties, Table};

use super::{FRAME_MAX, for_seeds, frames::every_frame, they_encode, twin::random_bytes, we_decode};

#[test]
fn random_bytes_are_refused_or_understood() {
    for_seeds(20, |rng| {
        for _ in 0..1000 {
            let bytes = random_bytes(rng, 40);
            assert_taken_whole_or_left(&bytes);
            is_understood(&bytes);
        }
    });
}

/// Random bytes rarely get past the first field. Damage to a good frame reaches the later ones.
#[test]
fn damaged_frames_are_refused_or_understood() {
    let (mut understood, mut refused) = (0, 0);
    for_seeds(20, |rng| {
        for bytes in every_frame(rng).iter().map(they_encode) {
            for _ in 0..10 {
                assert_taken_whole_or_left(&damage(&bytes, rng));
                match is_understood(&damage(we_decode(&bytes).payload, rng)) {
                    true => understood += 1,
                    false => refused += 1,
                }
            }
        }
    });
    assert!(understood > 500 && refused > 500, "the damage is one-sided: {understood} understood, {refused} refused");
}

fn damage(bytes: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let place = rng.random_range(0..=bytes.len());
    match (rng.random_range(0..5), bytes.get_mut(place)) {
        (0, _) => bytes.truncate(place),
        (1, _) | (_, None) => bytes.insert(place, rng.random()),
        // In a length, this claims far more than there is.
        (2, Some(byte)) => *byte = u8::MAX,
        (_, Some(byte)) => *byte = rng.random(),
    }
    bytes
}

fn assert_taken_whole_or_left(bytes: &[u8]) {
    let (mut rest, mut taken) = (bytes, Vec::new());
    if let Ok(Some(frame)) = Frame::take(&mut rest, FRAME_MAX) {
        frame.encode(&mut taken);
    }
    assert_eq!([&taken, rest].concat(), bytes);
}

/// Gives `payload` to every decoder, and checks that whatever one accepts survives a round trip.
fn is_understood(payload: &[u8]) -> bool {
    let method = Method::decode(payload).inspect(|method| {
        let mut bytes = Vec::new();
        method.encode(1, &mut bytes);
        assert_eq!(Method::decode(we_decode(&bytes).payload).as_ref(), Ok(method));
    });
    let properties = ContentHeader::decode(payload).and_then(|header| Properties::decode(header.properties));
    let properties = properties.inspect(|properties| {
        let mut bytes = Vec::new();
        properties.encode(&mut bytes);
        assert_eq!(Properties::decode(&bytes).as_ref(), Ok(properties));
    });
    let table = Table::parse(payload).inspect(|table| {
        assert_eq!(table.sorted().as_table().iter().count(), table.iter().count());
    });
    method.is_ok() || properties.is_ok() || table.is_ok()
}
