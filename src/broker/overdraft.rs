//! Lets one shard at a time use more than its share of the free disk space for a checkpoint.
//!
//! With many shards a share is smaller than one backlog in memory, so that shard's journal could never be replaced.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

#[derive(Default)]
pub struct Overdraft {
    is_taken: Arc<AtomicBool>,
    is_held_here: bool,
}

impl Overdraft {
    /// Returns the handle for another shard.
    pub fn share(&self) -> Self {
        Self { is_taken: self.is_taken.clone(), is_held_here: false }
    }

    /// Returns false while another shard holds it.
    pub(super) fn try_take(&mut self) -> bool {
        if !self.is_held_here {
            self.is_held_here = !self.is_taken.swap(true, Relaxed);
        }
        self.is_held_here
    }

    pub(super) fn release(&mut self) {
        if self.is_held_here {
            self.is_held_here = false;
            self.is_taken.store(false, Relaxed);
        }
    }
}
