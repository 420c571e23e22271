//! Counts what happened, so that a test that has stopped reaching the hard cases fails.

use std::collections::BTreeMap;

#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    pub fn count(&mut self, what: &'static str) {
        self.count_if(true, what);
    }

    pub fn count_if(&mut self, happened: bool, what: &'static str) {
        *self.0.entry(what).or_default() += u64::from(happened);
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }

    pub fn of(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }
}
