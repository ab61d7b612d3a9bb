//! The Noise handshake `NNpsk0`, as the `snow` crate implements it.
//!
//! The initiator and the responder send one message each. Both need the same pre-shared key, and each
//! adds a fresh X25519 key. So a recording cannot be decrypted later, even by someone who has the secret.

use snow::{Builder, HandshakeState};

use super::secret::Secret;
use crate::transport::tcp::stream::Keys;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// What a message adds to its payload: a public key and a tag.
pub(super) const OVERHEAD: usize = 32 + 16;

/// One side of a handshake.
pub(super) struct Noise(Box<HandshakeState>);

impl Noise {
    /// The side that writes first. The handshake succeeds only if both sides give the same `context`.
    pub fn initiator(secret: &Secret, context: &[u8]) -> Self {
        Self::new(secret, context, true)
    }

    pub fn responder(secret: &Secret, context: &[u8]) -> Self {
        Self::new(secret, context, false)
    }

    fn new(secret: &Secret, context: &[u8], is_initiator: bool) -> Self {
        let key = secret.pre_shared_key();
        let build = || {
            let builder = Builder::new(PROTOCOL.parse()?)
                .psk(0, &key)?
                .prologue(context)?;
            if is_initiator {
                builder.build_initiator()
            } else {
                builder.build_responder()
            }
        };
        Self(Box::new(build().expect("snow is built with this protocol")))
    }

    /// This side's message. It fails only if the system gives no random bytes.
    pub fn write(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut message = vec![0; OVERHEAD + payload.len()];
        self.0.write_message(payload, &mut message).ok()?;
        Some(message)
    }

    /// The payload of the other side's message, if that is authentic.
    pub fn read(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let mut payload = vec![0; message.len().checked_sub(OVERHEAD)?];
        self.0.read_message(message, &mut payload).ok()?;
        Some(payload)
    }

    /// The keys of the connection, after both messages. snow's own transport would copy every byte and
    /// use one core, so streams apply the same cipher themselves.
    pub fn into_keys(mut self) -> Keys {
        let (first, second) = self.0.dangerously_get_raw_split();
        if self.0.is_initiator() {
            Keys {
                sending: first,
                receiving: second,
            }
        } else {
            Keys {
                sending: second,
                receiving: first,
            }
        }
    }
}
