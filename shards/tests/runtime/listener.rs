//! Binding and accepting.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, TcpStream},
    sync::mpsc,
};

use shardmq_shards::Listener;

use crate::TIMEOUT;

#[test]
fn second_bind_of_a_port_fails() {
    let first = Listener::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    assert_eq!(Listener::bind(first.address()).err().map(|error| error.kind()), Some(ErrorKind::AddrInUse));
}

#[test]
fn acceptor_hands_over_connections_until_it_is_dropped() {
    let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let (address, (report, peers)) = (listener.address(), mpsc::channel());
    let acceptor = listener.accept_with(move |_, peer| report.send(peer).unwrap()).unwrap();

    let client = TcpStream::connect(address).unwrap();
    assert_eq!(peers.recv_timeout(TIMEOUT), Ok(client.local_addr().unwrap()));

    drop(acceptor);
    assert_eq!(peers.try_recv(), Err(mpsc::TryRecvError::Disconnected), "the acceptor's thread must have ended");
}
