//! Content headers, with any choice of properties.

use amq_protocol::{
    frame::{AMQPContentHeader, AMQPFrame},
    protocol::BasicProperties,
};
use rand::{RngExt, rngs::StdRng};
use shardmq::internals::amqp::{ContentHeader, FrameKind, Properties};

use super::{for_seeds, they_decode, they_encode, twin::Twin, we_decode};

#[test]
fn we_read_the_content_headers_that_they_write() {
    for_seeds(500, |rng| {
        let (properties, theirs) = random_header(rng);
        let body_size = theirs.body_size;
        let bytes = they_encode(&AMQPFrame::Header(7, theirs));

        let frame = we_decode(&bytes);
        let header = ContentHeader::decode(frame.payload).unwrap();
        assert_eq!((frame.kind, frame.channel), (FrameKind::Header, 7));
        assert_eq!((header.class, header.body_size), (ContentHeader::BASIC, body_size));
        assert_eq!(Properties::decode(header.properties), Ok(properties));
    });
}

#[test]
fn they_read_the_content_headers_that_we_write() {
    for_seeds(500, |rng| {
        let (properties, theirs) = random_header(rng);
        let (mut encoded, mut bytes) = (Vec::new(), Vec::new());
        properties.encode(&mut encoded);
        let header = ContentHeader { class: ContentHeader::BASIC, body_size: theirs.body_size, properties: &encoded };
        header.encode(7, &mut bytes);

        assert_eq!(they_decode(&bytes), AMQPFrame::Header(7, theirs));
    });
}

pub fn random_header(rng: &mut StdRng) -> (Properties<'static>, AMQPContentHeader) {
    let (mut ours, mut theirs) = (Properties::default(), BasicProperties::default());
    macro_rules! set_some {
        ($($property:ident: $setter:ident,)*) => {$(
            if rng.random() {
                theirs = theirs.$setter(Twin::random(rng));
                ours.$property = theirs.$property().as_ref().map(Twin::ours);
            }
        )*};
    }
    set_some! {
        content_type: with_content_type,
        content_encoding: with_content_encoding,
        headers: with_headers,
        delivery_mode: with_delivery_mode,
        priority: with_priority,
        correlation_id: with_correlation_id,
        reply_to: with_reply_to,
        expiration: with_expiration,
        message_id: with_message_id,
        timestamp: with_timestamp,
        kind: with_type,
        user_id: with_user_id,
        app_id: with_app_id,
        cluster_id: with_cluster_id,
    }
    (ours, AMQPContentHeader { class_id: 60, body_size: rng.random(), properties: theirs })
}
