//! A broker, a queue that one test has to itself, and ways to run the binary against them.

use std::{
    env,
    io::Write,
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

use shardmq::{
    EmbeddedBroker,
    client::{
        Message, Queue,
        blocking::{Channel, Connection},
    },
};

use crate::support::PATIENCE;

/// Dropping it deletes the queue.
pub struct Fixture {
    pub url: String,
    pub queue: String,
    pub channel: Channel,
    _broker: Option<EmbeddedBroker>,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Fixture {
    pub fn new() -> Self {
        let fixture = Self::without_queue();
        fixture.channel.declare_queue(Queue::durable(&fixture.queue)).unwrap();
        fixture
    }

    pub fn without_queue() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let broker = env::var_os("AMQP_URL").is_none().then(|| EmbeddedBroker::start().unwrap());
        let url = broker.as_ref().map_or_else(|| env::var("AMQP_URL").unwrap(), EmbeddedBroker::url);
        let queue = format!("commands-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        Self { channel: Connection::open(&url).unwrap().channel().unwrap(), url, queue, _broker: broker }
    }

    /// `shardmq VERB QUEUE ARGUMENTS`
    pub fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = shardmq(&[verb, &self.queue]);
        command.args(arguments).env("AMQP_URL", &self.url);
        command
    }

    pub fn start(&self, verb: &str, arguments: &[&str]) -> Child {
        self.command(verb, arguments).spawn().unwrap()
    }

    pub fn run(&self, verb: &str, arguments: &[&str]) -> Outcome {
        finish(self.start(verb, arguments))
    }

    pub fn publish_input(&self, input: &[u8]) -> Outcome {
        let mut child = self.start("publish", &[]);
        child.stdin.as_mut().unwrap().write_all(input).unwrap();
        finish(child)
    }

    pub fn fill(&self, bodies: impl IntoIterator<Item: AsRef<[u8]>>) {
        self.channel.enable_confirms().unwrap();
        bodies.into_iter().for_each(|body| self.channel.publish(Message::to_queue(&self.queue, &body)).unwrap());
        self.channel.wait_for_confirms().unwrap();
    }

    /// Empties the queue, and gives the bodies in order.
    pub fn drain(&self) -> Vec<Vec<u8>> {
        let deliveries = std::iter::from_fn(|| self.channel.get(&self.queue).unwrap());
        deliveries.map(|delivery| (delivery.body().to_vec(), delivery.ack().unwrap()).0).collect()
    }

    pub fn wait_for_ready(&self, count: u32) {
        wait_until(|| self.channel.inspect_queue(&self.queue).unwrap().messages == count);
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = self.channel.delete_queue(&self.queue);
    }
}

impl Outcome {
    /// Gives the standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!((self.code, &*self.stderr), (Some(0), ""));
        self.stdout
    }

    #[track_caller]
    pub fn failure_saying(self, phrases: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2)) && phrases.iter().all(|it| self.stderr.contains(it)), "{self:?}");
    }
}

pub fn shardmq(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardmq"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Closes the child's input, and waits for it to end.
pub fn finish(child: Child) -> Outcome {
    let waiting = thread::spawn(|| child.wait_with_output().unwrap());
    wait_until(|| waiting.is_finished());
    let (output, text) = (waiting.join().unwrap(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into());
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

#[track_caller]
pub fn wait_until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}
