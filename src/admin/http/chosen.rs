//! Downloads, deletes, moves or redrives the messages that a request names by their ids.

use std::collections::HashSet;

use axum::{
    http::{StatusCode, header},
    response::IntoResponse,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    call::{done, found},
    messages::{check_still_readable, run_uncancelled},
    moves::{source_of_move, target_of_move},
};
use crate::{
    admin::{
        json,
        operator::{ChosenMover, Destination, LocalClient, Skipped},
    },
    catalog::{Action, QueueEntry},
    mail::{MessageCall, MessageId, MessageReply, Unavailable},
    model::{Body, Error},
};

const IDS_MAX: usize = 1000;

/// What a request does with each message.
enum Work {
    Delete(LocalClient),
    Move(ChosenMover),
}

pub(super) async fn download(call: Call) -> ApiResult {
    let (queue, id) = (call.queue_for(Action::Read)?, id_in_path(&call)?);
    let message = match call.operator.client().ask(queue, MessageCall::Show(id)).await? {
        MessageReply::Shown(message) => message,
        reply => return Err(refusal(id, &Skipped::of(&reply))),
    };
    check_still_readable(&call)?;
    let body = match message.view().parts().body {
        Body::Copied(body) => Bytes::copy_from_slice(body),
        Body::Shared(body) => body.clone(),
    };
    // The publisher's own content type could make a browser run the body.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"message-{id}.bin\"")),
    ];
    Ok((headers, body).into_response())
}

pub(super) async fn delete_one(call: Call) -> ApiResult {
    let (queue, id) = (call.queue_for(Action::Read)?, id_in_path(&call)?);
    match Work::Delete(call.operator.client()).apply(queue, id).await? {
        Ok(()) => done(),
        Err(skipped) => Err(refusal(id, &skipped)),
    }
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let queue = call.queue_for(Action::Read)?.clone();
    let work = Work::Delete(call.operator.client());
    apply_to_all(call, queue, work).await
}

pub(super) async fn move_to_queue(mut call: Call) -> ApiResult {
    call.await_lease().await?;
    let source = source_of_move(&call)?;
    let target = Destination::Queue(target_of_move(&call, &source)?);
    let work = Work::Move(ChosenMover::new(call.operator.client(), target));
    apply_to_all(call, source, work).await
}

pub(super) async fn redrive(mut call: Call) -> ApiResult {
    call.await_lease().await?;
    let source = source_of_move(&call)?;
    let work = Work::Move(ChosenMover::new(call.operator.client(), Destination::WhereItDied));
    apply_to_all(call, source, work).await
}

/// An error fails the request only while it has changed nothing. Later, the answer has to say what was done.
async fn apply_to_all(call: Call, queue: QueueEntry, mut work: Work) -> ApiResult {
    let ids = ids_in_body(&call)?;
    let answer = run_uncancelled(move |answer| async move {
        let (mut count, mut skipped, mut obstacle) = (0, Vec::new(), None);
        for id in ids.into_iter().take_while(|_| !answer.is_closed()) {
            if obstacle.is_none() && !work.is_still_allowed(&call) {
                obstacle = Some(Skipped::Failed("the user has lost the permission for this".into()));
            }
            if let Some(obstacle) = &obstacle {
                skipped.push(describe(id, obstacle));
                continue;
            }
            match work.apply(&queue, id).await {
                Ok(Ok(())) => count += 1,
                Ok(Err(cause)) => skipped.push(describe(id, &cause)),
                Err(error) if count == 0 => return drop(answer.send(Err(error.into()))),
                Err(error) => skipped.push(describe(id, obstacle.insert(Skipped::Failed(error.detail().into())))),
            }
        }
        let verb = if matches!(work, Work::Delete(_)) { "deleted" } else { "moved" };
        answer.send(Ok(json!({ verb: count, "skipped": skipped }))).ok();
    });
    found(answer.await?)
}

impl Work {
    async fn apply(&mut self, queue: &QueueEntry, id: MessageId) -> Result<Result<(), Skipped>, Error> {
        match self {
            Self::Delete(client) => Ok(match client.ask(queue, MessageCall::Delete(id)).await? {
                MessageReply::Deleted => Ok(()),
                reply => Err(Skipped::of(&reply)),
            }),
            Self::Move(mover) => mover.move_one(queue, id).await,
        }
    }

    fn is_still_allowed(&self, call: &Call) -> bool {
        let allowed = match self {
            Self::Delete(_) => check_still_readable(call),
            Self::Move(_) => call.renewed().and_then(|call| source_of_move(&call)).map(drop),
        };
        !allowed.is_err_and(|error| error.status == StatusCode::UNAUTHORIZED)
    }
}

fn id_in_path(call: &Call) -> Result<MessageId, ApiError> {
    parse_id(call.part("id").unwrap_or_default())
}

/// An id that is given twice counts once.
fn ids_in_body(call: &Call) -> Result<Vec<MessageId>, ApiError> {
    #[derive(Deserialize)]
    struct Request {
        ids: Vec<String>,
    }
    let Request { ids } = json::read(call.fields()?)?;
    if ids.len() > IDS_MAX {
        return Err(ApiError::bad_request(format_args!("there are {} ids, but the most is {IDS_MAX}", ids.len())));
    }
    let mut ids = ids.iter().map(|text| parse_id(text)).collect::<Result<Vec<_>, _>>()?;
    let mut seen = HashSet::new();
    ids.retain(|id| seen.insert(*id));
    Ok(ids)
}

fn parse_id(text: &str) -> Result<MessageId, ApiError> {
    text.trim().parse().map_err(|()| {
        ApiError::bad_request(format_args!(
            "'{text}' is not the id of a message; browsing and searching give each message's id, which is not its \
             message_id property"
        ))
    })
}

fn describe(id: MessageId, skipped: &Skipped) -> Json {
    let (cause, reason) = explain(skipped);
    json!({ "id": id.to_string(), "cause": cause, "reason": reason })
}

fn refusal(id: MessageId, skipped: &Skipped) -> ApiError {
    let (status, error) = match skipped {
        Skipped::Unavailable(Unavailable::Gone) => (StatusCode::NOT_FOUND, "not_found"),
        _ => (StatusCode::CONFLICT, "conflict"),
    };
    ApiError::new(status, error, format_args!("message {id}: {}", explain(skipped).1))
}

/// Gives a word for programs, and a sentence for people.
fn explain(skipped: &Skipped) -> (&'static str, &str) {
    match skipped {
        Skipped::Unavailable(Unavailable::Gone) => ("gone", "it is no longer in the queue"),
        Skipped::Unavailable(Unavailable::Unacked) => {
            ("unacked", "a consumer has it and has not acknowledged it, or it is on its way to another queue")
        }
        Skipped::Unavailable(Unavailable::Delayed) => ("delayed", "it waits for a retry, among the delayed messages"),
        Skipped::Refused(reason) => ("refused", reason),
        Skipped::Failed(reason) => ("failed", reason),
    }
}
