//! The real `shardmq` binary, on a free port and a data folder of its own.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
};

use tempfile::TempDir;

use super::PATIENCE;

/// Dropping it kills the process and then removes the folder.
pub struct Broker {
    process: Process,
    address: SocketAddr,
    command: Command,
    _data_dir: TempDir,
}

struct Process(Child);

impl Broker {
    /// Returns once the broker takes connections. `flags` are further arguments to `serve`.
    pub fn start(shards: u16, flags: &[&str]) -> Self {
        let data_dir = TempDir::new().expect("a temporary folder can be made");
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardmq"));
        command.args(["serve", "--listen", "127.0.0.1:0", "--log-format", "json", "--shards", &shards.to_string()]);
        command.arg("--data-dir").arg(data_dir.path()).args(flags);
        // A stricter filter in the developer's environment would hide the line that gives the port.
        command.env("RUST_LOG", "info").stdin(Stdio::null()).stderr(Stdio::piped());
        let (process, address) = launch(&mut command);
        Self { process, address, command, _data_dir: data_dir }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.0.try_wait(), Ok(None))
    }

    /// Sends SIGKILL, then starts again with the same flags and data folder. The port changes.
    pub fn kill_and_restart(&mut self) {
        self.process.kill();
        (self.process, self.address) = launch(&mut self.command);
    }
}

fn launch(command: &mut Command) -> (Process, SocketAddr) {
    let mut process = Process(command.spawn().expect("the broker's binary runs"));
    let log = BufReader::new(process.0.stderr.take().expect("standard error is piped"));
    let (report, ready) = mpsc::channel();
    // Reading to the end keeps the pipe from filling, and puts the log in a failed test's output.
    thread::spawn(move || {
        for line in log.lines().map_while(Result::ok) {
            eprintln!("{line}");
            if let Some(address) = ready_address(&line) {
                let _ = report.send(address);
            }
        }
    });
    (process, ready.recv_timeout(PATIENCE).expect("the broker logs that it is ready"))
}

fn ready_address(line: &str) -> Option<SocketAddr> {
    let entry = serde_json::from_str::<serde_json::Value>(line).ok().filter(|entry| entry["message"] == "ready")?;
    entry["listen"].as_str()?.split(',').next()?.parse().ok()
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
