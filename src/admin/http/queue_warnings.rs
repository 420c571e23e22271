//! Words what an operator should know about a queue.

use crate::{
    admin::operator::QueueStatus,
    catalog::{Catalog, QueueEntry, QueueSettings},
    queue::WorkReport,
};

pub(super) fn of(
    QueueStatus { entry: QueueEntry { spec, rules, .. }, report, .. }: &QueueStatus,
    catalog: &Catalog,
) -> Vec<String> {
    let typo = |(typed, likely)| format!("the argument '{typed}' has no effect; did you mean '{likely}'?");
    let mut warnings: Vec<_> = spec.likely_typos().map(typo).collect();
    if let Some(exchange) = &rules.settings.dead_letter_exchange
        && catalog.vhost(&spec.vhost).is_ok_and(|vhost| !vhost.has_exchange(exchange))
    {
        let fate = if rules.settings.dead_letters_at_least_once { "wait for it" } else { "are dropped" };
        warnings.push(format!("the dead-letter exchange '{exchange}' does not exist, so dead letters {fate}"));
    }
    if report.undelivered.is_disk_low && report.undelivered.dead_letters > 0 {
        let count = report.undelivered.dead_letters;
        warnings.push(format!("{count} dead letters wait for disk space; a purge or a deletion would drop them"));
    }
    if report.undelivered.parked > 0 {
        warnings
            .push("messages are parked, as they have passed the default delivery limit; redrive or purge them".into());
    }
    warnings.extend(of_work(&rules.settings, &report.work));
    warnings
}

fn of_work(settings: &QueueSettings, work: &WorkReport) -> Vec<String> {
    let mut warnings = Vec::new();
    if work.ignored_delays > 0 {
        warnings.push(format!(
            "x-deliver-at or x-deliver-after was ignored in {} of its messages, as it was no time or over ten years away",
            work.ignored_delays
        ));
    }
    if settings.group_by.is_some() && settings.groups().is_none() {
        warnings.push("'group-by' has no effect, as the queue has x-max-priority".into());
    }
    if work.are_groups_full {
        let cause = match work.blocked_groups.first() {
            Some((group, count)) => format!("the group '{group}' blocks the most messages ({count})"),
            None => "too many are unacknowledged or wait for a retry".into(),
        };
        warnings
            .push(format!("ordered groups are at their bound, so dispatch waits for a message to be settled; {cause}"));
    }
    if work.are_keys_full && settings.dedup_window.is_some() {
        warnings.push(
            "de-duplication keys have used up their share of memory, so publishes with new keys are refused; shorten \
             the window or raise --memory-limit"
                .into(),
        );
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_group_is_named_only_at_the_bound() {
        let blocked_groups = vec![("stuck".into(), 2_000_000), ("busy".into(), 7)];
        let mut work = WorkReport { blocked_groups, ..WorkReport::default() };
        assert!(of_work(&QueueSettings::default(), &work).is_empty());
        work.are_groups_full = true;
        let warnings = of_work(&QueueSettings::default(), &work);
        assert!(matches!(&warnings[..], [only] if only.contains("'stuck' blocks the most messages (2000000)")));
    }
}
