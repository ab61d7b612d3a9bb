//! How every connection opens: three messages of fixed length, as pure functions of bytes.
//!
//! ```text
//! greeting   listener → dialler   magic, version, the listeners's identity, nonce
//! request    dialler → listener   magic, version, nonce, purpose, HMAC(secret, "dial", all so far)
//! reply      listener → dialler   HMAC(secret, "answer", all so far), or zeros to refuse
//! ```
//!
//! Each proof covers the other side's fresh nonce, so none can be replayed, and the listeners's identity, so
//! none serves at another listeners. The dialler proves itself first: a stranger who connects learns nothing
//! that depends on the secret.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::types::error::{Error, Result};

/// Changes whenever anything that travels between ranks does.
const WIRE_VERSION: u32 = 3;
const MAGIC: &[u8; 8] = b"RINGFOLD";

const PREAMBLE_BYTES: usize = 12;
const CLAIM_BYTES: usize = PREAMBLE_BYTES + 16 + 12;
pub(crate) const GREETING_BYTES: usize = PREAMBLE_BYTES + 8 + 16;
pub(crate) const REQUEST_BYTES: usize = CLAIM_BYTES + REPLY_BYTES;
pub(crate) const REPLY_BYTES: usize = 32;

pub(crate) type Greeting = [u8; GREETING_BYTES];
pub(crate) type Request = [u8; REQUEST_BYTES];
pub(crate) type Reply = [u8; REPLY_BYTES];
pub(crate) type Nonce = [u8; 16];

/// The reply to a request with the wrong proof.
pub(crate) const REFUSAL: Reply = [0; REPLY_BYTES];

/// Bytes from the system's generator.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::System(format!("could not get random bytes: {error}").into()))?;
    Ok(bytes)
}

/// What the ranks of one job know and strangers do not.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Secret([u8; 16]);

impl Secret {
    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    pub fn from_token(token: &str) -> Self {
        Self(field(&Sha256::digest(token), 0))
    }

    /// The secret of one world among those that share this one.
    pub fn salted(self, salt: &Nonce) -> Self {
        Self(field(
            &self.mac(&[b"world", salt]).finalize().into_bytes(),
            0,
        ))
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().for_each(|part| mac.update(part));
        mac
    }
}

/// What a connection is for. `rank` is the dialler's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Rendezvous,
    Control { rank: u16 },
    Connection { rank: u16, channel: u8, bytes: u64 },
}

impl Purpose {
    fn encode(self) -> [u8; 12] {
        let (kind, channel, rank, bytes) = match self {
            Self::Rendezvous => (0, 0, 0, 0),
            Self::Control { rank } => (1, 0, rank, 0),
            Self::Connection {
                rank,
                channel,
                bytes,
            } => (2, channel, rank, bytes),
        };
        join(&[&[kind, channel], &rank.to_le_bytes(), &bytes.to_le_bytes()])
    }

    fn decode(bytes: [u8; 12]) -> Option<Self> {
        let (channel, rank) = (bytes[1], u16::from_le_bytes(field(&bytes, 2)));
        let wire = Self::Connection {
            rank,
            channel,
            bytes: u64::from_le_bytes(field(&bytes, 4)),
        };
        [Self::Rendezvous, Self::Control { rank }, wire]
            .get(usize::from(bytes[0]))
            .copied()
    }
}

/// Why a handshake went no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("something other than Ringfold answers there")]
    Stranger,
    #[error(
        "it speaks wire version {0} and this rank version {WIRE_VERSION}; use one release everywhere"
    )]
    Version(u32),
    #[error("another rank or another job answers there")]
    WrongDoor,
    #[error("it holds another secret; every rank needs the same id, or the same RINGFOLD_TOKEN")]
    Secret,
}

/// The listener's first message.
pub(crate) fn greet(identity: u64, nonce: Nonce) -> Greeting {
    join(&[
        MAGIC,
        &WIRE_VERSION.to_le_bytes(),
        &identity.to_le_bytes(),
        &nonce,
    ])
}

/// Checks as much of a greeting or a request as has arrived. Every version begins both alike.
pub(crate) fn check_preamble(start: &[u8]) -> Result<(), Rejection> {
    if start.iter().zip(MAGIC).any(|(theirs, ours)| theirs != ours) {
        return Err(Rejection::Stranger);
    }
    match start
        .get(..PREAMBLE_BYTES)
        .map(|preamble| u32::from_le_bytes(field(preamble, MAGIC.len())))
    {
        Some(version) if version != WIRE_VERSION => Err(Rejection::Version(version)),
        _ => Ok(()),
    }
}

/// The dialler's answer to a greeting from the listeners that it wanted.
pub(crate) fn request(
    secret: &Secret,
    identity: u64,
    greeting: &Greeting,
    purpose: Purpose,
    nonce: Nonce,
) -> Result<Request, Rejection> {
    check_preamble(greeting)?;
    if field(greeting, PREAMBLE_BYTES) != identity.to_le_bytes() {
        return Err(Rejection::WrongDoor);
    }
    let claim: [u8; CLAIM_BYTES] = join(&[
        MAGIC,
        &WIRE_VERSION.to_le_bytes(),
        &nonce,
        &purpose.encode(),
    ]);
    Ok(join(&[
        &claim,
        &secret
            .mac(&[b"dial", greeting, &claim])
            .finalize()
            .into_bytes(),
    ]))
}

/// The listener's verdict on a request that answers its `greeting`.
pub(crate) fn admit(
    secret: &Secret,
    greeting: &Greeting,
    request: &Request,
) -> Result<(Purpose, Reply), Rejection> {
    check_preamble(request)?;
    let (claim, proof) = request.split_at(CLAIM_BYTES);
    secret
        .mac(&[b"dial", greeting, claim])
        .verify_slice(proof)
        .map_err(|_| Rejection::Secret)?;
    let purpose = Purpose::decode(field(claim, PREAMBLE_BYTES + 16)).ok_or(Rejection::Stranger)?;
    Ok((
        purpose,
        secret
            .mac(&[b"answer", greeting, request])
            .finalize()
            .into_bytes()
            .into(),
    ))
}

/// The dialler's verdict on the reply.
pub(crate) fn confirm(
    secret: &Secret,
    greeting: &Greeting,
    request: &Request,
    reply: &Reply,
) -> Result<(), Rejection> {
    secret
        .mac(&[b"answer", greeting, request])
        .verify_slice(reply)
        .map_err(|_| Rejection::Secret)
}

/// The `N` bytes from `start`, which the caller knows to be there.
pub(crate) fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    std::array::from_fn(|at| bytes[start + at])
}

fn join<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    field(&parts.concat(), 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PURPOSE: Purpose = Purpose::Connection {
        rank: 700,
        channel: 3,
        bytes: 1 << 40,
    };

    fn opening() -> (Secret, Greeting, Request) {
        let (secret, greeting) = (Secret::from_token("ours"), greet(7, [1; 16]));
        (
            secret,
            greeting,
            request(&secret, 7, &greeting, PURPOSE, [2; 16]).unwrap(),
        )
    }

    #[test]
    fn both_ends_prove_the_secret() {
        let (secret, greeting, request) = opening();
        let (purpose, reply) = admit(&secret, &greeting, &request).unwrap();
        assert_eq!(
            (purpose, confirm(&secret, &greeting, &request, &reply)),
            (PURPOSE, Ok(()))
        );
        assert_eq!(
            admit(&Secret::from_token("theirs"), &greeting, &request),
            Err(Rejection::Secret)
        );
        assert_eq!(
            confirm(&secret, &greeting, &request, &field(&request, CLAIM_BYTES)),
            Err(Rejection::Secret)
        );
    }

    #[test]
    fn a_proof_serves_once_at_one_listeners_unchanged() {
        let (secret, greeting, first) = opening();
        assert_eq!(
            admit(&secret, &greet(7, [9; 16]), &first),
            Err(Rejection::Secret)
        );
        assert_eq!(
            admit(&secret, &greet(8, [1; 16]), &first),
            Err(Rejection::Secret)
        );
        let (_, old_reply) = admit(&secret, &greeting, &first).unwrap();
        let second = request(&secret, 7, &greeting, PURPOSE, [3; 16]).unwrap();
        assert_eq!(
            confirm(&secret, &greeting, &second, &old_reply),
            Err(Rejection::Secret)
        );
        for at in 0..REQUEST_BYTES {
            let mut changed = first;
            changed[at] ^= 1;
            assert!(admit(&secret, &greeting, &changed).is_err(), "byte {at}");
        }
    }

    #[test]
    fn the_version_is_checked_before_the_rest_arrives() {
        assert_eq!(check_preamble(b"RING"), Ok(()));
        assert_eq!(check_preamble(b"GET"), Err(Rejection::Stranger));
        assert_eq!(
            check_preamble(b"RINGFOLD\x09\0\0\0"),
            Err(Rejection::Version(9))
        );
    }
}
