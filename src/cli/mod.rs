//! The `shardmq` command.

mod check;
mod completions;
mod consume;
mod doctor;
mod due_time;
mod interruption;
mod io_choice;
mod json;
mod log_throttle;
mod logging;
mod manage;
mod perf;
mod publish;
mod restore;
mod serve;
mod target;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

/// A thread-per-core message broker that speaks AMQP 0-9-1, for RabbitMQ's clients and tools.
#[derive(Parser)]
#[command(name = "shardmq", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker until SIGTERM or SIGINT
    Serve(Box<serve::Serve>),
    /// Verify a data folder offline, and repair it if asked
    Check(check::Check),
    /// Make a single broker's data folder from a backup
    Restore(restore::Restore),
    /// Check that this machine suits a broker, and say what to change
    Doctor(doctor::Doctor),
    /// Measure a broker under load, and check that every message arrives in order
    Perf(perf::Perf),
    /// Send messages, and wait until the broker has confirmed them
    Publish(Box<publish::Publish>),
    /// Take messages from a queue, and write them to standard output
    Consume(consume::Consume),
    #[command(flatten)]
    Manage(Box<manage::Manage>),
    /// Print a shell's script for completing these commands
    Completions(completions::Completions),
}

pub fn run() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Serve(serve) => serve.run(),
        Command::Check(check) => check.run(),
        Command::Restore(restore) => restore.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Perf(perf) => perf.run(),
        Command::Publish(publish) => publish.run(),
        Command::Consume(consume) => consume.run(),
        Command::Manage(manage) => return manage.run(),
        Command::Completions(completions) => completions.run(Arguments::command()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // `eprintln!` would panic if standard error were closed.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
