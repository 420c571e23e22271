//! A message's position, whose top bits name one of its queue's logs.

/// The top 8 bits are a number, and the next bit says whether that is a priority or an internal log's.
const SHIFT: u32 = 55;
/// No broker gets near this length. A file that does is damaged, and counting on from there would overflow.
const LENGTH_MAX: u64 = 1 << (SHIFT - 1);

/// A queue has a log for each priority, and internal logs for its delayed messages and its de-duplication keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId(u16);

impl LogId {
    /// Each of its messages is a list of de-duplication keys.
    pub const KEYS: Self = Self::internal(1);
    /// It has delayed messages in order of arrival.
    pub const UNSORTED: Self = Self::internal(2);

    const fn internal(number: u16) -> Self {
        Self(number << 1 | 1)
    }

    /// Each of these has delayed messages in the order in which they are due.
    pub fn all_sorted() -> impl Iterator<Item = Self> {
        (3..=254).map(Self::internal)
    }

    #[inline(always)]
    pub fn of(position: u64) -> Self {
        Self((position >> SHIFT) as u16)
    }

    #[inline(always)]
    pub fn of_priority(priority: u8) -> Self {
        Self(u16::from(priority) << 1)
    }

    /// `None` means that the log is internal.
    pub fn priority(self) -> Option<u8> {
        (!self.is_internal()).then_some((self.0 >> 1) as u8)
    }

    #[inline(always)]
    pub fn is_internal(self) -> bool {
        self.0 & 1 == 1
    }

    pub fn is_sorted(self) -> bool {
        self.is_internal() && self > Self::UNSORTED
    }

    pub fn has_delayed_messages(self) -> bool {
        self.is_internal() && self >= Self::UNSORTED
    }

    pub fn first_position(self) -> u64 {
        u64::from(self.0) << SHIFT
    }

    /// Returns whether a message of this log could be at `position`.
    pub(super) fn could_have(self, position: u64) -> bool {
        let exists = self != Self::internal(0) && self != Self::internal(255);
        exists && self.offset_of(position).is_some_and(|offset| offset <= LENGTH_MAX)
    }

    /// Returns whether a range that starts in this log could have this end.
    pub(super) fn could_end_at(self, end: u64) -> bool {
        self.offset_of(end).is_some_and(|offset| offset < 2 * LENGTH_MAX)
    }

    fn offset_of(self, position: u64) -> Option<u64> {
        position.checked_sub(self.first_position())
    }
}
