//! The thread that checks passwords, which is slow on purpose. A shard itself admits those checked before.

use std::{
    io,
    thread::{self, JoinHandle},
};

use shardmq_shards::{Mesh, give_way_to_shards};

use super::{Clock, Envelope};
use crate::{
    catalog::User,
    mail::{LoginRequest, Outbox, Reply},
};

/// A flood of wrong passwords then takes about a tenth of a busy shard's core.
const NICENESS: i32 = 10;

pub(super) type Sender = flume::Sender<LoginRequest>;

/// The thread ends when every sender is dropped.
pub(super) fn spawn(mesh: Mesh<Envelope>, clock: Clock) -> io::Result<(Sender, JoinHandle<()>)> {
    let (sender, requests) = flume::unbounded();
    let thread = thread::Builder::new().name("logins".into()).spawn(move || {
        give_way_to_shards(NICENESS);
        let mut outbox = Outbox::off_shard(mesh.shard_count());
        while let Ok(LoginRequest { from, user, password, deadline }) = requests.recv() {
            let is_awaited = clock.now() < deadline && !requests.is_disconnected();
            let is_verified = is_awaited && User::verify(user.as_deref(), &password);
            outbox.reply(from, if is_verified { Reply::Done } else { Reply::Empty });
            super::send_batches(&mut outbox, &mesh);
        }
    })?;
    Ok((sender, thread))
}
