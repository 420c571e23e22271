//! Every method, field by field.

use std::collections::BTreeSet;

use amq_protocol::{
    frame::AMQPFrame,
    protocol::{AMQPClass, access, basic, channel, confirm, connection, exchange, queue, tx},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use shardmq::internals::amqp::{DecodeError, FrameKind, Method, Outgoing, method};

use super::{for_seeds, they_decode, they_encode, twin::Twin, we_decode};

#[test]
fn we_read_every_method_that_they_write() {
    for_seeds(50, |rng| {
        for (ours, theirs) in every_method(rng) {
            let channel = random_channel(&theirs, rng);
            let bytes = they_encode(&AMQPFrame::Method(channel, theirs));
            let frame = we_decode(&bytes);
            assert_eq!((frame.kind, frame.channel), (FrameKind::Method, channel));
            assert_eq!(Method::decode(frame.payload), Ok(ours));
        }
    });
}

#[test]
fn they_read_every_method_that_we_write() {
    for_seeds(50, |rng| {
        for (ours, theirs) in every_method(rng) {
            let (channel, mut bytes) = (random_channel(&theirs, rng), Vec::new());
            ours.encode(channel, &mut bytes);
            assert_eq!(they_decode(&bytes), AMQPFrame::Method(channel, theirs));
        }
    });
}

#[test]
fn no_method_is_left_out_of_these_tests() {
    let is_known = |&(class, method): &(u16, u16)| {
        let id = [class.to_be_bytes(), method.to_be_bytes()];
        !matches!(Method::decode(id.as_flattened()), Err(DecodeError::UnknownMethod(_)))
    };
    let known: BTreeSet<_> = (0..256).flat_map(|class| (0..256).map(move |id| (class, id))).filter(is_known).collect();
    let methods = every_method(&mut StdRng::seed_from_u64(0));
    let tested = methods.iter().map(|(_, theirs)| (theirs.get_amqp_class_id(), theirs.get_amqp_method_id()));
    assert_eq!(known, tested.collect());
}

fn random_channel(method: &AMQPClass, rng: &mut StdRng) -> u16 {
    if matches!(method, AMQPClass::Connection(_)) { 0 } else { rng.random_range(1..=u16::MAX) }
}

/// Pairs our method with theirs. The fields that are listed get the same random value in both.
macro_rules! twins {
    ($rng:ident; $($ours:ident = $class:ident $module:ident::$theirs:ident { $($field:ident),* })*) => {
        vec![$({
            let theirs = $module::$theirs { $($field: Twin::random($rng),)* ..Default::default() };
            let ours = method::$ours { $($field: theirs.$field.ours(),)* ..Default::default() };
            (Method::$ours(ours), AMQPClass::$class($module::AMQPMethod::$theirs(theirs)))
        }),*]
    };
}

#[allow(clippy::needless_update, reason = "a few methods have a field that only one codec exposes")]
pub fn every_method(rng: &mut StdRng) -> Vec<(Method<'static>, AMQPClass)> {
    let mut methods = twins! { rng;
        ConnectionStart = Connection connection::Start {
            version_major, version_minor, server_properties, mechanisms, locales
        }
        ConnectionStartOk = Connection connection::StartOk { client_properties, mechanism, response, locale }
        ConnectionSecure = Connection connection::Secure { challenge }
        ConnectionSecureOk = Connection connection::SecureOk { response }
        ConnectionTune = Connection connection::Tune { channel_max, frame_max, heartbeat }
        ConnectionTuneOk = Connection connection::TuneOk { channel_max, frame_max, heartbeat }
        ConnectionOpenOk = Connection connection::OpenOk {}
        ConnectionClose = Connection connection::Close { reply_code, reply_text, class_id, method_id }
        ConnectionCloseOk = Connection connection::CloseOk {}
        ConnectionBlocked = Connection connection::Blocked { reason }
        ConnectionUnblocked = Connection connection::Unblocked {}
        ConnectionUpdateSecret = Connection connection::UpdateSecret { new_secret, reason }
        ConnectionUpdateSecretOk = Connection connection::UpdateSecretOk {}

        ChannelOpen = Channel channel::Open {}
        ChannelOpenOk = Channel channel::OpenOk {}
        ChannelFlow = Channel channel::Flow { active }
        ChannelFlowOk = Channel channel::FlowOk { active }
        ChannelClose = Channel channel::Close { reply_code, reply_text, class_id, method_id }
        ChannelCloseOk = Channel channel::CloseOk {}

        AccessRequest = Access access::Request {}

        ExchangeDeclare = Exchange exchange::Declare {
            exchange, kind, passive, durable, auto_delete, internal, nowait, arguments
        }
        ExchangeDeclareOk = Exchange exchange::DeclareOk {}
        ExchangeDelete = Exchange exchange::Delete { exchange, if_unused, nowait }
        ExchangeDeleteOk = Exchange exchange::DeleteOk {}
        ExchangeBind = Exchange exchange::Bind { destination, source, routing_key, nowait, arguments }
        ExchangeBindOk = Exchange exchange::BindOk {}
        ExchangeUnbind = Exchange exchange::Unbind { destination, source, routing_key, nowait, arguments }
        ExchangeUnbindOk = Exchange exchange::UnbindOk {}

        QueueDeclare = Queue queue::Declare { queue, passive, durable, exclusive, auto_delete, nowait, arguments }
        QueueDeclareOk = Queue queue::DeclareOk { queue, message_count, consumer_count }
        QueueBind = Queue queue::Bind { queue, exchange, routing_key, nowait, arguments }
        QueueBindOk = Queue queue::BindOk {}
        QueuePurge = Queue queue::Purge { queue, nowait }
        QueuePurgeOk = Queue queue::PurgeOk { message_count }
        QueueDelete = Queue queue::Delete { queue, if_unused, if_empty, nowait }
        QueueDeleteOk = Queue queue::DeleteOk { message_count }
        QueueUnbind = Queue queue::Unbind { queue, exchange, routing_key, arguments }
        QueueUnbindOk = Queue queue::UnbindOk {}

        BasicQos = Basic basic::Qos { prefetch_count, global }
        BasicQosOk = Basic basic::QosOk {}
        BasicConsume = Basic basic::Consume { queue, consumer_tag, no_local, no_ack, exclusive, nowait, arguments }
        BasicConsumeOk = Basic basic::ConsumeOk { consumer_tag }
        BasicCancel = Basic basic::Cancel { consumer_tag, nowait }
        BasicCancelOk = Basic basic::CancelOk { consumer_tag }
        BasicPublish = Basic basic::Publish { exchange, routing_key, mandatory, immediate }
        BasicReturn = Basic basic::Return { reply_code, reply_text, exchange, routing_key }
        BasicDeliver = Basic basic::Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key }
        BasicGet = Basic basic::Get { queue, no_ack }
        BasicGetOk = Basic basic::GetOk { delivery_tag, redelivered, exchange, routing_key, message_count }
        BasicGetEmpty = Basic basic::GetEmpty {}
        BasicAck = Basic basic::Ack { delivery_tag, multiple }
        BasicReject = Basic basic::Reject { delivery_tag, requeue }
        BasicRecoverAsync = Basic basic::RecoverAsync { requeue }
        BasicRecover = Basic basic::Recover { requeue }
        BasicRecoverOk = Basic basic::RecoverOk {}
        BasicNack = Basic basic::Nack { delivery_tag, multiple, requeue }

        ConfirmSelect = Confirm confirm::Select { nowait }
        ConfirmSelectOk = Confirm confirm::SelectOk {}

        TxSelect = Tx tx::Select {}
        TxSelectOk = Tx tx::SelectOk {}
        TxCommit = Tx tx::Commit {}
        TxCommitOk = Tx tx::CommitOk {}
        TxRollback = Tx tx::Rollback {}
        TxRollbackOk = Tx tx::RollbackOk {}
    };
    // The one field that the codecs name differently.
    let theirs = connection::Open { virtual_host: Twin::random(rng) };
    let ours = method::ConnectionOpen { vhost: theirs.virtual_host.ours() };
    methods.push((Method::ConnectionOpen(ours), AMQPClass::Connection(connection::AMQPMethod::Open(theirs))));
    // They hide the ticket, and always write 1.
    let theirs = access::AMQPMethod::RequestOk(access::RequestOk {});
    methods.push((Method::AccessRequestOk(method::AccessRequestOk { ticket: 1 }), AMQPClass::Access(theirs)));
    methods
}
