//! The runtime's rules, through its public interface and on real executors.

/// Makes three tests of each function, one for each way in which a shard can wait.
macro_rules! on_each_driver {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use shardmq_shards::Driver;

            use crate::sandbox::{IO_URING, before_linux_6_1, refusing};

            #[test]
            fn io_uring() {
                super::$test(Driver::IoUring)
            }

            #[test]
            fn io_uring_before_linux_6_1() {
                before_linux_6_1(|| super::$test(Driver::IoUring))
            }

            #[test]
            fn epoll_where_io_uring_is_forbidden() {
                refusing(&IO_URING, libc::EPERM, || super::$test(Driver::Epoll))
            }
        }
    )+};
}

mod drivers;
mod executors;
mod listener;
mod mesh;
mod parking;
mod sandbox;
mod sockets;
mod timer;

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::mpsc,
    time::Duration,
};

use shardmq_shards::{Driver, Inbox, Mesh, Reactor, Shards, allowed_cpus};

/// This timeout turns a hang into a failure. Nothing that works comes near it.
const TIMEOUT: Duration = Duration::from_secs(60);
/// This is usually enough for a shard to fall asleep. No test fails if it is not.
const PAUSE: Duration = Duration::from_millis(10);

/// Runs each task on a shard of its own, and gives what they return, in the tasks' order.
///
/// A panic on a shard ends the process, so tasks only observe, and the test's thread asserts.
fn run_shards<Output: Send + 'static>(
    driver: Driver,
    tasks: impl IntoIterator<Item: AsyncFnOnce(Reactor) -> Output + Send + 'static>,
) -> Vec<Output> {
    let mut outputs = Vec::new();
    let reporting_tasks = tasks.into_iter().map(|task| {
        let (report, output) = mpsc::channel();
        outputs.push(output);
        async move |reactor| drop(report.send(task(reactor).await))
    });
    let shards = Shards::start(&allowed_cpus().unwrap(), Some(driver), reporting_tasks).unwrap();
    let outputs = outputs.iter().map(|output| output.recv_timeout(TIMEOUT).expect("the task ends")).collect();
    shards.join();
    outputs
}

/// Runs `task` on a lone shard, whose inbox gets only what the task sends to itself.
fn run_shard<Output: Send + 'static>(
    driver: Driver,
    task: impl AsyncFnOnce(Reactor, Inbox<()>, &Mesh<()>) -> Output + Send + 'static,
) -> Output {
    let (mesh, mut inboxes) = Mesh::new(1);
    let inbox = inboxes.remove(0);
    run_shards(driver, [async move |reactor| task(reactor, inbox, &mesh).await]).remove(0)
}

async fn next_batch<Batch>(reactor: &mut Reactor, inbox: &mut Inbox<Batch>) -> Batch {
    loop {
        if let Some(batch) = inbox.take() {
            return batch;
        }
        reactor.wait(inbox, None).await;
    }
}

fn connected_pair() -> (TcpStream, TcpStream) {
    connected_pairs().next().unwrap()
}

/// The pairs share a listener, because each closed one would hold a port of the host for a minute.
fn connected_pairs() -> impl Iterator<Item = (TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    std::iter::repeat_with(move || {
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener.accept().unwrap().0, peer)
    })
}
