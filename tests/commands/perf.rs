//! `shardmq perf`

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader},
};

use serde_json::Value;
use shardmq::client::{self, blocking::Connection};

use super::fixture::{Fixture, finish, shardmq};
use crate::support::Broker;

fn perf(fixture: &Fixture, arguments: &str) -> std::process::Child {
    let arguments: Vec<_> = ["perf", "--url", &fixture.url].into_iter().chain(arguments.split(' ')).collect();
    shardmq(&arguments).spawn().unwrap()
}

fn first_queue(announcement: &str) -> &str {
    announcement.split([' ', '\n']).find(|word| word.starts_with("perf-")).unwrap()
}

#[test]
fn every_exchange_type_delivers_the_count_and_leaves_nothing_behind() {
    let fixture = Fixture::without_queue();
    for (exchange, copies) in [("default", 1), ("direct", 1), ("fanout", 3), ("topic", 1), ("headers", 1)] {
        let load = "--count 1001 --producers 2 --consumers 2 --queues 3 --confirm 50 --prefetch 20 --persistent";
        let outcome = finish(perf(&fixture, &format!("{load} --exchange {exchange} --json")));
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        let summary: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let counts = ["published", "confirmed", "received"].map(|name| summary[name].as_u64().unwrap());
        assert_eq!((counts, &summary["ok"]), ([1001, 1001, 1001 * copies], &Value::Bool(true)));

        let channel = Connection::open(&fixture.url).unwrap().channel().unwrap();
        assert_eq!(channel.inspect_queue(first_queue(&outcome.stderr)).unwrap_err().code(), Some(404));
    }
}

#[test]
fn wildcard_bindings_sticky_producers_and_batched_acks_deliver_the_count() {
    let fixture = Fixture::without_queue();
    for load in
        ["--exchange topic --bindings 7", "--sticky", "--prefetch 9 --ack-every 1", "--prefetch 9 --ack-every 9"]
    {
        let outcome = finish(perf(&fixture, &format!("--count 500 --producers 2 --queues 3 {load}")));
        assert!(outcome.code == Some(0) && outcome.stdout.contains("received   500,"), "{load}: {outcome:?}");
    }
}

#[test]
fn workers_that_take_one_message_at_a_time_deliver_the_count() {
    let fixture = Fixture::without_queue();
    for load in [
        "--producers 2 --consumers 8 --backlog 20",
        "--confirm 1 --backlog 1",
        "--producers 20 --consumers 20 --queues 20 --sticky --confirm 1",
    ] {
        let outcome = finish(perf(&fixture, &format!("--count 200 --prefetch 1 --ack-every 1 {load}")));
        assert!(outcome.code == Some(0) && outcome.stdout.contains("received   200,"), "{load}: {outcome:?}");
    }
}

#[test]
fn messages_carry_the_headers_beside_the_one_that_routes_them() {
    let fixture = Fixture::without_queue();
    for (load, count) in [("--headers 0", 0), ("--headers 1000", 1000), ("--headers 12 --exchange headers", 13)] {
        let mut child = perf(&fixture, &format!("--count 1 --consumers 0 --confirm 1 --start-on-input {load}"));
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let announcement = log.next().unwrap();
        let queue = first_queue(&announcement);
        assert_eq!(fixture.channel.inspect_queue(queue).unwrap().messages, 0, "it started before its input came");
        let mut consumer = fixture.channel.consume(client::Consume::queue(queue).auto_ack()).unwrap();
        assert_eq!(finish(child).code, Some(0));
        let headers = consumer.next().unwrap().unwrap().headers();
        assert_eq!(headers.values().filter(|value| matches!(value, client::Value::Text(_))).count(), count);
    }
}

#[test]
fn delays_groups_and_ids_deliver_the_count() {
    let fixture = Fixture::without_queue();
    for load in ["--delay 50ms", "--delay 1ms..50ms", "--groups 7", "--dedup 1m"] {
        let outcome = finish(perf(&fixture, &format!("--count 300 --producers 2 --consumers 2 --prefetch 9 {load}")));
        assert!(outcome.code == Some(0) && outcome.stdout.contains("received   300,"), "{load}: {outcome:?}");
    }
}

#[test]
fn kept_queue_has_messages_with_their_group_and_an_id_each() {
    let fixture = Fixture::without_queue();
    for source in ["header", "routing-key"] {
        let load = "--count 40 --producers 2 --consumers 0 --confirm 9 --keep --dedup 1m --exchange fanout --groups 3";
        let outcome = finish(perf(&fixture, &format!("{load} --group-by {source}")));
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        let consumer = fixture.channel.consume(client::Consume::queue(first_queue(&outcome.stderr)).auto_ack());
        let (mut ids, mut groups) = (BTreeSet::new(), BTreeSet::new());
        for delivery in consumer.unwrap().take(40).map(Result::unwrap) {
            ids.insert(delivery.message_id().unwrap().into_owned());
            groups.insert(match delivery.headers().remove("group") {
                Some(client::Value::Text(group)) if source == "header" => group,
                _ => delivery.routing_key().into_owned(),
            });
        }
        assert_eq!(ids.len(), 40);
        assert_eq!(Vec::from_iter(groups), ["000000", "000001", "000002"]);
    }
}

#[test]
fn message_that_comes_before_its_delay_is_over_fails_the_check() {
    let fixture = Fixture::without_queue();
    let mut child = perf(&fixture, "--count 1 --delay 1h --start-on-input");
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    // A body of zeros has the stamp of the first producer's first message.
    fixture.channel.publish(client::Message::to_queue(first_queue(&log.next().unwrap()), &[0; 16])).unwrap();
    let outcome = finish(child);
    assert!(outcome.code == Some(1) && outcome.stdout.contains("FAILED"), "{outcome:?}");
    assert!(log.any(|line| line.contains("before their delay was over")));
}

#[test]
fn messages_and_handshakes_go_over_tls_with_a_private_authority() {
    let (issued, folder) =
        (rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(), tempfile::tempdir().unwrap());
    let [cert, key] = [("cert", issued.cert.pem()), ("key", issued.signing_key.serialize_pem())].map(|(name, pem)| {
        let path = folder.path().join(name);
        fs::write(&path, pem).unwrap();
        path.display().to_string()
    });
    let broker = Broker::start(1, &["--tls-listen", "127.0.0.1:0", "--tls-cert", &cert, "--tls-key", &key]);
    let url = format!("amqps://{}?cacertfile={cert}", broker.tls_address());
    for (load, counted) in [("--producers=2", "received"), ("--handshakes=3", "handshakes")] {
        let outcome = finish(shardmq(&["perf", "--url", &url, "--count", "20", "--json", load]).spawn().unwrap());
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        assert_eq!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()[counted], 20);
    }
}

#[test]
fn handshakes_end_with_the_duration_or_with_a_refusal() {
    let fixture = Fixture::without_queue();
    let outcome =
        finish(perf(&fixture, &format!("--handshakes 2 --duration 200ms --broker-pid {}", std::process::id())));
    assert!(outcome.code == Some(0) && outcome.stdout.contains("ns of CPU for each connection"), "{outcome:?}");

    let broker = Broker::start(1, &[]);
    let url = format!("amqp://guest:wrong@{}", broker.address());
    finish(shardmq(&["perf", "--handshakes", "2", "--url", &url]).spawn().unwrap()).failure_saying(&["ACCESS_REFUSED"]);
}

#[test]
fn bad_values_are_refused_by_the_name_of_their_flag() {
    let fixture = Fixture::without_queue();
    finish(perf(&fixture, "--headers 1001")).failure_saying(&["--headers", "1000"]);
    finish(perf(&fixture, "--delay 2s..1s")).failure_saying(&["--delay", "shorter"]);
    finish(perf(&fixture, "--delay 3651d")).failure_saying(&["--delay", "ten years"]);
    finish(perf(&fixture, "--groups 2 --prefetch 9 --ack-every 3")).failure_saying(&["--ack-every", "--groups"]);
    finish(perf(&fixture, "--groups 2 --group-by routing-key")).failure_saying(&["--exchange fanout"]);
    finish(perf(&fixture, "--handshakes 0")).failure_saying(&["--handshakes", "zero"]);
    finish(perf(&fixture, "--handshakes 1 --queues 2")).failure_saying(&[
        "--handshakes",
        "cannot be used with",
        "--queues",
    ]);
}

#[test]
fn cpu_time_is_reported_only_for_a_process_that_exists() {
    let fixture = Fixture::without_queue();
    let outcome = finish(perf(&fixture, &format!("--count 100 --broker-pid {}", std::process::id())));
    assert!(outcome.stdout.contains("ns of CPU for each message"), "{outcome:?}");
    finish(perf(&fixture, "--broker-pid 4000000000")).failure_saying(&["--broker-pid"]);
}

#[test]
fn rate_sets_how_many_are_sent_and_each_second_gets_a_line() {
    let outcome = finish(perf(&Fixture::without_queue(), "--rate 100 --duration 1500ms"));
    assert!(outcome.stdout.contains("published  150 in") && outcome.stdout.contains("p99"), "{outcome:?}");
    assert!(outcome.stdout.contains("once and in order") && outcome.stderr.contains("1 s  published"), "{outcome:?}");
}

#[test]
fn message_that_comes_out_of_order_fails_the_check() {
    let fixture = Fixture::without_queue();
    let mut child = perf(&fixture, "--rate 200 --duration 3s");
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut thief = fixture.channel.consume(first_queue(&log.next().unwrap())).unwrap();
    let [stolen, later, last] = [(); 3].map(|()| thief.next().unwrap().unwrap());
    drop(thief);
    for delivery in [stolen, later, last] {
        delivery.requeue().unwrap();
    }
    let outcome = finish(child);
    assert!(outcome.code == Some(1) && outcome.stdout.contains("FAILED"), "{outcome:?}");
    assert!(log.any(|line| line.contains("out of order")));
}

#[test]
fn body_too_small_for_its_stamp_is_refused() {
    finish(shardmq(&["perf", "--size", "8"]).spawn().unwrap()).failure_saying(&["--size", "16"]);
}
