//! Lists a queue's ready and parked messages, or those of them that match a filter.

use std::sync::Arc;

use serde_json::json;

use super::{ApiError, ApiResult, Call, call::off_thread, filter::Filter, messages::check_still_readable, page::Page};
use crate::{
    admin::operator::Scan,
    catalog::{Action, QueueEntry},
    mail::{Found, MessageId, Subset},
};

pub(super) async fn list(call: Call) -> ApiResult {
    let (page, subsets) = (Page::of(&call)?, subsets_of(&call)?);
    let queue = call.queue_for(Action::Read)?;
    match Filter::of(&call)? {
        Some(filter) => search(&call, queue, subsets, filter, page).await,
        None => browse(&call, queue, subsets, true, page).await,
    }
}

fn subsets_of(call: &Call) -> Result<&'static [Subset], ApiError> {
    Ok(match call.option("parked")? {
        None => &[Subset::Ready, Subset::Parked],
        Some(false) => &[Subset::Ready],
        Some(true) => &[Subset::Parked],
    })
}

/// Browses the `subsets` as one list.
pub(super) async fn browse(
    call: &Call,
    queue: &QueueEntry,
    subsets: &[Subset],
    shows_ids: bool,
    mut page: Page,
) -> ApiResult {
    let mut client = call.operator.client();
    let mut total = 0;
    for &subset in subsets {
        let mut skip = page.offset.saturating_sub(total);
        // The queue's answer ends at a size that counts whole bodies, so a page may take several.
        total += loop {
            let (messages, size) = client.browse_with_ids(queue, subset, skip, page.room()).await?;
            skip += messages.len() as u64;
            let is_last = messages.is_empty() || skip >= size;
            page = off_thread(move || {
                for (message, id) in messages {
                    add_row(&mut page, &message, subset, id.filter(|_| shows_ids));
                }
                page
            })
            .await;
            if is_last || page.room() == 0 {
                break size;
            }
        };
    }
    check_still_readable(call)?;
    page.answer(total).await
}

/// It reads the queue to its end even when the page is full, because each row says how many matches follow it.
async fn search(call: &Call, queue: &QueueEntry, subsets: &[Subset], filter: Filter, mut page: Page) -> ApiResult {
    let mut scan = Scan::begin(call.operator.client(), queue, subsets, true).await?;
    let (filter, address, mut total) = (Arc::new(filter), queue.address, 0);
    while let Some((subset, messages)) = scan.next().await? {
        let filter = filter.clone();
        (page, total) = off_thread(move || {
            for listed in messages {
                let message = listed.to_found();
                if filter.matches(message.message.view(), || listed.id(address)) {
                    total += 1;
                    if total > page.offset && page.room() > 0 {
                        add_row(&mut page, &message, subset, Some(listed.id(address)));
                    }
                }
            }
            (page, total)
        })
        .await;
    }
    check_still_readable(call)?;
    page.answer(total).await
}

fn add_row(page: &mut Page, message: &Found, subset: Subset, id: Option<MessageId>) {
    let Some(row) = page.add(message) else { return };
    if let Some(id) = id {
        row["id"] = json!(id.to_string());
    }
    if subset == Subset::Parked {
        row["parked"] = json!(true);
    }
}
