//! The handshake between two nodes.
//!
//! 1. Each sends a greeting of a fixed size: the protocol versions that it speaks, and a random challenge.
//! 2. From version 2 on they begin TLS, unless the connection began with it.
//! 3. The caller proves the secret, and then the called node does. Nothing else is read before that. A proof covers
//!    both greetings and the TLS session, so nobody in the middle can lower the version or pass the proof on.
//! 4. Each says who it is, and whether it admits the other.

use std::{io, ops::RangeInclusive};

use ring::hmac;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::security::{Duplex, PeerSocket, Security, Side};
use crate::{
    controller::{Hello, Rejection},
    model::{FeatureLevel, NodeId},
};

const MAGIC: [u8; 12] = *b"shardmq-peer";
const GREETING_SIZE: usize = MAGIC.len() + 4 + 32;
const PROOF_SIZE: usize = 32;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer is not a shardmq node, or only one of the two begins with TLS (--cluster-tls-cert)")]
    Foreign,
    #[error("the peer speaks protocol versions {peer:?}, and this node {own:?}; upgrade the older one")]
    Version { peer: RangeInclusive<u16>, own: RangeInclusive<u16> },
    #[error(
        "the peer runs a release that supports feature level {peer} at most, and this node's data is at level {own}; \
         upgrade the peer"
    )]
    OldRelease { peer: u16, own: u16 },
    #[error(
        "wrong cluster secret: the two nodes' --cluster-secret-file differ, or something between them alters their traffic"
    )]
    Secret,
    /// The first field is the peer's node id.
    #[error("{1}")]
    Rejected(NodeId, Rejection),
}

/// A connection to a peer that has proved the secret.
pub(super) struct Authenticated {
    pub(super) stream: Box<dyn Duplex>,
    /// This is the highest level that both nodes support.
    pub(super) feature_level: FeatureLevel,
    pub(super) is_encrypted: bool,
}

/// `level` is the feature level of this node's catalog.
pub(super) async fn authenticate(
    mut connection: PeerSocket,
    side: Side,
    security: &Security,
    level: FeatureLevel,
) -> Result<Authenticated, Failure> {
    let ([own_greeting, other_greeting], feature_level) = greet(&mut connection.stream, level).await?;
    if feature_level >= FeatureLevel::SAFE_DEFAULTS {
        connection = security.encrypt(connection, side).await?;
    }
    let PeerSocket { mut stream, binding } = connection;
    let greetings = match side {
        Side::Caller => [own_greeting, other_greeting].concat(),
        Side::Called => [other_greeting, own_greeting].concat(),
    };
    let signed_by = |prover: &[u8]| [prover, &greetings, &binding.unwrap_or_default()].concat();
    let secret = &security.secret;
    match side {
        Side::Caller => {
            send(&mut stream, hmac::sign(secret, &signed_by(b"caller")).as_ref()).await?;
            check_proof(&mut stream, secret, &signed_by(b"called")).await?;
        }
        Side::Called => {
            if let Err(failure) = check_proof(&mut stream, secret, &signed_by(b"caller")).await {
                // A dummy proof tells the caller that the secret is wrong, and gives it nothing to test guesses
                // against.
                let _ = send(&mut stream, &[0; PROOF_SIZE]).await;
                return Err(failure);
            }
            send(&mut stream, hmac::sign(secret, &signed_by(b"called")).as_ref()).await?;
        }
    }
    Ok(Authenticated { stream, feature_level, is_encrypted: binding.is_some() })
}

/// Runs the caller's side of the last step. Returns the peer's hello, and whether the connection becomes their link.
pub(super) async fn call(
    Authenticated { stream, .. }: &mut Authenticated,
    (own, expected): (Hello, NodeId),
    admit: impl FnOnce(&Hello) -> Result<(), Rejection>,
) -> Result<(Hello, bool), Failure> {
    send_value(stream, &(own, expected)).await?;
    let (other, verdict): (Hello, Result<bool, Rejection>) = receive_value(stream).await?;
    let rejected = |rejection| Failure::Rejected(other.replica.node(), rejection);
    let is_kept = verdict.map_err(rejected)?;
    let own_verdict = admit(&other);
    send_value(stream, &own_verdict).await?;
    own_verdict.map_err(rejected)?;
    Ok((other, is_kept))
}

/// Runs the called node's side of the last step. `admit` says whether the connection becomes their link.
pub(super) async fn answer(
    Authenticated { stream, .. }: &mut Authenticated,
    own: Hello,
    admit: impl FnOnce(&Hello) -> Result<bool, Rejection>,
) -> Result<(Hello, bool), Failure> {
    let (other, expected): (Hello, NodeId) = receive_value(stream).await?;
    let found = own.replica.node();
    let rejected = |rejection| Failure::Rejected(other.replica.node(), rejection);
    let verdict = match admit(&other) {
        Ok(_) if found != expected => Err(Rejection::WrongNode { expected, found }),
        verdict => verdict,
    };
    send_value(stream, &(own, verdict)).await?;
    let is_kept = verdict.map_err(rejected)?;
    let other_verdict: Result<(), Rejection> = receive_value(stream).await?;
    other_verdict.map_err(rejected)?;
    Ok((other, is_kept))
}

/// Returns this node's greeting, the peer's, and the level that they agree on.
///
/// A protocol version is a feature level. A node speaks those from its catalog's up to the highest that it supports,
/// and two nodes take the highest that both speak.
async fn greet(stream: &mut impl Duplex, level: FeatureLevel) -> Result<([Vec<u8>; 2], FeatureLevel), Failure> {
    let (own_lowest, own_highest) = (level.0 as u16, FeatureLevel::CURRENT.0 as u16);
    let versions = [own_lowest, own_highest].map(u16::to_le_bytes);
    let own = [&MAGIC, versions.as_flattened(), &rand::random::<[u8; 32]>()].concat();
    let mut other = vec![0; GREETING_SIZE];
    send(stream, &own).await?;
    // The first byte is read alone, so that a client of another protocol is refused at once.
    stream.read_exact(&mut other[..1]).await?;
    if other[0] == MAGIC[0] {
        stream.read_exact(&mut other[1..]).await?;
    }
    if !other.starts_with(&MAGIC) {
        return Err(Failure::Foreign);
    }
    let [lowest, highest] = [0, 2].map(|at| u16::from_le_bytes([other[MAGIC.len() + at], other[MAGIC.len() + at + 1]]));
    if highest < own_lowest {
        return Err(Failure::OldRelease { peer: highest, own: own_lowest });
    }
    if lowest > own_highest {
        return Err(Failure::Version { peer: lowest..=highest, own: own_lowest..=own_highest });
    }
    Ok(([own, other], FeatureLevel(highest.min(own_highest).into())))
}

async fn check_proof(stream: &mut impl Duplex, secret: &hmac::Key, signed: &[u8]) -> Result<(), Failure> {
    let mut proof = [0; PROOF_SIZE];
    stream.read_exact(&mut proof).await?;
    hmac::verify(secret, signed, &proof).map_err(|_| Failure::Secret)
}

async fn send(stream: &mut impl Duplex, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn send_value(stream: &mut impl Duplex, value: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(value).map_err(io::Error::other)?;
    send(stream, &[&(bytes.len() as u16).to_le_bytes(), &bytes[..]].concat()).await
}

async fn receive_value<Value: DeserializeOwned>(stream: &mut impl Duplex) -> io::Result<Value> {
    let mut bytes = vec![0; stream.read_u16_le().await?.into()];
    stream.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
