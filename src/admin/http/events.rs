//! Lists the recent events of the audit trail.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{
    ApiResult, Call,
    listing::{Row, field_of},
};
use crate::admin::audit::AuditRecord;

struct EventRow {
    /// The newest event has 0.
    position: usize,
    node: String,
    record: Arc<AuditRecord>,
}

/// The option `name` searches all of an event's text, because many events have no name.
pub(super) async fn list(mut call: Call) -> ApiResult {
    let search = call.take_option("name").map(|text| text.to_lowercase());
    let mut rows = Vec::new();
    for (position, (node, record)) in call.operator.recent_events().await.into_iter().enumerate() {
        if search.as_ref().is_none_or(|text| mentions(&record, text)) {
            rows.push(EventRow { position, node: call.operator.name_of(node), record });
        }
    }
    call.set_default_option("sort", "position");
    call.list(rows).await
}

fn mentions(record: &AuditRecord, lowercase: &str) -> bool {
    let peer = record.peer.map(|peer| peer.to_string());
    let optional = [&record.user, &peer, &record.vhost, &record.name].into_iter().flatten();
    optional.chain([&record.event, &record.details]).any(|text| text.to_lowercase().contains(lowercase))
}

impl Row for EventRow {
    fn json(&self) -> Json {
        let AuditRecord { time, event, user, peer, vhost, name, details } = &*self.record;
        json!({
            "timestamp": time.0,
            "node": self.node,
            "event": event,
            "user": user,
            "peer": peer,
            "vhost": vhost,
            "name": name,
            "details": details.parse::<Json>().ok(),
        })
    }

    fn field(&self, path: &str) -> Json {
        match path {
            "position" => self.position.into(),
            "vhost" => self.record.vhost.as_deref().into(),
            "name" => self.record.name.as_deref().into(),
            _ => field_of(&self.json(), path).clone(),
        }
    }
}
