use tokio::net::TcpSocket;

use super::fixture::{Fixture, Outcome, finish, shardmq};

#[test]
fn help_has_examples_and_hides_the_password() {
    for verb in ["publish", "consume", "completions"] {
        let mut command = shardmq(&[verb, "--help"]);
        let help = finish(command.env("AMQP_URL", "amqp://user:secret@localhost").spawn().unwrap()).success();
        assert!(help.contains("Examples:") && !help.contains("secret"), "{help}");
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&["completions", shell]).success().contains("correlation-id"));
    }
}

#[test]
fn absent_broker_is_named() {
    // Bound but not listening, so that nothing else can answer there.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    run(&["consume", "jobs", "--url", &format!("amqp://{address}")])
        .failure_saying(&[&address, "is the broker running?"]);
}

#[test]
fn bad_arguments_say_what_is_right() {
    let fixture = Fixture::new();
    fixture.run("consume", &["--url", "localhost"]).failure_saying(&["--url", "amqp://"]);
    fixture.run("consume", &["--count", "0"]).failure_saying(&["--count"]);
    fixture.run("publish", &["body", "-H", "bare"]).failure_saying(&["NAME=VALUE"]);
    fixture.run("publish", &["body", "--message-id", &"x".repeat(256)]).failure_saying(&["255", "0 of 0"]);
}

fn run(arguments: &[&str]) -> Outcome {
    finish(shardmq(arguments).spawn().unwrap())
}
