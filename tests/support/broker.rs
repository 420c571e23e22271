//! The real `shardmq` binary, on a free port and a data folder of its own.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;

use super::PATIENCE;

/// Dropping it kills the process and then removes the folder.
pub struct Broker {
    process: Process,
    /// The log entry that says where it listens.
    ready: Value,
    setup: Setup,
}

/// What stays the same from one start to the next.
struct Setup {
    listen: String,
    flags: Vec<String>,
    data_dir: TempDir,
}

struct Process(Child);

impl Broker {
    /// Returns once the broker takes connections. `flags` are further arguments to `serve`.
    pub fn start(shards: u16, flags: &[&str]) -> Self {
        Self::start_in(TempDir::new().expect("a temporary folder can be made"), shards, flags)
    }

    pub fn start_in(data_dir: TempDir, shards: u16, flags: &[&str]) -> Self {
        let flags = flags.iter().map(|&flag| flag.into()).collect();
        let setup = Setup { listen: "127.0.0.1:0".into(), flags, data_dir };
        let (process, ready) = launch(&mut setup.command(shards));
        Self { process, ready, setup }
    }

    pub fn address(&self) -> SocketAddr {
        first_address(&self.ready["listen"])
    }

    /// Needs the flag `--tls-listen`.
    pub fn tls_address(&self) -> SocketAddr {
        first_address(&self.ready["tls_listen"])
    }

    /// Later starts listen where this one does, so that clients can reconnect.
    pub fn keep_port(&mut self) {
        self.setup.listen = self.address().to_string();
    }

    pub fn data_dir(&self) -> &Path {
        self.setup.data_dir.path()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.0.try_wait(), Ok(None))
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the broker, then starts it again with the same flags and data folder. The port changes, unless kept.
    pub fn restart(&mut self, shards: u16) {
        self.kill();
        (self.process, self.ready) = launch(&mut self.setup.command(shards));
    }

    /// Kills the broker, then starts it again and kills it after `lifetime`, whether it is ready or not.
    pub fn interrupt_a_start(&mut self, shards: u16, lifetime: Duration) {
        self.kill();
        self.process = Process(self.setup.command(shards).spawn().expect("the broker's binary runs"));
        thread::sleep(lifetime);
        self.kill();
    }
}

impl Setup {
    fn command(&self, shards: u16) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardmq"));
        command.args(["serve", "--listen", &self.listen, "--log-format", "json", "--shards", &shards.to_string()]);
        command.arg("--data-dir").arg(self.data_dir.path()).args(&self.flags);
        // A stricter filter in the developer's environment would hide the line that gives the port.
        command.env("RUST_LOG", "info").stdin(Stdio::null()).stderr(Stdio::piped());
        command
    }
}

fn launch(command: &mut Command) -> (Process, Value) {
    let mut process = Process(command.spawn().expect("the broker's binary runs"));
    let log = BufReader::new(process.0.stderr.take().expect("standard error is piped"));
    let (report, ready) = mpsc::channel();
    // Reading to the end keeps the pipe from filling, and puts the log in a failed test's output.
    thread::spawn(move || {
        for line in log.lines().map_while(Result::ok) {
            eprintln!("{line}");
            if let Some(entry) = ready_entry(&line) {
                let _ = report.send(entry);
            }
        }
    });
    (process, ready.recv_timeout(PATIENCE).expect("the broker logs that it is ready"))
}

fn ready_entry(line: &str) -> Option<Value> {
    serde_json::from_str::<Value>(line).ok().filter(|entry| entry["message"] == "ready")
}

fn first_address(list: &Value) -> SocketAddr {
    list.as_str().and_then(|list| list.split(',').next()?.parse().ok()).expect("the broker has such a listener")
}

impl Process {
    fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
