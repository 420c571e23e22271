//! Makes the operator's publishes and moves wait for the node's lease, as a client's do.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::Operator;
use crate::{
    catalog::{Catalog, LEASE_WAIT_MAX, NO_LEASE},
    model::{Error, ErrorKind},
};

const RECHECK_PERIOD: Duration = Duration::from_millis(50);

impl Operator {
    pub(in crate::admin) fn has_lease(&self, catalog: &Catalog) -> bool {
        catalog.has_lease(self.handles.boot_time())
    }

    /// Gives a catalog that has every change which was answered before the call.
    pub(in crate::admin) async fn leased_catalog(&self) -> Result<Arc<Catalog>, Error> {
        let deadline = Instant::now() + LEASE_WAIT_MAX;
        loop {
            let catalog = self.handles.catalog();
            if self.has_lease(&catalog) {
                return Ok(catalog);
            }
            if Instant::now() >= deadline {
                return Err(ErrorKind::Unavailable.because(NO_LEASE));
            }
            sleep(RECHECK_PERIOD).await;
        }
    }
}
