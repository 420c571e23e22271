//! Compiles a pattern with PCRE2, so that no match can take much time or memory.

use pcre2::bytes::{Regex, RegexBuilder};

/// PCRE2 counts the steps anew at each position in a name. The heap limit is in KiB.
const LIMITS: &str = "(*LIMIT_MATCH=20000)(*LIMIT_HEAP=1024)";
/// Each escaped hyphen costs one more compilation.
const ESCAPED_HYPHENS_MAX: usize = 64;

// These are PCRE2's error codes.
const UNSUPPORTED_ESCAPE: i32 = 137;
const INVALID_RANGE: i32 = 150;

/// An error is the cause, as text for the user.
pub(super) fn compile(text: &str) -> Result<Regex, String> {
    if text.contains("(*LIMIT_") {
        return Err("it may not set limits of its own".into());
    }
    // `\C` can split a character, after which PCRE2's behaviour is undefined. Only PCRE2 can tell that escape from a
    // backslash and a letter, so it is shown `\F`, which it always refuses, in its place.
    if text.contains(r"\C") && build(&text.replace(r"\C", r"\F")).is_err_and(|it| it.code() == UNSUPPORTED_ESCAPE) {
        return Err(r"it may not match single bytes with \C".into());
    }
    build(text).map_err(|error| {
        // The crate's text begins with an offset that counts the limits too.
        let text = error.to_string();
        text.splitn(3, ": ").last().unwrap_or_default().into()
    })
}

/// RabbitMQ's PCRE takes the hyphen in `[\w-.]` literally. PCRE2 refuses it, and gives the offset after it.
fn build(text: &str) -> Result<Regex, pcre2::Error> {
    let (mut pattern, mut escaped) = (format!("{LIMITS}{text}"), 0);
    loop {
        let error = match RegexBuilder::new().ucp(true).build(&pattern) {
            Err(error) if error.code() == INVALID_RANGE && escaped < ESCAPED_HYPHENS_MAX => error,
            result => return result,
        };
        let before = error.offset().and_then(|offset| pattern.get(..offset)?.strip_suffix('-'));
        pattern.insert(before.ok_or(error)?.len(), '\\');
        escaped += 1;
    }
}
