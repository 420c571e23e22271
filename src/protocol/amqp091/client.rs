//! Who has sent or received a message.

use serde::{Deserialize, Serialize};

use crate::model::Name;

/// Describes a client for the records that outlast its connection.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Client {
    /// The name under which the HTTP API lists the connection.
    pub connection: String,
    /// The `connection_name` among the client's properties.
    pub provided_name: Option<Name>,
    pub user: Name,
}
