//! The memory in which passwords are hashed to check them.

use argon2::{Algorithm, Argon2, Block, Params, Version, password_hash::phc};
use subtle::ConstantTimeEq;

/// A hash takes 19 MiB. If each one allocated that anew, other threads could take parts of the last one's memory in
/// between, and a flood of logins would keep several such blocks resident.
#[derive(Default)]
pub struct HashMemory(Vec<Block>);

impl HashMemory {
    /// `hash` is a PHC string. The result is `None` if argon2 cannot have made it.
    pub(super) fn matches(&mut self, hash: &str, password: &[u8]) -> Option<bool> {
        let hash = phc::PasswordHash::new(hash).ok()?;
        let version = hash.version.map_or(Ok(Version::default()), Version::try_from).ok()?;
        let algorithm = Algorithm::try_from(hash.algorithm.as_str()).ok()?;
        let argon2 = Argon2::new(algorithm, version, Params::try_from(&hash).ok()?);
        let expected = hash.hash?;
        let mut actual = vec![0; expected.len()];
        self.hash(&argon2, password, &hash.salt?, &mut actual).ok()?;
        Some(actual.ct_eq(expected.as_bytes()).into())
    }

    /// Takes as long as checking a password does.
    pub(super) fn spend_a_hash(&mut self, password: &[u8]) {
        let mut output = [0; Params::DEFAULT_OUTPUT_LEN];
        let _ = self.hash(&Argon2::default(), password, &[0; argon2::MIN_SALT_LEN], &mut output);
        std::hint::black_box(output);
    }

    fn hash(&mut self, argon2: &Argon2<'_>, password: &[u8], salt: &[u8], output: &mut [u8]) -> argon2::Result<()> {
        self.0.resize(argon2.params().block_count().max(self.0.len()), Block::default());
        argon2.hash_password_into_with_memory(password, salt, output, &mut self.0)
    }
}
