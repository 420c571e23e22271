//! Reading AMQP URLs.

use anyhow::Result;
use shardmq::{
    client::ConnectionFactory,
    internals::amqp::{Method, method::*},
};

use super::mock::Mock;

#[test]
fn parts_are_read_or_left_at_their_defaults() -> Result<()> {
    for (url, host, port, vhost, user) in [
        ("amqp://", "localhost", 5672, "/", Some("guest")),
        ("amqp:///shop", "localhost", 5672, "shop", Some("guest")),
        ("amqps://mq.example/", "mq.example", 5671, "/", Some("guest")),
        ("amqp://a%40b:secret@[::1]:99/x%2Fy", "::1", 99, "x/y", Some("a@b")),
        ("amqps://mq.example/%2f?auth_mechanism=EXTERNAL", "mq.example", 5671, "/", None),
    ] {
        let expected =
            format!("ConnectionFactory {{ host: {host:?}, port: {port}, vhost: {vhost:?}, user: {user:?}, .. }}");
        assert_eq!(format!("{:?}", ConnectionFactory::from_url(url)?), expected);
    }
    Ok(())
}

#[test]
fn errors_name_the_fault_and_not_the_password() {
    for (url, fault) in [
        ("localhost:5672", "must start with amqp://"),
        ("http://app:secret@host", "must start with amqp://"),
        ("amqp://app:secret@host:99999", "port"),
        ("amqp://app:secret@host/a/b", "%2F"),
        ("amqp://app:secret@host/%FF", "utf-8"),
        ("amqp://app:12#secret@host", "%23"),
        ("amqp://app:secret@host?heartbeat=soon", "heartbeat must be a whole number"),
        ("amqp://app:secret@host?colour=red", "colour is not supported"),
        ("amqp://app:secret@host?cacertfile=ca.pem", "needs amqps://"),
        ("amqps://app:secret@host?cacertfile=missing.pem", "cannot read cacertfile"),
        ("amqps://app:secret@host?certfile=Cargo.toml", "go together"),
    ] {
        let error = ConnectionFactory::from_url(url).unwrap_err().to_string();
        assert!(error.contains(fault) && !error.contains("secret"), "{url}: {error}");
    }
}

#[tokio::test]
async fn password_and_heartbeat_reach_the_broker() -> Result<()> {
    let (mock, _) = Mock::listen().await?;
    let factory = ConnectionFactory::from_url(&format!("amqp://app:p%23%2F@{}?heartbeat=7", mock.address()?))?;
    tokio::spawn(async move { factory.connect().await });
    let mut peer = mock.accept().await?;
    peer.send(0, &ConnectionStart::default()).await?;
    let login = peer.next_method().await?;
    assert!(matches!(Method::decode(&login), Ok(Method::ConnectionStartOk(ok)) if ok.response.0 == b"\0app\0p#/"));
    peer.send(0, &ConnectionTune::default()).await?;
    let tuning = peer.next_method().await?;
    assert!(matches!(Method::decode(&tuning), Ok(Method::ConnectionTuneOk(ok)) if ok.heartbeat == 7));
    Ok(())
}
