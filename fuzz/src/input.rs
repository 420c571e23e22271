//! Reads choices from the fuzzer's bytes. Past their end, every choice is the first.

use shardmq::internals::amqp::ShortStr;

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::from(self.byte()) % count
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn flag(&mut self) -> bool {
        self.one_in(2)
    }

    pub fn pick<Choice: Copy>(&mut self, choices: &[Choice]) -> Choice {
        choices[self.below(choices.len())]
    }

    /// Mostly below `usual`, and otherwise near a power of two or anything at all.
    pub fn number(&mut self, usual: usize) -> u64 {
        match self.byte() {
            255 => u64::from_le_bytes([0; 8].map(|_| self.byte())),
            250.. => 1u64.unbounded_shl(self.below(65) as u32).wrapping_sub(self.below(3) as u64),
            small => (usize::from(small) % usual) as u64,
        }
    }

    /// Fewer than `size_end` bytes, as they are.
    pub fn bytes(&mut self, size_end: usize) -> &'a [u8] {
        let size = self.below(size_end).min(self.0.len());
        self.0.split_off(..size).unwrap_or_default()
    }

    /// Mostly one of the `usual` names.
    pub fn name(&mut self, usual: &[&'static str]) -> ShortStr<'a> {
        match self.byte() {
            252.. => ShortStr::new(self.bytes(256)).unwrap_or_default(),
            index => ShortStr::truncated(usual[usize::from(index) % usual.len()]),
        }
    }

    /// Changes a byte, cuts the end off, or puts something in.
    pub fn harm(&mut self, bytes: &mut Vec<u8>) {
        let at = usize::from(u16::from_le_bytes([self.byte(), self.byte()])) % (bytes.len() + 1);
        match (self.below(4), bytes.get_mut(at)) {
            (0 | 1, Some(byte)) => *byte ^= self.byte(),
            (2, _) => bytes.truncate(at),
            _ => drop(bytes.splice(at..at, self.bytes(16).iter().copied())),
        }
    }
}
