//! A broker that talks nonsense or goes silent causes an error, never a panic or a hang.

use std::{future::pending, time::Duration};

use anyhow::Result;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use shardmq::{
    client::{self, ConnectionFactory, Consume, Error, Message, Queue},
    internals::amqp::{MethodId, ShortStr, method::*},
};
use tokio::task::JoinSet;

use super::{
    mock::{Mock, TAG, delivery, frame, message},
    scene::{assert_fails, soon},
};
use crate::support::PATIENCE;

const TIMEOUT: Duration = Duration::from_millis(250);

/// What the broker says, and to which request. The first needs none.
type Script = Vec<(Option<MethodId>, Vec<u8>)>;

fn valid_script() -> Script {
    let consumer_tag = ShortStr::truncated(TAG);
    let confirm = frame(1, &BasicAck { delivery_tag: 1, multiple: false });
    vec![
        (None, frame(0, &ConnectionStart::default())),
        (Some(ConnectionStartOk::ID), frame(0, &ConnectionTune::default())),
        (Some(ConnectionOpen::ID), frame(0, &ConnectionOpenOk::default())),
        (Some(ChannelOpen::ID), frame(1, &ChannelOpenOk::default())),
        (Some(QueueDeclare::ID), frame(1, &QueueDeclareOk::default())),
        (Some(BasicConsume::ID), [frame(1, &BasicConsumeOk { consumer_tag }), delivery(1, "pushed")].concat()),
        (Some(BasicGet::ID), message(&BasicGetOk::default(), "pulled")),
        (Some(BasicPublish::ID), [message(&BasicReturn::default(), "returned"), confirm].concat()),
        (Some(BasicCancel::ID), frame(1, &BasicCancelOk { consumer_tag })),
        (Some(ChannelClose::ID), frame(1, &ChannelCloseOk {})),
        (Some(ConnectionClose::ID), frame(0, &ConnectionCloseOk {})),
    ]
}

async fn converse(factory: ConnectionFactory, timeout: Duration) -> client::Result<()> {
    let connection = factory.timeout(timeout).connect().await?;
    let channel = connection.channel().await?;
    channel.declare_queue(Queue::durable("jobs")).await?;
    let mut consumer = channel.consume(Consume::queue("jobs").tag(TAG)).await?;
    for delivery in [consumer.next_within(timeout).await?, channel.get("jobs").await?].into_iter().flatten() {
        // These decode only when asked.
        drop((delivery.headers(), delivery.routing_key(), delivery.message_id(), delivery.text()));
        delivery.ack()?;
    }
    channel.publish_confirmed(Message::to_queue("jobs", "").mandatory()).await?;
    consumer.cancel().await?;
    channel.close().await?;
    connection.close().await
}

/// The socket stays open after the script's end.
async fn play(script: Script, timeout: Duration) -> client::Result<()> {
    let (mock, factory) = Mock::listen().await.unwrap();
    let broker = async {
        let mut peer = mock.accept().await?;
        for (request, answer) in script {
            while request.is_some() && request != Some(MethodId::of(&peer.next_method().await?)) {}
            peer.write(&answer).await?;
        }
        pending::<Result<()>>().await
    };
    let outcome = tokio::select! {
        outcome = soon(converse(factory, timeout)) => outcome,
        Ok(()) = broker => unreachable!("it ends only with an error"),
    };
    // A panic in the background task would show only as this error.
    assert!(!outcome.as_ref().is_err_and(|error| error.to_string().contains("runtime")), "{outcome:?}");
    outcome
}

async fn play_all(scripts: impl Iterator<Item = Script>) -> Vec<client::Result<()>> {
    const AT_ONCE: usize = 100;
    let (mut running, mut outcomes) = (JoinSet::new(), Vec::new());
    for script in scripts {
        if running.len() == AT_ONCE {
            outcomes.push(running.join_next().await.unwrap().unwrap());
        }
        running.spawn(play(script, TIMEOUT));
    }
    outcomes.extend(running.join_all().await);
    outcomes
}

#[tokio::test]
async fn valid_script_succeeds() -> client::Result<()> {
    play(valid_script(), PATIENCE).await
}

#[tokio::test]
async fn silence_at_any_stage_or_within_a_frame_times_out() {
    let cut = |stage: usize, size| {
        let mut script = valid_script()[..=stage].to_vec();
        script[stage].1.truncate(size);
        script
    };
    for outcome in play_all((0..valid_script().len()).flat_map(|stage| [cut(stage, 0), cut(stage, 9)])).await {
        assert_fails!(outcome, Error::Timeout(_));
    }
}

#[tokio::test]
async fn random_bytes_at_any_stage_are_an_error() {
    let mut rng = StdRng::seed_from_u64(1);
    let scripts = (0..220).map(|round| {
        let mut script = valid_script();
        let stage = round % script.len();
        script[stage].1 = (0..rng.random_range(1..300)).map(|_| rng.random()).collect();
        script
    });
    assert!(play_all(scripts).await.iter().all(Result::is_err));
}

#[tokio::test]
async fn mutated_traffic_never_panics_or_hangs() {
    let mut rng = StdRng::seed_from_u64(2);
    let scripts = (0..1000).map(|_| {
        let mut script = valid_script();
        let mut pick = |count: usize| rng.random_range(0..count);
        let (stage, other) = (pick(script.len()), script[pick(script.len())].1.clone());
        let bytes = &mut script[stage].1;
        let index = pick(bytes.len());
        match pick(5) {
            0 => bytes[index] ^= 1 << pick(8),
            1 => bytes[index] = [0, 255][pick(2)],
            2 => drop(bytes.remove(index)),
            3 => bytes.extend(other),
            _ => drop(bytes.splice(..0, other)),
        }
        script
    });
    assert!(play_all(scripts).await.iter().any(|outcome| matches!(outcome, Err(Error::Protocol(_)))));
}
