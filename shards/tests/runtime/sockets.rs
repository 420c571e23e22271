//! Reading and writing. Tasks touch a socket only when its token is reported, so a lost wake-up is a hang.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use shardmq_shards::{Inbox, Reactor};

use crate::run_shard;

const TOKEN: u64 = 7;

#[test]
fn busy_socket_does_not_starve_another() -> io::Result<()> {
    const BUSY: u64 = 8;
    let ((quiet, mut quiet_peer), (busy, _busy_peer)) = (connected_pair()?, connected_pair()?);
    let byte = run_shard(async move |mut reactor, mut inbox, _| {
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
    })?;
    assert_eq!(&byte, b"!");
    Ok(())
}

#[test]
fn socket_is_reported_again_after_short_and_full_reads() -> io::Result<()> {
    let (stream, mut peer) = connected_pair()?;
    let received = run_shard(async move |mut reactor, mut inbox, _| {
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
    })?;
    assert_eq!(received, b"abcdefghijklmnopq");
    Ok(())
}

#[test]
fn one_vectored_write_sends_every_slice() -> io::Result<()> {
    let (stream, peer) = connected_pair()?;
    let written = run_shard(async move |reactor, _, _| {
        let slices = ["one ", "", "two ", "three"].map(|text| IoSlice::new(text.as_bytes()));
        reactor.register(stream, TOKEN)?.write_vectored(&slices)
    })?;
    assert_eq!((written, io::read_to_string(peer)?.as_str()), (13, "one two three"));
    Ok(())
}

#[test]
fn blocked_write_resumes_once_the_peer_reads() -> io::Result<()> {
    let (stream, mut peer) = connected_pair()?;
    // This is more than the kernel buffers, in a pattern that shows a lost or repeated slice.
    let sent = Vec::from_iter(0..251).repeat(128 << 10);
    let (report_blocked, blocked) = mpsc::channel();
    let reader = thread::spawn(move || {
        blocked.recv().expect("a write blocks");
        let mut received = Vec::new();
        peer.read_to_end(&mut received).map(|_| received)
    });

    let bytes = sent.clone();
    run_shard(async move |mut reactor, mut inbox, _| {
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
    })?;
    assert!(reader.join().unwrap()? == sent, "the bytes changed on the way");
    Ok(())
}

async fn until_reported(reactor: &mut Reactor, inbox: &mut Inbox<()>) {
    let mut ready = Vec::new();
    while !ready.contains(&TOKEN) {
        reactor.wait(inbox, None).await;
        reactor.take_ready(&mut ready);
    }
}

fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let peer = TcpStream::connect(listener.local_addr()?)?;
    Ok((listener.accept()?.0, peer))
}
