//! Runs a test under a real seccomp filter, or in a process of its own.

use std::{collections::BTreeMap, env, panic::resume_unwind, process::Command, thread};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Docker's default profile answers these with `EPERM`.
pub const IO_URING: [i64; 3] = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
const IS_ALONE: &str = "RUNTIME_TEST_IS_ALONE";

/// Makes these system calls fail with `errno` in `test`, and in the threads that it starts.
pub fn refusing<Output: Send>(calls: &[i64], errno: i32, test: impl FnOnce() -> Output + Send) -> Output {
    filtered(calls.iter().map(|&call| (call, Vec::new())).collect(), errno, test)
}

/// Such a kernel answers `EINVAL` to the flags of a shard's own ring. A filter cannot see the flags, so it knows that
/// ring by being larger than glommio's.
pub fn before_linux_6_1<Output: Send>(test: impl FnOnce() -> Output + Send) -> Output {
    let is_large = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Gt, 16).unwrap();
    filtered([(libc::SYS_io_uring_setup, vec![SeccompRule::new(vec![is_large]).unwrap()])].into(), libc::EINVAL, test)
}

/// Runs the test with this full name again in a new process, where no other test opens descriptors or changes limits.
pub fn alone(name: &str, test: impl FnOnce()) {
    if env::var_os(IS_ALONE).is_some() {
        return test();
    }
    let run = Command::new(env::current_exe().unwrap()).args(["--exact", name]).env(IS_ALONE, "1").output().unwrap();
    let report = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success() && report.contains("1 passed"), "{report}");
}

fn filtered<Output: Send>(
    rules: BTreeMap<i64, Vec<SeccompRule>>,
    errno: i32,
    test: impl FnOnce() -> Output + Send,
) -> Output {
    let (refusal, architecture) = (SeccompAction::Errno(errno as u32), env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture).unwrap();
    let program = BpfProgram::try_from(filter).unwrap();
    // A filter stays with its thread for good.
    let confined = || {
        seccompiler::apply_filter(&program).unwrap();
        test()
    };
    thread::scope(|scope| scope.spawn(confined).join()).unwrap_or_else(|panic| resume_unwind(panic))
}
