//! The last few routing keys with which an exchange reached no queue.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Client;
use crate::{amqp::ShortStr, model::Timestamp};

const KEYS_MAX: usize = 10;

/// The latest key comes first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UnroutableKeys(VecDeque<UnroutableKey>);

#[derive(Clone, Serialize, Deserialize)]
pub struct UnroutableKey {
    pub key: Vec<u8>,
    /// The messages with this key since it entered the list.
    pub count: u64,
    /// This field and the next two are about the latest of those messages.
    pub last_at: Timestamp,
    pub client: Arc<Client>,
    pub is_returned: bool,
}

impl UnroutableKeys {
    pub fn add(&mut self, key: ShortStr<'_>, client: &Arc<Client>, is_returned: bool, now: Timestamp) {
        let (keys, key) = (&mut self.0, key.as_bytes());
        match keys.iter().position(|known| known.key == key) {
            Some(index) => keys.make_contiguous()[..=index].rotate_right(1),
            // The oldest entry is reused, so that a stream of distinct keys allocates nothing.
            None if keys.len() == KEYS_MAX => {
                keys.rotate_right(1);
                key.clone_into(&mut keys[0].key);
                keys[0].count = 0;
            }
            None => {
                let client = client.clone();
                keys.push_front(UnroutableKey { key: key.into(), count: 0, last_at: now, client, is_returned });
            }
        }
        let latest = &mut keys[0];
        latest.count += 1;
        latest.last_at = now;
        latest.is_returned = is_returned;
        if !Arc::ptr_eq(&latest.client, client) {
            latest.client = client.clone();
        }
    }

    /// Combines the lists of several shards or nodes.
    pub fn merge(lists: impl IntoIterator<Item = Self>) -> Self {
        let mut all: Vec<_> = lists.into_iter().flat_map(|list| list.0).collect();
        all.sort_by_key(|entry| Reverse(entry.last_at));
        let mut merged = VecDeque::<UnroutableKey>::new();
        for entry in all {
            if let Some(known) = merged.iter_mut().find(|known| known.key == entry.key) {
                known.count += entry.count;
            } else if merged.len() < KEYS_MAX {
                merged.push_back(entry);
            }
        }
        Self(merged)
    }

    /// Gives the list by a clock that is this many milliseconds ahead.
    #[must_use]
    pub fn shifted(mut self, milliseconds: i64) -> Self {
        for entry in &mut self.0 {
            entry.last_at = entry.last_at.shifted(milliseconds);
        }
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = &UnroutableKey> {
        self.0.iter()
    }
}
