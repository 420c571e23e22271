//! Lists, filters and sorts objects of every kind.

use anyhow::{Context as _, ensure};
use clap::{Args, Subcommand};
use serde_json::Value as Json;

use super::{
    Run,
    context::Context,
    output::{self, Column},
};

/// The subcommands for one kind of object, and how to list that kind.
pub(super) trait Listed {
    /// The name of both the command and the API route.
    const NOUN: &str;
    const COLUMNS: &[Column];

    /// Given `fields`, the API may omit all others, which makes a long list much cheaper.
    fn rows(context: &Context, fields: Option<&str>) -> anyhow::Result<Vec<Json>> {
        context.list(Self::NOUN, fields)
    }
}

#[derive(Args)]
pub(in crate::cli) struct Noun<V: Subcommand> {
    #[command(subcommand)]
    action: Option<Action<V>>,

    #[command(flatten)]
    listing: Listing,
}

#[derive(Subcommand)]
enum Action<V: Subcommand> {
    /// List them, as happens without a command
    List(Listing),
    #[command(flatten)]
    Verb(V),
}

#[derive(Args, Default, PartialEq)]
struct Listing {
    /// List only the rows that have this text in some column
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,

    /// Sort by the column with this heading; numbers go largest first
    #[arg(long, value_name = "COLUMN")]
    sort: Option<String>,
}

impl<V: Subcommand + Listed + Run> Run for Noun<V> {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let Some(action) = self.action else { return self.listing.print::<V>(context) };
        ensure!(self.listing == Listing::default(), "--filter and --sort cannot come before a command");
        match action {
            Action::List(listing) => listing.print::<V>(context),
            Action::Verb(verb) => verb.run(context),
        }
    }
}

impl Listing {
    fn print<V: Listed>(self, context: &Context) -> anyhow::Result<()> {
        let (headings, fields): (Vec<_>, Vec<_>) = V::COLUMNS.iter().copied().unzip();
        let order = self.sort.map(|wanted| {
            let position = headings.iter().position(|heading| heading.eq_ignore_ascii_case(&wanted));
            position.with_context(|| format!("there is no column {wanted:?}\nhelp: sort by {}", headings.join(", ")))
        });
        let order = order.transpose()?.map(|position| fields[position]);

        let mut rows = V::rows(context, (!context.wants_json).then(|| fields.join(",")).as_deref())?;
        if let Some(text) = &self.filter {
            rows.retain(|row| fields.iter().any(|field| output::text(output::field(row, field)).contains(text)));
        }
        if let Some(field) = order {
            rows.sort_by(|left, right| {
                let [left, right] = [left, right].map(|row| output::field(row, field));
                let number = |value: &Json| value.as_f64().unwrap_or_default();
                number(right).total_cmp(&number(left)).then_with(|| output::text(left).cmp(&output::text(right)))
            });
        }
        let rows = Json::Array(rows);
        context.print(&rows, || output::table(V::COLUMNS, output::items(&rows), &format!("no {}", V::NOUN)))
    }
}
