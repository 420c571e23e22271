//! Sums up a queue's dead letters by why and where they last died.

use std::{cmp::Reverse, collections::BTreeMap};

use serde_json::json;

use super::{
    ApiResult, Call,
    call::{found, off_thread},
    messages::check_still_readable,
};
use crate::{
    admin::operator::Scan,
    amqp::{ShortStr, Value},
    catalog::Action,
    mail::Subset,
    model::MessageView,
};

const GROUPS_MAX: usize = 1000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Death {
    pub(super) queue: String,
    pub(super) reason: String,
}

#[derive(Default)]
struct Summary {
    messages: u64,
    dead_letters: u64,
    groups: BTreeMap<Death, u64>,
}

pub(super) async fn summarize(call: Call) -> ApiResult {
    let queue = call.queue_for(Action::Read)?;
    let mut scan = Scan::begin(call.operator.client(), queue, &[Subset::Ready, Subset::Parked], false).await?;
    let mut summary = Summary::default();
    while let Some((_, messages)) = scan.next().await? {
        summary = off_thread(move || {
            for listed in messages {
                summary.add(listed.message.view());
            }
            summary
        })
        .await;
    }
    check_still_readable(&call)?;
    let mut groups = Vec::from_iter(summary.groups);
    groups.sort_by_key(|(_, count)| Reverse(*count));
    let row = |(Death { queue, reason }, count)| json!({ "queue": queue, "reason": reason, "messages": count });
    let groups: Vec<_> = groups.into_iter().map(row).collect();
    found(json!({ "messages": summary.messages, "dead_letters": summary.dead_letters, "groups": groups }))
}

impl Death {
    /// It goes by the `x-death` header, so it also knows the dead letters that a client has copied from another broker.
    pub(super) fn last_of(message: MessageView<'_>) -> Option<Self> {
        let Value::Array(deaths) = message.properties().headers?.get("x-death")? else { return None };
        let Value::Table(death) = deaths.iter().next()? else { return None };
        let name = |field| Some(ShortStr::new(death.get(field)?.as_text()?)?.to_string());
        Some(Self { queue: name("queue")?, reason: name("reason")? })
    }
}

impl Summary {
    fn add(&mut self, message: MessageView<'_>) {
        self.messages += 1;
        let Some(death) = Death::last_of(message) else { return };
        self.dead_letters += 1;
        if self.groups.len() < GROUPS_MAX || self.groups.contains_key(&death) {
            *self.groups.entry(death).or_default() += 1;
        }
    }
}
