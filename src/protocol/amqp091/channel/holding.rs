//! Tells a channel's connection how much the channel holds.

use std::mem;

use super::{Channel, ConnectionState, Context, State};
use crate::{amqp::Exception, protocol::amqp091::usage::Usage};

/// With the small buffers that it gathers.
pub(super) const CHANNEL_SIZE: usize = size_of::<Channel>() + 512;

impl Channel {
    #[inline]
    pub(super) fn recount(&mut self, link: &mut ConnectionState) {
        let incoming = self.incoming.as_ref().map_or(0, |incoming| incoming.size());
        let holdings = Usage {
            gathered: incoming + self.transaction.as_ref().map_or(0, |transaction| transaction.size),
            runs: self.ledger.runs() + self.transaction.as_ref().map_or(0, |open| open.settlements.len()),
            registered: if matches!(self.state, State::Closed) { 0 } else { CHANNEL_SIZE + self.subscriptions.size },
        };
        link.claims.holdings.replace_part(mem::replace(&mut self.holdings, holdings), holdings);
    }

    /// Call it when the message that is coming in, or the transaction, may have grown.
    pub(super) fn claim_gathered(&mut self, link: &mut ConnectionState, context: &Context) -> Result<(), Exception> {
        let before = self.holdings.gathered;
        self.recount(link);
        match self.holdings.gathered.saturating_sub(before) {
            0 => Ok(()),
            more => link.gather(self.address.number, more, context),
        }
    }

    /// Quicker than a recount.
    #[inline]
    pub(super) fn count_new_run(&mut self, link: &mut ConnectionState) {
        self.holdings.runs += 1;
        link.claims.holdings.runs += 1;
    }
}
