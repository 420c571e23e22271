//! Gathers the recent audit records of all nodes.

use std::sync::Arc;

use super::{Operator, peer_rpc::RpcRequest};
use crate::{admin::audit::AuditRecord, model::NodeId};

impl Operator {
    /// Lists the records, the newest first. A node that does not answer, or runs the first release, is left out.
    pub(in crate::admin) async fn recent_events(&self) -> Vec<(NodeId, Arc<AuditRecord>)> {
        let rpc = self.broadcast_request(&RpcRequest::Events);
        let mut by_node = rpc.responses::<Vec<Arc<AuditRecord>>>().await;
        by_node.push((self.handles.catalog().own_node(), self.handles.audit().recent()));
        by_node.sort_by_key(|(node, _)| *node);
        let mut all = Vec::new();
        for (node, records) in by_node {
            all.extend(records.into_iter().map(|record| (node, record)));
        }
        // The sort is stable, so a node's records of one millisecond keep their order.
        all.sort_by_key(|(_, record)| record.time);
        all.reverse();
        all
    }
}
