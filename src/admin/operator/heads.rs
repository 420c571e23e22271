//! Completes reports with the timestamps of first messages that are only on disk.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Operator, QueueStatus};
use crate::{
    mail::{MessageCall, MessageReply},
    queue::HeadTimestamp,
};

/// A queue remembers what it has loaded, so the next request goes on with other queues.
const LOADS_MAX: usize = 256;
const LOAD_TIME_MAX: Duration = Duration::from_secs(3);

impl Operator {
    pub(in crate::admin) async fn load_heads(self: &Arc<Self>, queues: &mut [QueueStatus]) {
        let on_disk = queues.iter_mut().filter_map(|QueueStatus { entry, report, .. }| {
            let head = &mut report.activity.as_mut()?.head_timestamp;
            (*head == HeadTimestamp::OnDisk).then_some((&*entry, head))
        });
        let mut loads = Vec::new();
        for (queue, head) in on_disk.take(LOADS_MAX) {
            loads.push(async move {
                if let Ok(MessageReply::HeadTimestamp(timestamp)) =
                    self.client().ask(queue, MessageCall::ReadHead).await
                {
                    *head = HeadTimestamp::Known(timestamp);
                }
            });
        }
        // A slow disk must not hold back the other figures.
        timeout(LOAD_TIME_MAX, join_all(loads)).await.ok();
    }
}
