//! Gathers a node's counts of logins.

use serde::{Deserialize, Serialize};

use super::{Operator, peer_rpc::RpcRequest};
use crate::{
    model::{Error, ErrorKind, LoginCounts, NodeId},
    protocol::amqp091::Traffic,
};

#[derive(Default, Serialize, Deserialize)]
pub struct NodeLogins {
    amqp: LoginCounts,
    http: LoginCounts,
}

impl NodeLogins {
    /// The protocols have RabbitMQ's names.
    pub fn by_protocol(&self) -> [(&'static str, LoginCounts); 2] {
        [("amqp091", self.amqp), ("http", self.http)]
    }
}

impl Operator {
    /// With `reset`, the node then counts from zero again.
    pub(in crate::admin) async fn logins(&self, node: NodeId, reset: bool) -> Result<NodeLogins, Error> {
        if node == self.handles.catalog().own_node() {
            return Ok(self.own_logins(reset).await);
        }
        let rpc = self.send_requests([(node, RpcRequest::Logins { reset })]);
        let (_, logins) = rpc.responses().await.pop().ok_or_else(|| {
            let name = self.name_of(node);
            ErrorKind::Unavailable.because(format_args!("node {name} does not answer, or is not upgraded yet"))
        })?;
        Ok(logins)
    }

    pub(in crate::admin) async fn own_logins(&self, reset: bool) -> NodeLogins {
        let read =
            move |traffic: &mut Traffic| if reset { std::mem::take(&mut traffic.logins) } else { traffic.logins };
        let mut logins = NodeLogins { http: read(&mut self.traffic()), ..NodeLogins::default() };
        for shard in self.shards() {
            logins.amqp += self.run_on_shard(shard, move |shard| read(shard.traffic_mut())).await;
        }
        logins
    }
}
