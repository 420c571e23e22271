//! The syntax that the first release read, which is that of the `fancy-regex` crate. It is nearly a subset of PCRE.
//!
//! A pattern that it stored must keep its meaning, and its nodes must be able to read what a cluster commits.

use fancy_regex::{Expr, Regex, RegexBuilder};

const BACKTRACK_LIMIT: usize = 100_000;
/// Mandatory repeats do not count as backtracking, so only this limit stops `((?=a)){4000000000}`.
const REPEATS_MAX: usize = 1024;

/// The first release read these as word boundaries, hexadecimal digits and a flag.
const DIFFERENT_ANYWHERE: [&str; 6] = [r"\<", r"\>", r"\b{", r"\h", r"\H", "(?R"];
/// Inside a character class, it read these as operations on sets.
const DIFFERENT_IN_CLASS: [&str; 3] = ["&&", "--", "~~"];

pub(super) fn compile(text: &str) -> Option<Regex> {
    RegexBuilder::new(text).backtrack_limit(BACKTRACK_LIMIT).build().ok()
}

/// Compiles a pattern that the first release would accept as a new one.
pub(super) fn compile_within_limits(text: &str) -> Option<Regex> {
    if has_too_many_repeats(text) { None } else { compile(text) }
}

/// A false alarm is harmless, because both syntaxes then read the pattern in the same way.
pub(super) fn may_differ_from_pcre(text: &str) -> bool {
    let differs_in_class = |(start, _): (usize, &str)| {
        let class = text[start + 1..].split_inclusive(']').next().unwrap_or_default();
        let is_cut_short = class.ends_with(r"\]") || matches!(class, "]" | "^]");
        is_cut_short || class.contains('[') || DIFFERENT_IN_CLASS.iter().any(|part| class.contains(part))
    };
    DIFFERENT_ANYWHERE.iter().any(|part| text.contains(part)) || text.match_indices('[').any(differs_in_class)
}

pub(super) fn has_too_many_repeats(text: &str) -> bool {
    Expr::parse_tree(text).is_ok_and(|tree| repeats(&tree.expr) > REPEATS_MAX)
}

/// Returns the highest number of times that any subexpression must match.
fn repeats(expression: &Expr) -> usize {
    let inner = expression.children_iter().map(repeats).max().unwrap_or(1);
    match expression {
        Expr::Repeat { lo, .. } => inner.saturating_mul(*lo.max(&1)),
        Expr::SubroutineCall(_) => usize::MAX,
        _ => inner,
    }
}
