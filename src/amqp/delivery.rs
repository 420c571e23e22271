//! Encodes the three frames of a small delivery in one pass.

use super::{Appender, ContentHeader, FRAME_END, FRAME_OVERHEAD, FrameKind, ShortStr, append, method::BasicDeliver};

/// These are the method's id, its delivery tag, its flag and the sizes of its three names.
const METHOD_FIXED_SIZE: usize = 4 + 8 + 1 + 3;

impl BasicDeliver<'_> {
    /// Appends the method, the content header and one body frame. `body` must not be empty, and must fit a frame.
    #[inline(always)]
    pub fn encode_with_content(&self, channel: u16, properties: &[u8], body: &[u8], out: &mut Vec<u8>) {
        let names = [self.consumer_tag, self.exchange, self.routing_key].map(|name| name.as_bytes().len());
        let method_size = METHOD_FIXED_SIZE + names[0] + names[1] + names[2];
        let header_size = ContentHeader::FIXED_SIZE + properties.len();
        append(
            out,
            3 * FRAME_OVERHEAD + method_size + header_size + body.len(),
            #[inline(always)]
            |out| {
                put_frame_start(out, FrameKind::Method, channel, method_size);
                out.put(&Self::ID.to_bytes());
                put_name(out, self.consumer_tag);
                out.put(&self.delivery_tag.to_be_bytes());
                out.put(&[self.redelivered.into()]);
                put_name(out, self.exchange);
                put_name(out, self.routing_key);
                out.put(&[FRAME_END]);

                put_frame_start(out, FrameKind::Header, channel, header_size);
                out.put(&ContentHeader::BASIC.to_be_bytes());
                out.put(&[0; 2]);
                out.put(&(body.len() as u64).to_be_bytes());
                out.put(properties);
                out.put(&[FRAME_END]);

                put_frame_start(out, FrameKind::Body, channel, body.len());
                out.put(body);
                out.put(&[FRAME_END]);
            },
        );
    }
}

#[inline(always)]
fn put_frame_start(out: &mut Appender<'_>, kind: FrameKind, channel: u16, payload_size: usize) {
    out.put(&[kind as u8]);
    out.put(&channel.to_be_bytes());
    out.put(&(payload_size as u32).to_be_bytes());
}

#[inline(always)]
fn put_name(out: &mut Appender<'_>, name: ShortStr<'_>) {
    out.put(&[name.as_bytes().len() as u8]);
    out.put(name.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::{Frame, Outgoing};

    #[test]
    fn it_is_the_same_as_the_three_frames_one_by_one() {
        let long = "n".repeat(255);
        for (names, redelivered) in [(["", "", ""], false), (["tag", "exchange", "key"], true), ([&long; 3], false)] {
            let [consumer_tag, exchange, routing_key] = names.map(ShortStr::truncated);
            let method = BasicDeliver { consumer_tag, delivery_tag: 1 << 40 | 7, redelivered, exchange, routing_key };
            let (properties, body) = (&[0x10, 0, 2], &[5; 300]);
            let (mut expected, mut actual) = (vec![9], vec![9]);
            method.encode(258, &mut expected);
            ContentHeader { class: ContentHeader::BASIC, body_size: 300, properties }.encode(258, &mut expected);
            Frame { kind: FrameKind::Body, channel: 258, payload: body }.encode(&mut expected);
            method.encode_with_content(258, properties, body, &mut actual);
            assert_eq!(actual, expected);
        }
    }
}
