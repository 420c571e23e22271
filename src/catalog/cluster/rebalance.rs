//! Whether the cluster is rebalancing. This is in the catalog, so that a new catalog leader goes on with it.

use serde::{Deserialize, Serialize};

use super::Cluster;

/// This describes the current rebalancing, or else the last. Fields are stored by position.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Rebalance {
    /// This counts the requests to rebalance.
    pub round: u64,
    pub is_active: bool,
    pub replicas_moved: u64,
    pub leaders_moved: u64,
}

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RebalanceChange {
    Start,
    /// An operator ends the rebalancing, and the moves that are under way are undone.
    Stop,
    /// The catalog's leader finds nothing more to do. This has no effect if an operator has asked again since.
    Finish {
        round: u64,
    },
}

impl Cluster {
    pub(super) fn change_rebalance(&mut self, change: RebalanceChange) {
        match change {
            RebalanceChange::Start => {
                let so_far = if self.rebalance.is_active { self.rebalance } else { Rebalance::default() };
                self.rebalance = Rebalance { round: self.rebalance.round + 1, is_active: true, ..so_far };
                // Leaders do not report each election, so they are asked to say who they are.
                for mut placement in self.replicated_placements(|_| true) {
                    placement.group_mut().leader = None;
                    self.set_placement(placement);
                }
            }
            RebalanceChange::Stop => {
                self.rebalance.is_active = false;
                let moving =
                    self.replicated_placements(|it| it.group().current_move.is_some_and(|it| it.from.is_some()));
                for placement in moving {
                    self.cancel_move(placement);
                }
            }
            RebalanceChange::Finish { round } => {
                if round == self.rebalance.round {
                    self.rebalance.is_active = false;
                }
            }
        }
    }
}
