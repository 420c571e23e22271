//! Users and their passwords.

use std::{fmt, sync::OnceLock};

use argon2::{
    Argon2,
    password_hash::{PasswordHasher, phc},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use super::{HashMemory, TTL_MAX, user_id::UserId};
use crate::{
    amqp::{Properties, ShortStr},
    model::{Error, ErrorKind, Flags, Name},
};

/// This user may log in only from loopback, because everybody knows its password.
pub const GUEST: &str = "guest";
const SALT_SIZE: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct User {
    pub name: Name,
    pub tags: Vec<String>,
    pub password: PasswordHash,
    /// The catalog sets it.
    #[serde(skip)]
    pub(super) id: UserId,
    /// This caches a fast digest of the password once it has been verified. It is never stored.
    #[serde(skip)]
    verified: OnceLock<[u8; 32]>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum PasswordHash {
    /// The user logs in only with a certificate.
    #[default]
    None,
    /// The hash is a PHC string.
    Argon2(String),
    /// RabbitMQ's format is a salt, followed by the digest of the salt and the password.
    Salted(SaltedDigest, Vec<u8>),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SaltedDigest {
    Md5,
    Sha256,
    Sha512,
}

impl PasswordHash {
    /// Hashes with argon2, which is slow on purpose.
    pub fn of(password: &[u8]) -> Self {
        Self::Argon2(Argon2::default().hash_password(password).expect("the default parameters are valid").to_string())
    }

    /// Hashes a password that everybody knows. A slow hash would hide nothing, and would take most of a first start.
    pub fn of_public(password: &[u8]) -> Self {
        Self::sha256([0; SALT_SIZE], password)
    }

    /// Hashes as RabbitMQ does by default.
    pub fn sha256(salt: [u8; SALT_SIZE], password: &[u8]) -> Self {
        let digest = SaltedDigest::Sha256.of(&[&salt, password].concat());
        Self::Salted(SaltedDigest::Sha256, [&salt, &digest[..]].concat())
    }

    /// Accepts only a hash that costs no more than [`Self::of`], or a login could take unbounded time and memory.
    pub fn argon2(text: Vec<u8>) -> Option<Self> {
        let text = String::from_utf8(text).ok()?;
        let given = argon2::Params::try_from(&phc::PasswordHash::new(&text).ok()?).ok()?;
        let own = argon2::Params::DEFAULT;
        (given.m_cost() <= own.m_cost() && given.t_cost() <= own.t_cost()).then_some(Self::Argon2(text))
    }

    /// Returns `None` if `bytes` has the wrong size for `digest`.
    pub fn salted(digest: SaltedDigest, bytes: Vec<u8>) -> Option<Self> {
        (bytes.len() == SALT_SIZE + digest.of(&[]).len()).then_some(Self::Salted(digest, bytes))
    }

    fn matches(&self, password: &[u8], memory: &mut HashMemory) -> bool {
        match self {
            Self::None => false,
            Self::Argon2(hash) => memory.matches(hash, password) == Some(true),
            Self::Salted(digest, bytes) => bytes
                .split_at_checked(SALT_SIZE)
                .is_some_and(|(salt, expected)| digest.of(&[salt, password].concat()).ct_eq(expected).into()),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::None => &[],
            Self::Argon2(hash) => hash.as_bytes(),
            Self::Salted(_, bytes) => bytes,
        }
    }
}

impl SaltedDigest {
    fn of(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::Md5 => md5::Md5::digest(bytes).to_vec(),
            Self::Sha256 => Sha256::digest(bytes).to_vec(),
            Self::Sha512 => Sha512::digest(bytes).to_vec(),
        }
    }
}

impl User {
    pub fn new(name: Name, password: PasswordHash, tags: Vec<String>) -> Self {
        Self { name, tags, password, id: UserId::default(), verified: OnceLock::new() }
    }

    pub(super) fn with_id(&self, id: UserId) -> Self {
        Self { id, ..Self::new(self.name.clone(), self.password.clone(), self.tags.clone()) }
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }

    /// Refuses properties that this user may not publish.
    #[inline(always)]
    pub fn check_properties(&self, properties: &Properties<'_>) -> Result<Flags, Error> {
        if let Some(claimed) = properties.user_id {
            self.check_claim(claimed)?;
        }
        let flags = if properties.is_persistent() { Flags::PERSISTENT } else { Flags::empty() };
        match properties.expiration {
            None => Ok(flags),
            Some(_) if properties.time_to_live().is_some_and(|ttl| ttl <= TTL_MAX) => Ok(flags | Flags::EXPIRES),
            Some(text) => Err(ErrorKind::PreconditionFailed
                .because(format_args!("invalid expiration '{text}': expected whole milliseconds from 0 to {TTL_MAX}"))),
        }
    }

    fn check_claim(&self, claimed: ShortStr<'_>) -> Result<(), Error> {
        if claimed == self.name.as_short() || self.has_tag("impersonator") {
            return Ok(());
        }
        let refusal = format_args!("user_id property set to '{claimed}' but authenticated user was '{}'", self.name);
        Err(ErrorKind::PreconditionFailed.because(refusal))
    }

    /// Whether this password has been verified before. The check is fast enough to run on a shard.
    pub fn remembers(&self, password: &[u8]) -> bool {
        self.verified.get().is_some_and(|verified| verified.ct_eq(&self.digest(password)).into())
    }

    /// This is too slow to run on a shard. Every refusal costs one argon2 hash, so timing does not reveal which users
    /// exist.
    pub fn verify(user: Option<&Self>, password: &[u8], memory: &mut HashMemory) -> bool {
        if let Some(user) = user.filter(|user| user.remembers(password) || user.password.matches(password, memory)) {
            user.verified.get_or_init(|| user.digest(password));
            return true;
        }
        if !user.is_some_and(|user| matches!(user.password, PasswordHash::Argon2(_))) {
            memory.spend_a_hash(password);
        }
        false
    }

    fn digest(&self, password: &[u8]) -> [u8; 32] {
        Sha256::new_with_prefix(self.password.as_bytes()).chain_update(password).finalize().into()
    }
}

impl fmt::Debug for User {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("User").field("name", &self.name).finish_non_exhaustive()
    }
}
