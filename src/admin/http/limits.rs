//! The limits with their present use, and the quotas as they apply to a publish over HTTP.

use std::{collections::BTreeMap, time::Duration};

use axum::http::StatusCode;
use serde_json::json;

use super::{ApiError, ApiResult, Call, auth::Role};
use crate::{
    catalog::{Amount, Catalog, Limit, LimitKey, LimitUse, Quota, Waiter},
    model::Timestamp,
};

/// A request that waits holds its body and one of the port's connections, which all tenants share. So it waits only
/// this long, and only this many wait for one quota.
const WAIT_MAX: Duration = Duration::from_secs(10);
const WAITERS_MAX: u64 = 128;

/// A limit that is set, and what is used of it.
pub(super) struct LimitStatus<'a> {
    pub(super) key: &'a LimitKey,
    /// A negative value limits nothing.
    pub(super) value: i64,
    /// A quota that limits nothing is not measured.
    pub(super) used: Option<u64>,
    pub(super) waiting: u64,
    pub(super) state: &'static str,
}

pub(super) fn statuses<'a>(catalog: &'a Catalog, uses: &BTreeMap<LimitKey, LimitUse>) -> Vec<LimitStatus<'a>> {
    let status = |(key, value): (&'a LimitKey, i64)| {
        let (limit, of) = key;
        let LimitUse { used, waiting, is_slowing } = uses.get(key).copied().unwrap_or_default();
        let used = match limit {
            Limit::VhostQueues => catalog.vhost(of).map_or(0, |vhost| vhost.queue_count() as u64),
            _ => used,
        };
        let state = match u64::try_from(value) {
            Err(_) => "unlimited",
            Ok(_) if catalog.is_blocking(key) => "blocked",
            Ok(_) if is_slowing => "slowed",
            Ok(max) if !limit.is_quota() && used >= max => "reached",
            Ok(_) => "ok",
        };
        LimitStatus { key, value, used: (value >= 0 || !limit.is_quota()).then_some(used), waiting, state }
    };
    let mut statuses: Vec<_> = catalog.limits_set().map(status).collect();
    statuses.sort_by_key(|status| (&status.key.1, status.key.0));
    statuses
}

/// A user without the `monitoring` tag sees its own limits, and those of its vhosts.
pub(super) async fn list(call: Call) -> ApiResult {
    let is_visible = |LimitStatus { key: (limit, of), .. }: &LimitStatus<'_>| match limit.holder() {
        _ if call.has_role(Role::Monitoring) => true,
        "vhost" => call.catalog.vhost(of).is_ok_and(|vhost| call.may_see(vhost)),
        _ => *of == call.user.name,
    };
    let row = |LimitStatus { key: (limit, of), value, used, waiting, state }: LimitStatus<'_>| {
        json!({
            "scope": limit.holder(),
            "name": of.to_string(),
            "limit": limit.name(),
            "value": value,
            "used": used,
            "waiting": waiting,
            "state": state,
        })
    };
    let uses = call.operator.limit_use().await;
    call.list(statuses(&call.catalog, &uses).into_iter().filter(is_visible).map(row).collect()).await
}

impl Call {
    /// Counts one message of `size` bytes against the quotas of the path's vhost and of the user, and waits for its
    /// turn. Check the permissions before this, so that a refused user is not charged, and again after it.
    pub(super) async fn await_quotas(&mut self, size: usize) -> Result<(), ApiError> {
        let quotas = self.catalog.quotas_of(&self.vhost()?.name, &self.user.name);
        if quotas.is_empty() {
            return Ok(());
        }
        let deadline = self.operator.handles.now() + WAIT_MAX;
        loop {
            if let Some(quota) = quotas.blocking() {
                let reason = format_args!("publishers are blocked: {quota}");
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", reason));
            }
            let Some((quota, time)) = quotas.awaiting_measurement(0, self.operator.handles.now()) else { break };
            let _waiter = self.join_waiters(quota, time, deadline)?;
            self.sleep_until(time).await;
        }
        let now = self.operator.handles.now();
        // A request is refused before it is charged, so that refusals do not slow the others.
        let slowest = quotas.slowest().filter(|(_, time)| *time > now);
        let waiter = slowest.map(|(quota, time)| self.join_waiters(quota, time, deadline)).transpose()?;
        let turn = quotas.charge(Amount { messages: 1, bytes: size as u64 }, &self.catalog, now);
        if self.catalog.cluster_usage().has_news() {
            // A shard tells the other nodes of the charge, and it may be asleep.
            self.operator.run_on_shard(0, |_| ()).await;
        }
        if let Some((_, time)) = turn {
            self.sleep_until(time).await;
        }
        drop(waiter);
        *self = self.renewed()?;
        Ok(())
    }

    fn join_waiters(&self, quota: &Quota, until: Timestamp, deadline: Timestamp) -> Result<Waiter, ApiError> {
        let waiter = quota.add_waiter(self.operator.handles.now());
        if until > deadline || waiter.count() > WAITERS_MAX {
            let reason = format_args!("the message was not published, so send it again later: {quota}");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_requests", reason));
        }
        Ok(waiter)
    }

    async fn sleep_until(&self, time: Timestamp) {
        tokio::time::sleep(time.since(self.operator.handles.now())).await;
    }
}
