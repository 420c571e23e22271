//! When a queue makes a returned message wait, and for how long.

use std::time::Duration;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct RetrySettings {
    pub kind: RetryKind,
    /// Without a first wait, nothing waits.
    pub min: Option<Duration>,
    pub max: Option<Duration>,
    pub backoff: Backoff,
}

/// Which returns make a message wait.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RetryKind {
    #[default]
    Disabled,
    All,
    /// These are `basic.reject`, a lost channel and an ack time-out.
    Failed,
    /// This is `basic.nack`.
    Returned,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Backoff {
    #[default]
    Linear,
    Exponential,
}

impl RetrySettings {
    pub fn is_enabled(&self) -> bool {
        self.kind != RetryKind::Disabled && self.min.is_some()
    }

    /// Gives the wait after this many `attempts`, or `None` if the message is ready at once. `random` is any number.
    pub fn wait(&self, has_failed: bool, attempts: u32, random: u64) -> Option<Duration> {
        let applies = match self.kind {
            RetryKind::Disabled => false,
            RetryKind::All => true,
            RetryKind::Failed => has_failed,
            RetryKind::Returned => !has_failed,
        };
        let min = self.min.filter(|_| applies)?;
        let max = self.max.map_or(min, |max| max.max(min));
        let wait = match self.backoff {
            Backoff::Linear => min.saturating_mul(attempts),
            Backoff::Exponential => {
                let doubled = min.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1))).min(max);
                doubled + doubled * (random % 1001) as u32 / 10_000
            }
        };
        Some(wait.min(max))
    }

    /// Gives the key, without its `x-`, that does not go with the others, and why.
    pub(super) fn conflict(&self) -> Option<(&'static str, &'static str)> {
        match (self.min, self.max) {
            (None, _) if self.kind != RetryKind::Disabled => {
                Some(("delayed-retry-min", "it is required for a retry type other than disabled"))
            }
            (Some(min), Some(max)) if max < min => Some(("delayed-retry-max", "it is less than the first wait")),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(backoff: Backoff, max: Option<u64>, random: u64) -> [u128; 5] {
        let (min, max) = (Some(Duration::from_millis(100)), max.map(Duration::from_millis));
        let settings = RetrySettings { kind: RetryKind::All, min, max, backoff };
        [1, 2, 3, 4, u32::MAX].map(|attempts| settings.wait(true, attempts, random).unwrap().as_millis())
    }

    #[test]
    fn waits_grow_up_to_the_longest() {
        assert_eq!(waits(Backoff::Linear, None, 7), [100; 5]);
        assert_eq!(waits(Backoff::Linear, Some(350), 7), [100, 200, 300, 350, 350]);
        assert_eq!(waits(Backoff::Exponential, Some(850), 0), [100, 200, 400, 800, 850]);
        assert_eq!(waits(Backoff::Exponential, Some(850), 1000), [110, 220, 440, 850, 850]);
    }
}
