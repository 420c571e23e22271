use std::{
    io::{self, BufRead, BufReader, Read},
    process::Child,
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::fixture::{Fixture, finish, wait_until};

/// More than a pipe holds.
const LARGE: usize = 2 << 20;

#[test]
fn count_leaves_the_rest_in_order() {
    let fixture = Fixture::new();
    fixture.fill(["1", "2", "3", "4", "5"]);
    assert_eq!(fixture.run("consume", &["--count", "2"]).success(), "1\n2\n");
    fixture.wait_for_ready(3);
    assert_eq!(fixture.drain(), [b"3", b"4", b"5"]);
}

#[test]
fn count_leaves_the_rest_unmarked() {
    let fixture = Fixture::new();
    fixture.fill((0..1000).map(|number| number.to_string()));
    assert_eq!(fixture.run("consume", &["--count", "700"]).success().lines().count(), 700);
    let next = take_json(&fixture);
    assert_eq!((&next["body"], &next["redelivered"]), (&json!("700"), &json!(false)));
}

#[test]
fn json_has_the_properties_that_were_published() {
    let fixture = Fixture::new();
    let flags = "hello -H a=b=c --content-type text/plain --message-id m --correlation-id c --reply-to r --priority 3 \
                 --expiration 2m";
    fixture.run("publish", &flags.split(' ').collect::<Vec<_>>()).success();
    let expected = json!({
        "body": "hello", "body_encoding": "utf-8", "exchange": "", "routing_key": fixture.queue, "redelivered": false,
        "persistent": true, "headers": { "a": "b=c" }, "content_type": "text/plain", "message_id": "m",
        "correlation_id": "c", "reply_to": "r", "priority": 3, "expiration_ms": 120_000,
    });
    assert_eq!(take_json(&fixture), expected);
}

#[test]
fn json_marks_a_binary_body_as_base64() {
    let fixture = Fixture::new();
    fixture.fill([b"\xff\x00"]);
    let message = take_json(&fixture);
    assert_eq!((&message["body"], &message["body_encoding"]), (&json!("/wA="), &json!("base64")));
}

#[test]
fn closed_pipe_loses_nothing() {
    let fixture = Fixture::new();
    fixture.fill(["1", "2", "3"]);
    let (_, without_reader) = io::pipe().unwrap();
    let consumer = fixture.command("consume", &[]).stdout(without_reader).spawn().unwrap();
    finish(consumer).failure_saying(&["cannot write to standard output"]);
    fixture.wait_for_ready(3);
}

#[test]
fn signal_ends_it_with_what_was_written_acknowledged() {
    for signal in [Signal::INT, Signal::TERM] {
        let fixture = Fixture::new();
        fixture.fill(["written"]);
        let mut consumer = fixture.start("consume", &[]);
        assert_eq!(BufReader::new(consumer.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "written");
        kill_process(Pid::from_child(&consumer), signal).unwrap();
        finish(consumer).success();
        assert!(fixture.drain().is_empty());
    }
}

#[test]
fn ctrl_c_ends_it_while_the_output_is_blocked() {
    let fixture = Fixture::new();
    let mut consumer = blocked_consumer(&fixture, &[]);
    let _unread = consumer.stdout.take();
    kill_process(Pid::from_child(&consumer), Signal::INT).unwrap();
    finish(consumer).success();
    fixture.wait_for_ready(1);
}

#[test]
fn heartbeats_go_on_while_the_output_is_blocked() {
    let fixture = Fixture::new();
    let separator = if fixture.url.contains('?') { '&' } else { '?' };
    let consumer =
        blocked_consumer(&fixture, &["--count", "1", "--url", &format!("{}{separator}heartbeat=1", fixture.url)]);
    // The passing of time is what is tested: a broker gives up a silent client within three intervals.
    thread::sleep(Duration::from_secs(4));
    assert_eq!(finish(consumer).success().len(), LARGE);
    assert!(fixture.drain().is_empty());
}

#[test]
fn missing_queue_is_an_error_until_it_is_declared() {
    let fixture = Fixture::without_queue();
    fixture.run("consume", &[]).failure_saying(&["404", "--declare"]);
    let consumer = fixture.start("consume", &["--declare", "--count", "1"]);
    wait_until(|| fixture.run("publish", &["hello"]).code == Some(0));
    assert_eq!(finish(consumer).success(), "hello\n");
}

#[test]
fn deleted_queue_is_an_error() {
    let fixture = Fixture::new();
    let consumer = fixture.start("consume", &[]);
    wait_until(|| fixture.channel.inspect_queue(&fixture.queue).unwrap().consumers == 1);
    fixture.channel.delete_queue(&fixture.queue).unwrap();
    finish(consumer).failure_saying(&["cancelled", "deleted"]);
}

fn take_json(fixture: &Fixture) -> Value {
    serde_json::from_str(&fixture.run("consume", &["--json", "--count", "1"]).success()).unwrap()
}

/// It is in the middle of writing a message, of which one byte has been read.
fn blocked_consumer(fixture: &Fixture, arguments: &[&str]) -> Child {
    fixture.fill([vec![b'x'; LARGE]]);
    let mut consumer = fixture.start("consume", arguments);
    consumer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    consumer
}
