//! What a file says about itself, which is enough to tell that somebody has chosen the wrong file or target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::file::List;
use crate::amqp::ShortStr;

const VHOSTS_NAMED_MAX: usize = 10;

pub struct Outline {
    /// An export of an empty vhost has lists too, so they count even if they are empty.
    has_lists: bool,
    /// The vhosts that the file defines or has entries for. An export of one vhost names none.
    pub vhosts: BTreeSet<String>,
    /// The vhosts whose entries an import into one vhost would take.
    vhosts_with_contents: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Entry {
    vhost: Option<String>,
    name: Option<String>,
}

impl Outline {
    /// Passes over lists and entries that are malformed, because the dry run reports those.
    pub fn read(text: &str) -> anyhow::Result<Self> {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
        let has_lists = fields.contains_key("limits") || List::ALL.iter().any(|list| fields.contains_key(list.name()));
        let mut outline = Self { has_lists, vhosts: BTreeSet::new(), vhosts_with_contents: BTreeSet::new() };
        for list in List::ALL {
            let entries = fields.get(list.name()).and_then(|it| serde_json::from_str::<Vec<&RawValue>>(it.get()).ok());
            for entry in entries.into_iter().flatten().filter_map(|it| serde_json::from_str::<Entry>(it.get()).ok()) {
                if !list.is_global() {
                    outline.vhosts_with_contents.extend(entry.vhost.clone());
                }
                outline.vhosts.extend(if list == List::Vhosts { entry.name } else { entry.vhost });
            }
        }
        Ok(outline)
    }

    pub fn check_has_definitions(&self) -> anyhow::Result<()> {
        ensure!(
            self.has_lists,
            "the file has no definitions: it has none of the lists {}",
            List::ALL.map(|list| format!("\"{}\"", list.name())).join(", ")
        );
        Ok(())
    }

    /// Queues of the same name in different vhosts would become one queue, and each vhost's policies would reach all.
    pub fn check_fits_one_vhost(&self) -> anyhow::Result<()> {
        let vhosts = &self.vhosts_with_contents;
        let names = vhosts.iter().take(VHOSTS_NAMED_MAX).map(|name| format!("'{}'", ShortStr::truncated(name)));
        ensure!(
            vhosts.len() <= 1,
            "the file has the contents of {} vhosts ({}{}), which an import into one vhost would merge; \
             import it into the whole broker, or export only the vhost that you want",
            vhosts.len(),
            Vec::from_iter(names).join(", "),
            if vhosts.len() > VHOSTS_NAMED_MAX { ", …" } else { "" }
        );
        Ok(())
    }
}
