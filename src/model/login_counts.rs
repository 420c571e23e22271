//! Counts of accepted and refused logins.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LoginCounts {
    pub succeeded: u64,
    pub failed: u64,
}

impl LoginCounts {
    pub fn record(&mut self, has_succeeded: bool) {
        if has_succeeded {
            self.succeeded += 1;
        } else {
            self.failed += 1;
        }
    }

    pub fn total(self) -> u64 {
        self.succeeded + self.failed
    }
}

impl AddAssign for LoginCounts {
    fn add_assign(&mut self, other: Self) {
        self.succeeded += other.succeeded;
        self.failed += other.failed;
    }
}
