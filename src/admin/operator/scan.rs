//! Reads a queue's messages without taking them: a page at an offset, or all of them in steps.

use std::collections::VecDeque;

use super::LocalClient;
use crate::{
    catalog::QueueEntry,
    mail::{Extent, Found, Listed, MessageCall, MessageId, MessageReply, QueueCall, Reply, Subset},
    model::{Error, FeatureLevel},
};

/// Goes through the messages that a queue had when the scan began, in the order of delivery.
///
/// The queue keeps nothing between the steps, so a scan goes on at a new leader and can be dropped at any time. It gives
/// each message that stays in its subset exactly once.
pub struct Scan {
    client: LocalClient,
    queue: QueueEntry,
    with_bodies: bool,
    unread: VecDeque<(Subset, Extent)>,
}

impl Scan {
    pub async fn begin(
        mut client: LocalClient,
        queue: &QueueEntry,
        subsets: &[Subset],
        with_bodies: bool,
    ) -> Result<Self, Error> {
        let mut unread = VecDeque::new();
        for &subset in subsets {
            let MessageReply::Surveyed(extents) = client.ask(queue, MessageCall::Survey(subset)).await? else {
                unreachable!("a survey has one kind of answer")
            };
            unread.extend(extents.into_iter().map(|extent| (subset, extent)));
        }
        Ok(Self { client, queue: queue.clone(), with_bodies, unread })
    }

    /// Gives the next few messages, which may be none. `None` means that the scan has ended.
    pub async fn next(&mut self) -> Result<Option<(Subset, Vec<Listed>)>, Error> {
        let Some((subset, extent)) = self.unread.pop_front() else { return Ok(None) };
        let read = MessageCall::Read { subset, extent, with_bodies: self.with_bodies };
        let MessageReply::Read { messages, next } = self.client.ask(&self.queue, read).await? else {
            unreachable!("a read has one kind of answer")
        };
        if next < extent.end {
            self.unread.push_front((subset, Extent { from: next, ..extent }));
        }
        Ok(Some((subset, messages)))
    }
}

impl LocalClient {
    /// Fails unless the cluster's feature level allows the call.
    pub async fn ask(&mut self, queue: &QueueEntry, call: MessageCall) -> Result<MessageReply, Error> {
        self.operator.check_feature_level(&self.operator.handles.catalog(), FeatureLevel::SAFE_DEFAULTS)?;
        let Reply::Message(reply) = self.call(queue, QueueCall::Message(call)).await? else {
            unreachable!("a call about messages has one kind of answer")
        };
        Ok(*reply)
    }

    /// Works like [`browse`](Self::browse), and gives each message's id if the cluster's feature level allows that.
    pub async fn browse_with_ids(
        &mut self,
        queue: &QueueEntry,
        subset: Subset,
        skip: u64,
        count: u32,
    ) -> Result<(Vec<(Found, Option<MessageId>)>, u64), Error> {
        if self.operator.handles.catalog().feature_level() < FeatureLevel::SAFE_DEFAULTS {
            let (messages, total) = self.browse(queue, subset, skip, count).await?;
            return Ok((messages.into_iter().map(|found| (found, None)).collect(), total));
        }
        let browse = MessageCall::Browse { subset, skip, count };
        let MessageReply::Browsed { messages, total } = self.ask(queue, browse).await? else {
            unreachable!("browsing has one kind of answer")
        };
        Ok((messages.iter().map(|listed| (listed.to_found(), Some(listed.id(queue.address)))).collect(), total))
    }
}
