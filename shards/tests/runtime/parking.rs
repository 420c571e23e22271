//! Waking a shard that has been idle for so long that it has parked in glommio. A lost wake-up is a hang.

use std::{
    future::poll_fn,
    io::{ErrorKind, Read, Write},
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use shardmq_shards::{Driver, Inbox, Mesh, Reactor};

use crate::{PAUSE, connected_pair, run_shard, run_shards};

const ROUNDS: u8 = 4;
/// A shard parks before this much time has passed.
const LONG: Duration = Duration::from_millis(150);
/// A wait may end early, but one that keeps doing so is a busy loop.
const WAITS_MAX: usize = 10;

on_each_driver!(
    socket_ends_every_park,
    batch_ends_every_park,
    timer_ends_every_park,
    close_reaches_the_peer_of_a_parked_shard
);

pub fn socket_ends_every_park(driver: Driver) {
    let (stream, mut peer) = connected_pair();
    let parked = act_on_each_park(move |round| peer.write_all(&[round]).unwrap());
    let rounds = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let (mut socket, mut rounds) = (reactor.register(stream, 1).unwrap(), Vec::new());
        for _ in 0..ROUNDS {
            let (mut byte, mut waits, mut parked) = ([0], 0, Some(&parked));
            while socket.read(&mut byte).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                reactor.take_ready(&mut Vec::new());
                wait(driver, &mut reactor, &mut inbox, None, &mut parked).await;
                waits += 1;
            }
            rounds.push((byte[0], waits));
        }
        rounds
    });
    check(&rounds);
}

pub fn batch_ends_every_park(driver: Driver) {
    let (mesh, mut inboxes) = Mesh::new(1);
    let (mut inbox, parked) = (inboxes.remove(0), act_on_each_park(move |round| mesh.send(0, round)));
    let task = async move |mut reactor| {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (mut waits, mut parked) = (0, Some(&parked));
            let batch = loop {
                if let Some(batch) = inbox.take() {
                    break batch;
                }
                wait(driver, &mut reactor, &mut inbox, None, &mut parked).await;
                waits += 1;
            };
            rounds.push((batch, waits));
        }
        rounds
    };
    check(&run_shards(driver, [task])[0]);
}

fn timer_ends_every_park(driver: Driver) {
    let (parked, _parks) = mpsc::channel();
    let rounds = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let mut rounds = Vec::new();
        while rounds.len() < ROUNDS.into() {
            let (deadline, mut waits, mut parked) = (Instant::now() + LONG, 0, Some(&parked));
            while Instant::now() < deadline {
                wait(driver, &mut reactor, &mut inbox, Some(deadline), &mut parked).await;
                waits += 1;
            }
            // On a busy host, the deadline may pass before the shard parks.
            if parked.is_none() {
                rounds.push((rounds.len() as u8, waits));
            }
        }
        rounds
    });
    check(&rounds);
}

/// The way through the shard's ring also ends the park, but many milliseconds later.
#[test]
fn batch_wakes_a_parked_task_without_the_kernel() {
    struct Reporter(mpsc::Sender<()>);
    impl Wake for Reporter {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let is_woken = run_shard(Driver::IoUring, async |mut reactor, mut inbox, mesh| {
        let (report, wakes) = mpsc::channel();
        let waker = Waker::from(Arc::new(Reporter(report)));
        loop {
            let mut wait = pin!(reactor.wait(&mut inbox, None));
            if wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                mesh.send(0, ());
                return wakes.try_recv().is_ok();
            }
        }
    });
    assert!(is_woken);
}

fn close_reaches_the_peer_of_a_parked_shard(driver: Driver) {
    let ((stream, mut peer), (mesh, mut inboxes)) = (connected_pair(), Mesh::new(1));
    let mut inbox = inboxes.remove(0);
    thread::spawn(move || mesh.send(0, peer.read(&mut [0]).ok()));
    let task = async move |mut reactor: Reactor| {
        let (socket, deadline) = (reactor.register(stream, 1).unwrap(), Instant::now() + 2 * LONG);
        while Instant::now() < deadline {
            reactor.take_ready(&mut Vec::new());
            reactor.wait(&mut inbox, Some(deadline)).await;
        }
        // As when a heartbeat is overdue, only the timer has woken the shard, so it parks again at once.
        drop(socket);
        crate::next_batch(&mut reactor, &mut inbox).await
    };
    assert_eq!(run_shards(driver, [task]), [Some(0)]);
}

/// Waits once. If the shard parks, which with epoll is any sleep, it uses up `parked` to say so.
async fn wait<Batch>(
    driver: Driver,
    reactor: &mut Reactor,
    inbox: &mut Inbox<Batch>,
    deadline: Option<Instant>,
    parked: &mut Option<&mpsc::Sender<()>>,
) {
    let mut report = || parked.take().map(|parked| parked.send(()));
    if driver == Driver::Epoll {
        report();
    }
    let mut wait = pin!(reactor.wait(inbox, deadline));
    poll_fn(|context| {
        let poll = wait.as_mut().poll(context);
        if poll.is_pending() {
            report();
        }
        poll
    })
    .await;
}

/// Acts at once in every other round, to race with glommio on its way to sleep.
fn act_on_each_park(mut act: impl FnMut(u8) + Send + 'static) -> mpsc::Sender<()> {
    let (parked, parks) = mpsc::channel();
    thread::spawn(move || {
        for (round, ()) in (0..).zip(parks) {
            thread::sleep(PAUSE * u32::from(round % 2));
            act(round);
        }
    });
    parked
}

fn check(rounds: &[(u8, usize)]) {
    assert!(rounds.iter().map(|(round, _)| *round).eq(0..ROUNDS), "{rounds:?}");
    assert!(rounds.iter().all(|(_, waits)| *waits <= WAITS_MAX), "{rounds:?}");
}
