//! Runs each example, against an embedded broker or the one that `AMQP_URL` names, and reads what it prints.
//!
//! A plain `cargo test` builds the examples. Before `cargo test --test integration examples::`, run `cargo build --examples`.

use std::{
    env,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use shardmq::{EmbeddedBroker, client::blocking::Connection};

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn simple() {
    assert_eq!(run("simple", None), ["sent: Hello, world", "received: Hello, world"]);
}

#[test]
fn work_queue() {
    let lines = run("work_queue", None);
    let (round_robin, fair) = lines.split_at(lines.iter().position(|line| line.starts_with("fair")).unwrap());
    let jobs_of = |worker, lines: &[String]| lines.iter().filter(|line| line.starts_with(worker)).count();
    assert_eq!((jobs_of("quick", round_robin), jobs_of("slow", round_robin)), (5, 5));
    // How fair dispatch splits them depends on the machine's speed.
    assert_eq!(jobs_of("quick", fair) + jobs_of("slow", fair), 10);
}

#[test]
fn publish_subscribe() {
    let expected = ["rain at noon", "sun by evening"]
        .map(|headline| ["published", "alice got", "bob got"].map(|event| format!("{event}: {headline}")));
    assert_eq!(run("publish_subscribe", Some("example.news")), expected.as_flattened());
}

#[test]
fn routing() {
    let expected = [
        "pager got error: disk full",
        "archive got info: started",
        "archive got warning: disk 90% full",
        "archive got error: disk full",
    ];
    assert_eq!(run("routing", Some("example.logs"))[2..], expected);
}

#[test]
fn topics() {
    let expected = [
        "orders.*.paid matched orders.eu.paid",
        "*.eu.* matched orders.eu.paid",
        "*.eu.* matched users.eu.joined",
        "orders.# matched orders.eu.paid",
        "orders.# matched orders.us.paid.late",
    ];
    assert_eq!(run("topics", Some("example.events"))[4..], expected);
}

#[test]
fn headers() {
    let expected = ["'pdf and urgent' got invoice", "'pdf or urgent' got invoice", "'pdf or urgent' got manual"];
    assert_eq!(run("headers", Some("example.documents"))[3..], expected);
}

#[test]
fn rpc() {
    assert_eq!(run("rpc", None), ["hello -> HELLO", "world -> WORLD", "calling nobody: the message reached no queue"]);
}

#[test]
fn confirms() {
    let lines = run("confirms", None);
    for (line, way) in lines.iter().zip(["one by one", "in batches", "pipelined"]) {
        assert!(line.starts_with(&format!("{way}: 2000 messages confirmed in ")), "{line}");
    }
    assert_eq!(lines[3..], ["the queue has 6000 messages"]);
}

#[test]
fn scheduled_jobs() {
    // The broker at `AMQP_URL` may be RabbitMQ, which does not have these features.
    let broker = EmbeddedBroker::start().unwrap();
    let lines = run_at(&broker.url(), "scheduled_jobs", None);
    // How the customers' jobs interleave depends on the machine's speed.
    let of = |customer| Vec::from_iter(lines.iter().filter(|line| line.ends_with(customer)));
    assert_eq!(of("alice"), ["failed: charge alice", "done: charge alice", "done: ship to alice"]);
    assert_eq!(of("bob"), ["done: charge bob", "done: remind bob"]);
}

/// Gives the lines of output without their indent, having checked that the example's `exchange` is gone.
fn run(example: &str, exchange: Option<&str>) -> Vec<String> {
    let broker = env::var_os("AMQP_URL").is_none().then(|| EmbeddedBroker::start().unwrap());
    let url = broker.as_ref().map_or_else(|| env::var("AMQP_URL").unwrap(), EmbeddedBroker::url);
    run_at(&url, example, exchange)
}

fn run_at(url: &str, example: &str, exchange: Option<&str>) -> Vec<String> {
    let program = Path::new(env!("CARGO_BIN_EXE_shardmq")).with_file_name("examples").join(example);
    let child = Command::new(program).env("AMQP_URL", url).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.expect("`cargo build --examples` has built it");
    let deadline = Instant::now() + PATIENCE;
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");

    if let Some(exchange) = exchange {
        let channel = Connection::open(url).unwrap().channel().unwrap();
        assert_eq!(channel.inspect_exchange(exchange).unwrap_err().code(), Some(404));
    }
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.trim().into()).collect()
}
