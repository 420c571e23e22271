use std::process::ExitCode;

/// Messages are often freed by another thread than made them, which mimalloc does at half the cost.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    shardmq::run_command_line()
}
