//! Text that differs from message to message. Digits are overwritten in place, because `format!` would be a large part
//! of the cost of a publish.

/// A routing key that matches one of the wildcard bindings, and seldom repeats.
pub(super) struct VariedKey {
    bindings: u32,
    text: [u8; 26],
}

/// A number with a fixed count of digits, as the name of a group or the id of a message.
pub(super) struct Digits<const COUNT: usize>([u8; COUNT]);

impl VariedKey {
    pub(super) fn new(bindings: u32) -> Self {
        Self { bindings, text: *b"t000000.o000000.created.eu" }
    }

    pub(super) fn pick(&mut self, random: u64) -> &str {
        write_digits(&mut self.text[1..7], (random as u32 % self.bindings).into());
        write_digits(&mut self.text[9..15], random >> 32);
        str::from_utf8(&self.text).expect("it is ASCII")
    }

    pub(super) fn pattern(binding: u32) -> String {
        format!("t{binding:06}.{}", if binding.is_multiple_of(2) { "#.eu" } else { "*.created.#" })
    }
}

impl<const COUNT: usize> Digits<COUNT> {
    pub(super) fn of(number: u64) -> Self {
        let mut digits = [0; COUNT];
        write_digits(&mut digits, number);
        Self(digits)
    }

    pub(super) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII")
    }
}

fn write_digits(digits: &mut [u8], mut number: u64) {
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}
