//! What the nodes use of the limits that are set.

use std::collections::BTreeMap;

use super::{Operator, peer_rpc::RpcRequest};
use crate::{
    catalog::{LimitKey, LimitUse},
    model::FeatureLevel,
};

impl Operator {
    /// Adds up the nodes that respond. A node of the first release cannot be asked.
    pub(in crate::admin) async fn limit_use(&self) -> BTreeMap<LimitKey, LimitUse> {
        let own = self.handles.catalog().own_node();
        let can_answer = |id: &_| *id != own && self.supported_level(*id) >= Some(FeatureLevel::SAFE_DEFAULTS);
        let nodes = Vec::from_iter(self.members().into_iter().filter(can_answer));
        let rpc = self.send_requests(nodes.into_iter().map(|id| (id, RpcRequest::LimitUse)));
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
