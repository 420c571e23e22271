use std::{fs, io::Write};

use shardmq::client::{Binding, Queue, Table};

use super::fixture::{Fixture, finish};
use crate::support::PATIENCE;

#[test]
fn argument_is_one_persistent_message_unless_transient() {
    let fixture = Fixture::new();
    for (arguments, is_persistent) in [(&["a\nb"][..], true), (&["a\nb", "--transient"], false)] {
        assert_eq!(fixture.run("publish", arguments).success(), "");
        let message = fixture.channel.get(&fixture.queue).unwrap().unwrap();
        assert_eq!((&*message.text(), message.is_persistent()), ("a\nb", is_persistent));
    }
}

#[test]
fn file_is_one_message_byte_for_byte() {
    let (fixture, file) = (Fixture::new(), tempfile::NamedTempFile::new().unwrap());
    let body: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    fs::write(&file, &body).unwrap();
    fixture.run("publish", &["--file", file.path().to_str().unwrap()]).success();
    assert!(fixture.drain() == [body]);
    fixture.run("publish", &["--file", "no-such-file"]).failure_saying(&["cannot read no-such-file"]);
}

#[test]
fn each_line_is_a_message_however_it_ends() {
    let fixture = Fixture::new();
    fixture.publish_input(b"").success();
    fixture.publish_input(b"unix\ndos\r\n\n\xff\nlast").success();
    assert_eq!(fixture.drain(), [&b"unix"[..], b"dos", b"", b"\xff", b"last"]);
}

#[test]
fn many_lines_come_back_in_order() {
    let fixture = Fixture::new();
    let lines: String = (0..5_000).map(|number| format!("{number}\n")).collect();
    fixture.publish_input(lines.as_bytes()).success();
    assert!(fixture.run("consume", &["--count", "5000"]).success() == lines);
    assert!(fixture.drain().is_empty());
}

#[test]
fn lines_of_a_slow_pipe_go_out_as_they_come() {
    let fixture = Fixture::new();
    let mut publisher = fixture.start("publish", &[]);
    for count in 1..=3 {
        writeln!(publisher.stdin.as_mut().unwrap(), "tick").unwrap();
        fixture.wait_for_ready(count);
    }
    finish(publisher).success();
}

#[test]
fn missing_queue_is_an_error_until_it_is_declared() {
    let fixture = Fixture::without_queue();
    fixture.run("publish", &["lost"]).failure_saying(&["message 1", "no queue", "0 of 1", "--declare"]);
    fixture.run("publish", &["kept", "--declare"]).success();
    assert_eq!(fixture.drain(), [b"kept"]);
}

#[test]
fn declare_accepts_a_queue_with_other_arguments() {
    let fixture = Fixture::without_queue();
    fixture.channel.declare_queue(Queue::durable(&fixture.queue).argument("x-max-length", 5)).unwrap();
    fixture.run("publish", &["kept", "--declare"]).success();
}

#[test]
fn exchange_must_exist_and_route() {
    let fixture = Fixture::new();
    fixture.run("publish", &["a", "--exchange", "no-such-exchange"]).failure_saying(&["404", "check --exchange"]);
    fixture.run("publish", &["b", "--exchange", "amq.direct"]).failure_saying(&["bind a queue to 'amq.direct'"]);
    fixture.channel.bind(Binding::queue(&fixture.queue, "amq.direct", &fixture.queue)).unwrap();
    fixture.run("publish", &["c", "--exchange", "amq.direct"]).success();
    assert_eq!(fixture.drain(), [b"c"]);
}

#[test]
fn refused_message_is_named_while_the_input_is_still_open() {
    let fixture = Fixture::without_queue();
    let queue = Queue::durable(&fixture.queue).argument("x-max-length", 2).argument("x-overflow", "reject-publish");
    fixture.channel.declare_queue(queue).unwrap();
    let mut publisher = fixture.start("publish", &[]);
    let mut input = publisher.stdin.take().unwrap();
    input.write_all(b"1\n2\n3\n").unwrap();
    finish(publisher).failure_saying(&["message 3", "refused", "2 of 3", "may be full"]);
}

#[test]
fn due_time_becomes_a_header_in_milliseconds() {
    let fixture = Fixture::new();
    let mut consumer = fixture.channel.consume(&fixture.queue).unwrap();
    for (flag, value, header, millis) in [
        ("--at", "2023-11-14 23:14:00.5+01:00", "x-deliver-at", 1_700_000_040_500_i64),
        ("--at", "1700000040001", "x-deliver-at", 1_700_000_040_001),
        ("--after", "20ms", "x-deliver-after", 20),
    ] {
        fixture.run("publish", &["job", flag, value, "-H", "tenant=acme"]).success();
        let message = consumer.next_within(PATIENCE).unwrap().unwrap();
        assert_eq!(message.headers(), Table::new().with(header, millis).with("tenant", "acme"));
    }
}

#[test]
fn unclear_due_time_publishes_nothing() {
    let fixture = Fixture::new();
    fixture.run("publish", &["job", "--at", "2023-11-14T22:14:00"]).failure_saying(&["--at", "no offset"]);
    fixture.run("publish", &["job", "--after", "30"]).failure_saying(&["--after", "unit"]);
    fixture.run("publish", &["job", "--after", "11years"]).failure_saying(&["--after", "ten years"]);
    fixture.run("publish", &["job", "--after", "1s", "--at", "1700000040000"]).failure_saying(&["cannot be used with"]);
    assert!(fixture.drain().is_empty());
}
