//! How every connection opens: three messages of fixed length. This module does no I/O.
//!
//! ```text
//! greeting   listener → dialler   magic, version, the listener's identity, a nonce
//! request    dialler → listener   magic, version, Noise message 1 (protection, purpose), a checksum
//! reply      listener → dialler   Noise message 2 (protection), or zeros to refuse
//! ```
//!
//! The greeting is the prologue of the [Noise handshake](super::noise), so a request cannot be replayed or
//! used at another listener. The dialler proves the secret first, so a stranger who connects learns nothing
//! that depends on it. Each side names the least protection that it accepts, and the stronger one holds.

use crc_fast::crc32_iscsi as crc32c;

use super::noise::{self, Noise};
use super::purpose::Purpose;
use super::secret::{Nonce, Secret};
use crate::os::Socket;
use crate::transport::Protection;
use crate::transport::tcp::stream::Keys;

/// Changes whenever anything that travels between ranks does.
const WIRE_VERSION: u32 = 3;
const MAGIC: &[u8; 8] = b"RINGFOLD";

/// The room for a [`Purpose`].
pub(crate) const PURPOSE_BYTES: usize = 128;
const PREAMBLE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;
pub(crate) const GREETING_BYTES: usize = PREAMBLE_BYTES + 8 + 16;
pub(crate) const REQUEST_BYTES: usize =
    PREAMBLE_BYTES + noise::OVERHEAD + 1 + PURPOSE_BYTES + CHECKSUM_BYTES;
pub(crate) const REPLY_BYTES: usize = noise::OVERHEAD + 1;

pub(crate) type Greeting = [u8; GREETING_BYTES];
pub(crate) type Request = [u8; REQUEST_BYTES];
pub(crate) type Reply = [u8; REPLY_BYTES];

/// The reply to a request that was made with another secret.
pub(crate) const REFUSAL: Reply = [0; REPLY_BYTES];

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
    WrongListener,
    #[error("it holds another secret; every rank needs the same id, or the same RINGFOLD_TOKEN")]
    Secret,
    #[error("the handshake was damaged or forged on its way")]
    Damaged,
    #[error("the system gives no random bytes for a key")]
    NoRandomness,
}

/// What a finished handshake has agreed.
pub(crate) struct Session {
    pub protection: Protection,
    pub keys: Keys,
}

/// The least protection that this end accepts on `socket`. Only traffic that stays on the host needs none.
pub(crate) fn least_protection(socket: &Socket, encrypt: bool) -> Protection {
    let is_loopback = |peer: std::net::SocketAddr| peer.ip().to_canonical().is_loopback();
    let stays_on_host = socket.is_local() || socket.peer_address().is_ok_and(is_loopback);
    Protection::between_ranks(stays_on_host, encrypt)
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
    let Some(preamble) = start.get(..PREAMBLE_BYTES) else {
        return Ok(());
    };
    match u32::from_le_bytes(field(preamble, MAGIC.len())) {
        WIRE_VERSION => Ok(()),
        version => Err(Rejection::Version(version)),
    }
}

/// Checks that a greeting comes from the listener with this `identity`.
pub(crate) fn check_greeting(greeting: &Greeting, identity: u64) -> Result<(), Rejection> {
    check_preamble(greeting)?;
    if field(greeting, PREAMBLE_BYTES) != identity.to_le_bytes() {
        return Err(Rejection::WrongListener);
    }
    Ok(())
}

/// The dialler's side, between its request and the reply.
pub(crate) struct Requested {
    noise: Noise,
    least: Protection,
}

impl Requested {
    /// Answers a greeting that has been checked.
    pub fn new(
        secret: &Secret,
        greeting: &Greeting,
        purpose: &Purpose,
        least: Protection,
    ) -> Result<(Self, Request), Rejection> {
        let mut payload = [0; 1 + PURPOSE_BYTES];
        postcard::to_slice(&(least, purpose), &mut payload).expect("every purpose fits");
        let mut noise = Noise::initiator(secret, greeting);
        let message = noise.write(&payload).ok_or(Rejection::NoRandomness)?;
        let preamble = &greeting[..PREAMBLE_BYTES];
        let request = join(&[preamble, &message, &checksum(greeting, &message)]);
        Ok((Self { noise, least }, request))
    }

    pub fn confirm(mut self, reply: &Reply) -> Result<Session, Rejection> {
        if *reply == REFUSAL {
            return Err(Rejection::Secret);
        }
        let payload = self.noise.read(reply).ok_or(Rejection::Damaged)?;
        let theirs: Protection = postcard::from_bytes(&payload).map_err(|_| Rejection::Damaged)?;
        Ok(Session {
            protection: theirs.max(self.least),
            keys: self.noise.into_keys(),
        })
    }
}

/// The listener's side, between a valid request and its reply.
pub(crate) struct Admitted {
    noise: Noise,
    /// The least protection that the dialler accepts.
    least: Protection,
    pub purpose: Purpose,
}

impl Admitted {
    /// Checks that `request` answers `greeting`, and was made with `secret`.
    pub fn new(secret: &Secret, greeting: &Greeting, request: &Request) -> Result<Self, Rejection> {
        check_preamble(request)?;
        let (message, theirs) =
            request[PREAMBLE_BYTES..].split_at(REQUEST_BYTES - PREAMBLE_BYTES - CHECKSUM_BYTES);
        if theirs != checksum(greeting, message) {
            return Err(Rejection::Damaged);
        }
        let mut noise = Noise::responder(secret, greeting);
        let payload = noise.read(message).ok_or(Rejection::Secret)?;
        let (least, purpose) = postcard::from_bytes(&payload).map_err(|_| Rejection::Stranger)?;
        Ok(Self {
            noise,
            least,
            purpose,
        })
    }

    /// Whether the dialler accepts a checksum in place of encryption.
    pub fn declines_encryption(&self) -> bool {
        self.least == Protection::Checksum
    }

    pub fn reply(mut self, least: Protection) -> Result<(Session, Reply), Rejection> {
        let mut payload = [0];
        postcard::to_slice(&least, &mut payload).expect("a protection is one byte");
        let reply = self.noise.write(&payload).ok_or(Rejection::NoRandomness)?;
        let session = Session {
            protection: least.max(self.least),
            keys: self.noise.into_keys(),
        };
        Ok((session, field(&reply, 0)))
    }
}

/// It tells a damaged request, after which the dialler tries again, from one with a wrong secret.
fn checksum(greeting: &Greeting, message: &[u8]) -> [u8; CHECKSUM_BYTES] {
    crc32c(&[greeting, message].concat()).to_le_bytes()
}

/// The same request with a valid checksum, as a forger would make it.
#[cfg(any(fuzzing, test))]
pub(super) fn with_checksum(greeting: &Greeting, mut request: Request) -> Request {
    let (message, sum) = request.split_at_mut(REQUEST_BYTES - CHECKSUM_BYTES);
    sum.copy_from_slice(&checksum(greeting, &message[PREAMBLE_BYTES..]));
    request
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

    fn ours() -> Secret {
        Secret::from_token("ours")
    }

    fn request(greeting: &Greeting, least: Protection) -> (Requested, Request) {
        Requested::new(&ours(), greeting, &Purpose::Rendezvous, least).unwrap()
    }

    fn admit(greeting: &Greeting, request: &Request) -> Result<Admitted, Rejection> {
        Admitted::new(&ours(), greeting, request)
    }

    #[test]
    fn both_ends_get_fresh_keys_and_the_stronger_protection() {
        use Protection::{Checksum, Encryption, None};
        let greeting = greet(7, [1; 16]);
        let mut keys = std::collections::HashSet::new();
        for (dialler, listener, agreed) in [
            (None, None, None),
            (None, Encryption, Encryption),
            (Checksum, None, Checksum),
            (Encryption, Checksum, Encryption),
        ] {
            let (requested, request) = request(&greeting, dialler);
            let admitted = admit(&greeting, &request).unwrap();
            assert_eq!(admitted.purpose, Purpose::Rendezvous);
            let (far, reply) = admitted.reply(listener).unwrap();
            let near = requested.confirm(&reply).unwrap();
            assert_eq!([near.protection, far.protection], [agreed; 2]);
            assert_eq!(near.keys.sending, far.keys.receiving);
            assert_eq!(near.keys.receiving, far.keys.sending);
            assert!(keys.insert(near.keys.sending) && keys.insert(near.keys.receiving));
        }
    }

    #[test]
    fn another_secret_is_refused() {
        let greeting = greet(7, [1; 16]);
        let (requested, request) = request(&greeting, Protection::None);
        let verdict = Admitted::new(&Secret::from_token("theirs"), &greeting, &request);
        assert_eq!(verdict.err(), Some(Rejection::Secret));
        assert_eq!(requested.confirm(&REFUSAL).err(), Some(Rejection::Secret));
    }

    #[test]
    fn a_message_serves_only_once_and_at_one_listener() {
        let greeting = greet(7, [1; 16]);
        let (_, first) = request(&greeting, Protection::None);
        for other in [greet(7, [9; 16]), greet(8, [1; 16])] {
            let verdict = admit(&other, &with_checksum(&other, first));
            assert_eq!(verdict.err(), Some(Rejection::Secret));
        }
        let admitted = admit(&greeting, &first).unwrap();
        let (_, old_reply) = admitted.reply(Protection::None).unwrap();
        let (second, _) = request(&greeting, Protection::None);
        assert_eq!(second.confirm(&old_reply).err(), Some(Rejection::Damaged));
    }

    #[test]
    fn a_changed_request_is_refused_and_damage_is_told_from_a_wrong_secret() {
        let greeting = greet(7, [1; 16]);
        let (_, request) = request(&greeting, Protection::None);
        for at in PREAMBLE_BYTES..REQUEST_BYTES - CHECKSUM_BYTES {
            let mut changed = request;
            changed[at] ^= 1;
            assert_eq!(admit(&greeting, &changed).err(), Some(Rejection::Damaged));
            let verdict = admit(&greeting, &with_checksum(&greeting, changed));
            assert_eq!(verdict.err(), Some(Rejection::Secret), "byte {at}");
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
