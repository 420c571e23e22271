//! What the nodes use of the limits that are set.

use std::collections::BTreeMap;

use super::{Operator, peer_rpc::RpcRequest};
use crate::catalog::{LimitKey, LimitUse};

impl Operator {
    /// Adds up the nodes that respond. A node of the first release cannot be asked.
    pub(in crate::admin) async fn limit_use(&self) -> BTreeMap<LimitKey, LimitUse> {
        let rpc = self.broadcast_request(&RpcRequest::LimitUse);
        let mut sums = self.own_limit_use();
        for (_, parts) in rpc.responses::<BTreeMap<LimitKey, LimitUse>>().await {
            for (key, part) in parts {
                let sum = sums.entry(key).or_default();
                sum.used += part.used;
                sum.waiting += part.waiting;
                sum.is_slowing |= part.is_slowing;
            }
        }
        sums
    }

    pub(in crate::admin) fn own_limit_use(&self) -> BTreeMap<LimitKey, LimitUse> {
        let (catalog, now) = (self.handles.catalog(), self.handles.now());
        catalog.limits_set().map(|(key, _)| (key.clone(), catalog.own_use_of(key, now))).collect()
    }
}
