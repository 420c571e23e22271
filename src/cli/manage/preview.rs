//! Describes what the broker says that a change to a policy or an exchange would affect.

use serde_json::Value as Json;

use super::output::{count, items, number, text};

pub(super) fn policy(preview: &Json) -> String {
    let mut lines = Vec::new();
    for (field, start, other) in [
        ("applies", "would apply to", "in place of"),
        ("outranked", "would be outranked on", "by"),
        ("released", "would no longer apply to", "which gets"),
    ] {
        let list = &preview[field];
        if field != "applies" && list["count"] == 0 {
            continue;
        }
        let (queues, exchanges) =
            (count(number(&list["queues"]), "queue"), count(number(&list["exchanges"]), "exchange"));
        lines.push(format!("{start} {queues} and {exchanges}"));
        for item in items(&list["items"]) {
            let policy =
                item["other_policy"].is_string().then(|| format!(", {other} policy {}", text(&item["other_policy"])));
            lines.push(format!("  {} {}{}", text(&item["type"]), text(&item["name"]), policy.unwrap_or_default()));
        }
    }
    let about = |item: &Json| if item["is_estimate"] == true { "about " } else { "" };
    let over_limit = count(number(&preview["messages_over_limit"]), "message");
    lines.push(format!("would remove {}{over_limit} at once", about(preview)));
    for loss in items(&preview["losses"]["items"]) {
        let name = text(&loss["name"]);
        if let over_limit @ 1.. = number(&loss["over_limit"]) {
            let fate = if loss["is_dead_lettered"] == true { "dead-lettered" } else { "dropped" };
            lines.push(format!("  queue {name}: {}{} {fate}", about(loss), count(over_limit, "message")));
        }
        if let expiring @ 1.. = number(&loss["expiring"]) {
            lines.push(format!("  queue {name}: deleted with {} if it stays unused", count(expiring, "message")));
        }
    }
    if preview["unreachable"]["count"] != 0 {
        lines.push(format!("not counted, because out of reach: {}", names(&preview["unreachable"])));
    }
    lines.extend(items(&preview["warnings"]).iter().map(|warning| format!("warning: {}", text(warning))));
    lines.join("\n") + "\n"
}

/// Gives a warning for each thing that deleting an exchange breaks besides its own bindings.
pub(super) fn exchange_warnings(removal: &Json) -> Vec<String> {
    let lists = [
        ("auto_deleted", "these auto-delete exchanges go with it"),
        ("dead_letter_exchange_of", "it is the dead-letter exchange of these queues"),
        ("alternate_exchange_of", "it is the alternate exchange of these exchanges"),
    ];
    let present = lists.into_iter().filter(|(field, _)| number(&removal[field]["count"]) > 0);
    present.map(|(field, start)| format!("warning: {start}: {}", names(&removal[field]))).collect()
}

fn names(list: &Json) -> String {
    match number(&list["count"]).saturating_sub(items(&list["items"]).len() as u64) {
        0 => text(&list["items"]),
        rest => format!("{} and {rest} more", text(&list["items"])),
    }
}
