//! Decides when a saturated shard hands some of its connections to an idle one.
//!
//! Connections gather on the shard of their queue, which is cheapest. But a queue cannot leave its core, and most of
//! the work is on its sockets. So those go elsewhere once that core is the limit.

use crate::model::{ConnectionId, CpuLoads, ShardId};

#[derive(Default)]
pub(super) struct Balancer {
    is_measuring: bool,
    /// The last connections have gone to this shard. Their work is only estimated, so more may have to follow.
    helper: Option<ShardId>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Nothing,
    /// Begin to count each connection's work.
    Measure,
    Shed(Shedding),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Shedding {
    pub(super) to: ShardId,
    /// This much of the connections' work would make both shards equally busy.
    percent: u64,
}

impl Balancer {
    /// Call it with each new sample. It sheds only if the shard is overloaded twice in a row, and then starts over, so
    /// that it sees the effect before it sheds again.
    pub(super) fn step(&mut self, own: ShardId, loads: &CpuLoads) -> Step {
        self.helper = self.helper.filter(|helper| loads.is_busier_than(own, *helper));
        let to = self.helper.or(loads.least_busy(own).filter(|other| loads.is_overloaded_beside(own, *other)));
        let was_measuring = self.is_measuring;
        self.is_measuring = to.is_some() && !was_measuring;
        match to {
            None => Step::Nothing,
            Some(_) if !was_measuring => Step::Measure,
            Some(to) => {
                self.helper = Some(to);
                let (own, other) = (u64::from(loads.percent(own)), u64::from(loads.percent(to)));
                Step::Shed(Shedding { to, percent: 100 * (own - other) / (2 * own) })
            }
        }
    }
}

impl Shedding {
    /// Picks among the `movable` connections, which come with their work. `total` is the work of all.
    pub(super) fn choose(self, mut movable: Vec<(u64, ConnectionId)>, total: u64) -> Vec<ConnectionId> {
        // The busiest come first, so that few have to move.
        movable.sort_unstable_by(|one, other| other.cmp(one));
        let mut excess = total * self.percent / 100;
        let mut chosen = Vec::new();
        for (work, id) in movable {
            // Overshooting a little still evens the load, and lets one of two equal connections go.
            if 0 < work && work <= excess + excess / 4 {
                excess = excess.saturating_sub(work);
                chosen.push(id);
            }
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(samples: &[[u8; 3]]) -> Vec<Step> {
        let mut balancer = Balancer::default();
        samples.iter().map(|percents| balancer.step(0, &CpuLoads::from_iter(*percents))).collect()
    }

    fn chosen(percent: u64, works: &[u64]) -> Vec<u64> {
        let movable = works.iter().zip(0..).map(|(work, id)| (*work, ConnectionId(id))).collect();
        let ids = Shedding { to: 1, percent }.choose(movable, works.iter().sum());
        ids.iter().map(|id| works[id.0 as usize]).collect()
    }

    #[test]
    fn only_a_lasting_overload_beside_an_idle_shard_sheds() {
        let shed = Step::Shed(Shedding { to: 2, percent: 40 });
        assert_eq!(steps(&[[100, 50, 20]; 3]), [Step::Measure, shed, Step::Measure]);
        assert_eq!(steps(&[[100, 0, 0], [60, 0, 0], [100, 0, 0]]), [Step::Measure, Step::Nothing, Step::Measure]);
        assert_eq!(steps(&[[100, 90, 80]; 2]), [Step::Nothing, Step::Nothing]);
    }

    #[test]
    fn shedding_goes_on_to_the_same_shard_until_both_are_even() {
        let samples = [[100, 0, 0], [100, 0, 0], [70, 35, 0], [70, 35, 0], [55, 50, 0], [70, 35, 0]];
        let shed = |percent| Step::Shed(Shedding { to: 1, percent });
        assert_eq!(steps(&samples), [Step::Measure, shed(50), Step::Measure, shed(25), Step::Nothing, Step::Nothing]);
    }

    #[test]
    fn shed_connections_even_out_the_work() {
        assert_eq!(chosen(50, &[10; 8]), [10; 4]);
        assert_eq!(chosen(48, &[51, 49, 0]), [51]);
        assert_eq!(chosen(50, &[90, 6, 4]), [6, 4]);
        assert!(chosen(50, &[100]).is_empty());
    }
}
