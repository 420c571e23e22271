//! Tells a user of any tag whether this node's answers cover the whole cluster.

use serde_json::json;

use super::{ApiResult, Call, call::found};

/// This asks no other node, so that it answers at once even when they are stuck.
pub(super) async fn show(call: Call) -> ApiResult {
    let has_majority = call.catalog.cluster.as_ref().is_none_or(|cluster| call.operator.has_majority(cluster));
    found(json!({ "unreachable_nodes": unreachable_nodes(&call), "has_majority": has_majority }))
}

/// Names the members whose queues, connections and traffic are missing from the figures.
pub(super) fn unreachable_nodes(call: &Call) -> Vec<String> {
    let silent = call.operator.members().into_iter().filter(|node| !call.operator.gets_answers_from(*node));
    silent.map(|node| call.operator.name_of(node)).collect()
}
