//! Moves messages from one queue to others.
//!
//! A message keeps its place in its source, like an unacknowledged delivery, until the target has confirmed the
//! copy. So a crash may duplicate one, but never loses one.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
};

use super::LocalClient;
use crate::{
    catalog::{Catalog, QueueEntry, Resource},
    endpoint::{ConfirmMode, before_last_death},
    mail::{Found, MessageCall, MessageId, MessageReply, Outcome, QueueCall, Subset, Unavailable},
    model::{Error, FeatureLevel, Flags, MessageParts, MessageView, QueueAddress},
};

const BATCH_MAX: u64 = 2048;
const REASONS_MAX: usize = 10;

#[derive(Clone)]
pub enum Destination {
    Queue(QueueEntry),
    /// The queue that each dead letter last died in.
    WhereItDied,
}

impl Destination {
    fn queue(&self) -> Option<QueueAddress> {
        if let Self::Queue(target) = self { Some(target.address) } else { None }
    }
}

#[derive(Default)]
pub struct Moved {
    pub moved: u64,
    pub left: u64,
    /// The reasons for which messages were left in the source.
    pub reasons: BTreeSet<String>,
}

/// Why a chosen message was not deleted or moved.
pub enum Skipped {
    Unavailable(Unavailable),
    /// It has no target, or its target did not take it.
    Refused(String),
    /// The work could not go on.
    Failed(String),
}

/// Moves chosen messages one at a time, so that each is out of its place only for a moment.
pub struct ChosenMover {
    client: LocalClient,
    destination: Destination,
    /// This is [`Mover::closed`] between the messages.
    closed: HashMap<QueueAddress, String>,
}

struct Mover<'a> {
    client: &'a mut LocalClient,
    source: &'a QueueEntry,
    subset: Subset,
    destination: Destination,
    /// The targets that have refused a message, each with the reason. Later messages must not overtake the refused one.
    closed: HashMap<QueueAddress, String>,
    /// The positions of the messages that stay. They are held until the end, or they would be taken again and again.
    staying: Vec<u64>,
    result: Moved,
}

impl LocalClient {
    /// Returns parked messages to their own queue, and dead letters to the queues that they died in.
    pub async fn redrive(
        &mut self,
        source: &QueueEntry,
        count_max: u64,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Moved, Error> {
        let (_, parked) = self.browse(source, Subset::Parked, 0, 0).await?;
        let (front, _) = self.browse(source, Subset::Ready, 0, 1).await?;
        // A work queue's backlog is no part of a redrive of its parked messages, and its consumers must go on.
        let has_dead_letters = front.iter().any(|found| found.message.view().flags().contains(Flags::DEAD_LETTERED));
        let mut result = Moved::default();
        if parked == 0 || has_dead_letters {
            result =
                self.move_messages((source, Subset::Ready), Destination::WhereItDied, count_max, &is_abandoned).await?;
        }
        if parked > 0 {
            let (destination, count_max) = (Destination::Queue(source.clone()), count_max - result.moved);
            let mut more = self.move_messages((source, Subset::Parked), destination, count_max, &is_abandoned).await?;
            result.moved += more.moved;
            result.left += more.left;
            result.reasons.append(&mut more.reasons);
        }
        Ok(result)
    }

    /// Gives messages without taking them, and the number that the subset has.
    pub async fn browse(
        &mut self,
        queue: &QueueEntry,
        subset: Subset,
        skip: u64,
        count: u32,
    ) -> Result<(Vec<Found>, u64), Error> {
        match subset {
            Subset::Ready => self.fetch(queue, QueueCall::Browse { skip, count }).await,
            Subset::Parked if self.may_ask_for_parked() => {
                self.fetch(queue, QueueCall::BrowseParked { skip, count }).await
            }
            Subset::Parked => Ok((Vec::new(), 0)),
        }
    }

    /// Until the feature level has risen, a queue may be on a node that cannot decode calls for parked messages. A
    /// classic queue has such messages too, if a repair has made it from a quorum queue's files.
    pub fn may_ask_for_parked(&self) -> bool {
        self.operator.handles.catalog().feature_level() >= FeatureLevel::SAFE_DEFAULTS
    }

    /// Moves at most what the subset has now, so it ends however fast messages arrive.
    pub async fn move_messages(
        &mut self,
        (source, subset): (&QueueEntry, Subset),
        destination: Destination,
        count_max: u64,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Moved, Error> {
        self.operator.check_no_alarm(destination.queue().as_slice()).await?;
        let (_, available) = self.browse(source, subset, 0, 0).await?;
        let mut mover = Mover::new(self, source, subset, destination);
        let mut remaining = available.min(count_max);
        while remaining > 0 && !is_abandoned() {
            match mover.move_batch(remaining.min(BATCH_MAX) as u32).await {
                Ok(0) => remaining = 0,
                Ok(count) => remaining -= count,
                Err(obstacle) => {
                    mover.note(obstacle.detail().into());
                    break;
                }
            }
            if matches!(mover.destination, Destination::Queue(_)) && !mover.closed.is_empty() {
                break;
            }
        }
        let result = mover.finish().await;
        Ok(Moved { left: result.left + remaining, ..result })
    }

    /// Call it before each batch is taken.
    async fn check_may_move_to(&mut self, destination: &Destination) -> Result<(), Error> {
        self.operator.check_no_alarm(destination.queue().as_slice()).await?;
        // Without a lease, the target may be a queue that the other nodes have deleted.
        self.operator.leased_catalog().await.map(drop)
    }
}

impl Skipped {
    /// Reads the reply of a queue that has not done what it was asked to do with a message.
    pub fn of(reply: &MessageReply) -> Self {
        let MessageReply::Unavailable(cause) = reply else { unreachable!("the queue has no other refusal") };
        Self::Unavailable(*cause)
    }
}

impl ChosenMover {
    pub fn new(client: LocalClient, destination: Destination) -> Self {
        Self { client, destination, closed: HashMap::new() }
    }

    pub async fn move_one(&mut self, source: &QueueEntry, id: MessageId) -> Result<Result<(), Skipped>, Error> {
        self.client.check_may_move_to(&self.destination).await?;
        let (found, subset) = match self.client.ask(source, MessageCall::Take(id)).await? {
            MessageReply::Taken(found, subset) => (found, subset),
            reply => return Ok(Err(Skipped::of(&reply))),
        };
        let destination = match (&self.destination, subset) {
            (Destination::WhereItDied, Subset::Parked) => Destination::Queue(source.clone()),
            (destination, _) => destination.clone(),
        };
        let mut mover = Mover::new(&mut self.client, source, subset, destination);
        mem::swap(&mut mover.closed, &mut self.closed);
        mover.send(&[found]).await;
        mem::swap(&mut mover.closed, &mut self.closed);
        let refusal = mover.finish().await.reasons.pop_first();
        Ok(refusal.map_or(Ok(()), |reason| Err(Skipped::Refused(reason))))
    }
}

impl<'a> Mover<'a> {
    fn new(client: &'a mut LocalClient, source: &'a QueueEntry, subset: Subset, destination: Destination) -> Self {
        let (closed, staying, result) = Default::default();
        Self { client, source, subset, destination, closed, staying, result }
    }

    /// Returns the messages that stay to their places, and waits until all is safe.
    async fn finish(self) -> Moved {
        for position in &self.staying {
            self.client.settle(self.source.address, *position, Outcome::Unsent);
        }
        self.client.confirm().await;
        Moved { left: self.staying.len() as u64, ..self.result }
    }

    /// Gives the number of messages that it has moved or left.
    async fn move_batch(&mut self, count: u32) -> Result<u64, Error> {
        self.client.check_may_move_to(&self.destination).await?;
        let call = if self.subset == Subset::Parked { QueueCall::TakeParked(count) } else { QueueCall::Take(count) };
        let (batch, _) = self.client.fetch(self.source, call).await?;
        self.send(&batch).await;
        Ok(batch.len() as u64)
    }

    /// Publishes copies of messages that it has taken, and settles those that their targets confirm.
    async fn send(&mut self, batch: &[Found]) {
        let (catalog, health) = (self.client.operator.handles.catalog(), self.client.operator.health().await);
        let mut targets = HashMap::new();
        let mut sent = Vec::new();
        for Found { message, position, .. } in batch {
            match self.readdress(message.view(), &catalog) {
                Ok((target, _)) if let Some(alarm) = health.blocks(&[target.address], &catalog) => {
                    let reason = format!("publishes to {} are blocked: {alarm}", target.spec.resource());
                    self.closed.insert(target.address, reason.clone());
                    self.leave(*position, reason);
                }
                Ok((target, parts)) => {
                    let number = self.client.publish(&parts, &[target.address], ConfirmMode::WithoutDisplacing);
                    sent.push((number, *position, target.address));
                    targets.insert(target.address, target);
                }
                Err(reason) => self.leave(*position, reason),
            }
        }
        let refused = self.client.confirm().await;
        // A deleted queue gives its receipt too, but keeps nothing.
        let mut gone = HashMap::new();
        for (address, target) in &targets {
            if let Err(error) = self.client.call(target, QueueCall::Count).await {
                gone.insert(address, error.detail().to_owned());
            }
        }
        for (number, position, target) in sent {
            let reason = if let Some(reason) = gone.get(&target) {
                reason.clone()
            } else if refused.contains(&number) {
                format!("{} is full", targets[&target].spec.resource())
            } else {
                self.client.settle(self.source.address, position, Outcome::Taken);
                self.result.moved += 1;
                continue;
            };
            self.closed.insert(target, reason.clone());
            self.leave(position, reason);
        }
    }

    fn readdress<'message>(
        &self,
        message: MessageView<'message>,
        catalog: &Catalog,
    ) -> Result<(QueueEntry, MessageParts<'message>), String> {
        let (target, parts) = match &self.destination {
            Destination::Queue(target) => (target, message.parts()),
            Destination::WhereItDied => {
                let (name, parts) = before_last_death(message).ok_or("not a dead letter")?;
                let vhost = &self.source.spec.vhost;
                let target = catalog.vhost(vhost).ok().and_then(|vhost| vhost.find_queue(name));
                (target.ok_or_else(|| format!("no {}", Resource::queue(vhost, name)))?, parts)
            }
        };
        match self.closed.get(&target.address) {
            Some(reason) => Err(reason.clone()),
            None if target.address == self.source.address && self.subset == Subset::Ready => {
                Err("it died in this very queue".into())
            }
            None => Ok((target.clone(), MessageParts { flags: parts.flags | Flags::MOVED, ..parts })),
        }
    }

    fn leave(&mut self, position: u64, reason: String) {
        self.staying.push(position);
        self.note(reason);
    }

    fn note(&mut self, reason: String) {
        if self.result.reasons.len() < REASONS_MAX {
            self.result.reasons.insert(reason);
        }
    }
}
