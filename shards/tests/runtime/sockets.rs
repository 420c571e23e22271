//! Reading and writing. Tasks touch a socket only when its token is reported, so a lost wake-up is a hang.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::Shutdown,
    sync::{Mutex, mpsc},
    thread,
    time::Instant,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardmq_shards::{Driver, Inbox, Mesh, Reactor, Socket};

use crate::{PAUSE, connected_pair, connected_pairs, next_batch, run_shard, run_shards};

const TOKEN: u64 = 7;

on_each_driver!(
    busy_socket_does_not_starve_another,
    socket_is_reported_again_after_short_and_full_reads,
    one_vectored_write_sends_every_slice,
    blocked_write_resumes_once_the_peer_reads,
    end_of_the_stream_that_comes_with_the_last_bytes_is_reported,
    reset_ends_a_blocked_write,
    paused_reader_is_left_alone_and_misses_nothing,
    close_reaches_the_peer_while_the_shard_sleeps,
    socket_that_has_left_is_not_reported,
    socket_moves_between_shards_and_back,
    thousands_of_sockets_are_reported_at_once_and_closed_at_once,
);

fn busy_socket_does_not_starve_another(driver: Driver) {
    const BUSY: u64 = 8;
    let ((quiet, mut quiet_peer), (busy, _busy_peer)) = (connected_pair(), connected_pair());
    let byte = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let (mut quiet, busy) = (reactor.register(quiet, TOKEN)?, reactor.register(busy, BUSY)?);
        let (mut ready, mut byte) = (Vec::new(), [0]);
        loop {
            // This imitates a socket whose every read fills the buffer, so the task never has to sleep.
            busy.mark_ready();
            reactor.wait(&mut inbox, None).await;
            reactor.take_ready(&mut ready);
            if ready.contains(&TOKEN) {
                match quiet.read(&mut byte) {
                    // The byte is sent only now, so that nothing but a trip through the reactor can find it.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => quiet_peer.write_all(b"!")?,
                    result => return result.map(|_| byte),
                }
            }
        }
    })
    .unwrap();
    assert_eq!(&byte, b"!");
}

fn socket_is_reported_again_after_short_and_full_reads(driver: Driver) {
    let (stream, mut peer) = connected_pair();
    let received = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let mut socket = reactor.register(stream, TOKEN)?;
        let (mut received, mut buffer) = (Vec::new(), [0; 4]);
        for piece in ["ab", "cdef", "ghijklmnop", "q"] {
            peer.write_all(piece.as_bytes())?;
            while !received.ends_with(piece.as_bytes()) {
                until_reported(&mut reactor, &mut inbox).await;
                match socket.read(&mut buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    size => received.extend_from_slice(&buffer[..size?]),
                }
            }
        }
        io::Result::Ok(received)
    })
    .unwrap();
    assert_eq!(received, b"abcdefghijklmnopq");
}

fn one_vectored_write_sends_every_slice(driver: Driver) {
    let (stream, peer) = connected_pair();
    let written = run_shard(driver, async move |reactor, _, _| {
        let slices = ["one ", "", "two ", "three"].map(|text| IoSlice::new(text.as_bytes()));
        reactor.register(stream, TOKEN)?.write_vectored(&slices)
    })
    .unwrap();
    assert_eq!((written, io::read_to_string(peer).unwrap().as_str()), (13, "one two three"));
}

fn blocked_write_resumes_once_the_peer_reads(driver: Driver) {
    let (stream, mut peer) = connected_pair();
    // This is more than the kernel buffers, in a pattern that shows a lost or repeated slice.
    let sent = Vec::from_iter(0..251).repeat(128 << 10);
    let (report_blocked, blocked) = mpsc::channel();
    let reader = thread::spawn(move || {
        blocked.recv().expect("a write blocks");
        let mut received = Vec::new();
        peer.read_to_end(&mut received).map(|_| received)
    });

    let bytes = sent.clone();
    run_shard(driver, async move |mut reactor, mut inbox, _| {
        let mut socket = reactor.register(stream, TOKEN)?;
        let mut slices: Vec<_> = bytes.chunks(100_000).map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            match socket.write_vectored(unsent) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let _ = report_blocked.send(());
                    until_reported(&mut reactor, &mut inbox).await;
                }
                size => IoSlice::advance_slices(&mut unsent, size?),
            }
        }
        socket.finish_writing()
    })
    .unwrap();
    assert!(reader.join().unwrap().unwrap() == sent, "the bytes changed on the way");
}

fn end_of_the_stream_that_comes_with_the_last_bytes_is_reported(driver: Driver) {
    for is_registered_first in [false, true] {
        let (stream, mut peer) = connected_pair();
        let mut finish = move || peer.write_all(b"last").and_then(|()| peer.shutdown(Shutdown::Write));
        let received = run_shard(driver, async move |mut reactor, mut inbox, _| {
            if !is_registered_first {
                finish()?;
            }
            let mut socket = reactor.register(stream, TOKEN)?;
            if is_registered_first {
                until_blocked(&mut reactor, &mut inbox, &mut socket).await;
                finish()?;
            }
            read_to_end(&mut reactor, &mut inbox, &mut socket).await
        });
        assert_eq!(received.unwrap(), b"last");
    }
}

fn reset_ends_a_blocked_write(driver: Driver) {
    let (stream, peer) = connected_pair();
    let error = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let (mut socket, mut peer) = (reactor.register(stream, TOKEN).unwrap(), Some(peer));
        until_reported(&mut reactor, &mut inbox).await;
        loop {
            match socket.write(&[0; 64 << 10]).map_err(|error| error.kind()) {
                Err(ErrorKind::WouldBlock) => {
                    // Closing a socket with unread input resets the connection.
                    drop(peer.take());
                    until_reported(&mut reactor, &mut inbox).await;
                }
                Err(kind) => return kind,
                Ok(_) => {}
            }
        }
    });
    assert_eq!(error, ErrorKind::ConnectionReset);
}

fn paused_reader_is_left_alone_and_misses_nothing(driver: Driver) {
    let (stream, mut peer) = connected_pair();
    let (waits, reports, received) = run_shard(driver, async move |mut reactor, mut inbox, _| {
        let mut socket = reactor.register(stream, TOKEN)?;
        until_blocked(&mut reactor, &mut inbox, &mut socket).await;
        peer.write_all(b"one ")?;
        until_reported(&mut reactor, &mut inbox).await;

        peer.write_all(b"two")?;
        drop(peer);
        let (deadline, mut waits, mut reports, mut ready) = (Instant::now() + 5 * PAUSE, 0, 0, Vec::new());
        while Instant::now() < deadline {
            reactor.wait(&mut inbox, Some(deadline)).await;
            reactor.take_ready(&mut ready);
            (waits, reports) = (waits + 1, reports + ready.len());
        }
        socket.mark_ready();
        io::Result::Ok((waits, reports, read_to_end(&mut reactor, &mut inbox, &mut socket).await?))
    })
    .unwrap();
    assert!(waits <= 10, "{waits} waits are a busy loop");
    assert_eq!((reports, &received[..]), (0, &b"one two"[..]));
}

fn close_reaches_the_peer_while_the_shard_sleeps(driver: Driver) {
    for is_polled_first in [false, true] {
        let ((stream, mut peer), (mesh, mut inboxes)) = (connected_pair(), Mesh::new(1));
        let mut inbox = inboxes.remove(0);
        thread::spawn(move || mesh.send(0, peer.read(&mut [0]).ok()));
        let task = async move |mut reactor: Reactor| {
            let socket = reactor.register(stream, TOKEN).unwrap();
            if is_polled_first {
                until_reported(&mut reactor, &mut inbox).await;
            }
            drop(socket);
            reactor.take_ready(&mut Vec::new());
            next_batch(&mut reactor, &mut inbox).await
        };
        assert_eq!(run_shards(driver, [task]), [Some(0)]);
    }
}

fn socket_that_has_left_is_not_reported(driver: Driver) {
    let (stream, _peer) = connected_pair();
    let ready = run_shard(driver, async move |mut reactor, _, _| {
        let stream = reactor.register(stream, TOKEN).unwrap().detach();
        let (_socket, mut ready) = (reactor.register(stream, TOKEN).unwrap(), Vec::new());
        reactor.take_ready(&mut ready);
        ready
    });
    assert_eq!(ready, [TOKEN]);
}

fn socket_moves_between_shards_and_back(driver: Driver) {
    const MOVES: u8 = 200;
    let ((stream, mut peer), (mesh, inboxes)) = (connected_pair(), Mesh::new(2));
    // Each answer races with the move that follows its question.
    let echo = thread::spawn(move || {
        let mut byte = [0];
        while peer.read(&mut byte).unwrap() == 1 {
            peer.write_all(&byte).unwrap();
        }
    });
    (&stream).write_all(&[0]).unwrap();
    mesh.send(0, Some(stream));
    let tasks = inboxes.into_iter().enumerate().map(|(shard, mut inbox)| {
        let mesh = mesh.clone();
        async move |mut reactor: Reactor| {
            let (mut received, mut buffer) = (Vec::new(), [0; 2]);
            while let Some(stream) = next_batch(&mut reactor, &mut inbox).await {
                let mut socket = reactor.register(stream, TOKEN).unwrap();
                until_reported(&mut reactor, &mut inbox).await;
                while socket.read(&mut buffer).is_err() {
                    until_reported(&mut reactor, &mut inbox).await;
                }
                received.push(buffer[0]);
                if buffer[0] == MOVES {
                    mesh.send(1 - shard, None);
                    break;
                }
                socket.write_all(&[buffer[0] + 1]).unwrap();
                mesh.send(1 - shard, Some(socket.detach()));
            }
            received
        }
    });
    assert_eq!(run_shards(driver, tasks), [0, 1].map(|first| Vec::from_iter((first..=MOVES).step_by(2))));
    echo.join().unwrap();
}

fn thousands_of_sockets_are_reported_at_once_and_closed_at_once(driver: Driver) {
    // This is more than a ring's completion queue holds, and than one call to epoll returns.
    const SOCKETS: usize = 2100;
    // The runs take turns, so that one run's descriptors are enough.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (streams, peers): (Vec<_>, Vec<_>) = connected_pairs().take(SOCKETS).unzip();

    let (sums, ends) = run_shard(driver, async move |mut reactor, mut inbox, mesh| {
        let mut sockets = Vec::from_iter(streams.into_iter().zip(0..).map(|(it, n)| reactor.register(it, n).unwrap()));
        let (mut sums, mut ready, mut buffer) = (vec![0; SOCKETS], Vec::new(), [0; 2]);
        for round in 1..=3 {
            peers.iter().for_each(|mut peer| peer.write_all(&[round]).unwrap());
            let mut unread = SOCKETS;
            while unread > 0 {
                reactor.wait(&mut inbox, None).await;
                reactor.take_ready(&mut ready);
                for &token in &ready {
                    if sockets[token as usize].read(&mut buffer).is_ok() {
                        sums[token as usize] += buffer[0];
                        unread -= 1;
                    }
                }
            }
        }
        drop(sockets);
        let mesh = mesh.clone();
        let reader = thread::spawn(move || {
            let ends = peers.iter().map(|mut peer| peer.read(&mut [0])).filter(|read| matches!(read, Ok(0))).count();
            mesh.send(0, ());
            ends
        });
        next_batch(&mut reactor, &mut inbox).await;
        (sums, reader.join().unwrap())
    });
    assert!(sums.iter().all(|&sum| sum == 1 + 2 + 3));
    assert_eq!(ends, SOCKETS);
}

async fn until_reported<Batch>(reactor: &mut Reactor, inbox: &mut Inbox<Batch>) {
    let mut ready = Vec::new();
    while !ready.contains(&TOKEN) {
        reactor.wait(inbox, None).await;
        reactor.take_ready(&mut ready);
    }
}

/// Takes the first report of a new socket that has no input.
async fn until_blocked(reactor: &mut Reactor, inbox: &mut Inbox<()>, socket: &mut Socket) {
    until_reported(reactor, inbox).await;
    assert_eq!(socket.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}

/// Reads once for each report.
async fn read_to_end(reactor: &mut Reactor, inbox: &mut Inbox<()>, socket: &mut Socket) -> io::Result<Vec<u8>> {
    let (mut received, mut buffer) = (Vec::new(), [0; 64]);
    loop {
        until_reported(reactor, inbox).await;
        match socket.read(&mut buffer) {
            Ok(0) => return Ok(received),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            size => received.extend_from_slice(&buffer[..size?]),
        }
    }
}
