//! De-duplication: a queue takes no publish whose key it has taken within the window.

mod key_set;
mod keys;

use std::{borrow::Cow, time::Duration};

use xxhash_rust::xxh3::xxh3_128;

pub(super) use self::{
    key_set::HashedKey,
    keys::{KeyKind, Keys},
};
use super::{Context, messages::Messages, role::Role};
use crate::{
    catalog::QueueSettings,
    mail::ConfirmTo,
    model::{Flags, MessageCow, MessageView, Timestamp},
    store::{LogId, Operation},
};

pub(super) enum Verdict {
    New,
    Duplicate,
    /// The key is new, and keys have used up their share of memory.
    NoRoom,
}

/// `None` means that the queue does not de-duplicate this message. Otherwise [`check`] will be quicker a little later.
///
/// The key is the same on every node and in every release. A client that could forge a collision could as well send the
/// other's value.
#[inline]
pub(super) fn key_of(
    message: MessageView<'_>,
    messages: &mut Messages,
    settings: &QueueSettings,
    context: &Context<'_>,
) -> Option<HashedKey> {
    let is_publish = !message.flags().intersects(Flags::DEAD_LETTERED | Flags::MOVED);
    if settings.dedup_window.is_none() || !is_publish || !messages.may_have_internal_logs(context) {
        return None;
    }
    let value = match &settings.dedup_header {
        Some(name) => message.header_as_key(name)?,
        None => Cow::Borrowed(message.id()?),
    };
    let key = *xxh3_128(&value).to_le_bytes().first_chunk()?;
    Some(messages.keys.get_or_insert_default().hash(key))
}

#[inline]
pub(super) fn check(
    key: HashedKey,
    message: MessageView<'_>,
    confirm_to: ConfirmTo,
    messages: &Messages,
    settings: &QueueSettings,
    context: &mut Context<'_>,
) -> Verdict {
    let (mut taken, queue) = (context.store.dedup_keys, messages.levels.queue());
    if let Some(keys) = &messages.keys {
        let cutoff = context.now.before(settings.dedup_window.unwrap_or_default());
        if keys.contains(key, KeyKind::Stored, cutoff) {
            if !queue.stores(message.is_persistent()) {
                context.store.unsynced.note_duplicate();
            }
            return Verdict::Duplicate;
        }
        // A confirm of a persistent message must not rest on an original that a restart would lose.
        let outlasts_original = message.is_persistent() && messages.levels.may_lose_only_transient();
        if !outlasts_original && keys.contains(key, KeyKind::Transient, cutoff) {
            return Verdict::Duplicate;
        }
        taken += keys.pending();
    }
    if taken >= context.store.limits.dedup_keys_max() && confirm_to != ConfirmTo::Forced {
        return Verdict::NoRoom;
    }
    Verdict::New
}

/// Commits the keys that are new, and gives up those that have expired. Returns when to call it again.
///
/// It must run before a leader's proposals become an entry, so that a key shares that entry with its message.
pub(super) fn commit_keys(messages: &mut Messages, settings: &QueueSettings, context: &mut Context<'_>) -> Timestamp {
    if matches!(messages.role(), Role::Follower) {
        return Timestamp::NEVER;
    }
    let window = settings.dedup_window.unwrap_or(Duration::ZERO);
    if let Some(positions) = messages.keys.as_mut().and_then(|keys| keys.take_expired(window, context.now)) {
        messages.commit(Operation::Settle(positions), context);
    }
    for kind in [KeyKind::Transient, KeyKind::Stored] {
        let list = messages.keys.as_mut().and_then(|keys| keys.take_list(kind, window, context.now, context.store));
        if let Some((list, at)) = list {
            messages.append_after_records(LogId::KEYS, MessageCow::Owned(list), at, context);
        }
    }
    messages.keys.as_ref().map_or(Timestamp::NEVER, |keys| keys.next_expiry(window))
}
