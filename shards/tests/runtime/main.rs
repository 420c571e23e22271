//! The runtime's rules, through its public interface and on real executors.

mod executors;
mod listener;
mod mesh;
mod sockets;
mod timer;

use std::{sync::mpsc, time::Duration};

use shardmq_shards::{Inbox, Mesh, Reactor, Shards, allowed_cpus};

/// This timeout turns a hang into a failure. Nothing that works comes near it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs each task on a shard of its own, and gives what they return, in the tasks' order.
///
/// A panic on a shard ends the process, so tasks only observe, and the test's thread asserts.
fn run_shards<Output: Send + 'static>(
    tasks: impl IntoIterator<Item: AsyncFnOnce(Reactor) -> Output + Send + 'static>,
) -> Vec<Output> {
    let mut outputs = Vec::new();
    let reporting_tasks = tasks.into_iter().map(|task| {
        let (report, output) = mpsc::channel();
        outputs.push(output);
        async move |reactor| drop(report.send(task(reactor).await))
    });
    let shards = Shards::start(&allowed_cpus().unwrap(), None, reporting_tasks).unwrap();
    let outputs = outputs.iter().map(|output| output.recv_timeout(TIMEOUT).expect("the task ends")).collect();
    shards.join();
    outputs
}

/// Runs `task` on a lone shard, whose inbox gets only what the task sends to itself.
fn run_shard<Output: Send + 'static>(
    task: impl AsyncFnOnce(Reactor, Inbox<()>, &Mesh<()>) -> Output + Send + 'static,
) -> Output {
    let (mesh, mut inboxes) = Mesh::new(1);
    let inbox = inboxes.remove(0);
    run_shards([async move |reactor| task(reactor, inbox, &mesh).await]).remove(0)
}

async fn next_batch<Batch>(reactor: &mut Reactor, inbox: &mut Inbox<Batch>) -> Batch {
    loop {
        if let Some(batch) = inbox.take() {
            return batch;
        }
        reactor.wait(inbox, None).await;
    }
}
