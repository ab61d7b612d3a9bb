//! What the ranks of one job know and strangers do not.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::os::Socket;
use crate::types::error::{Error, Result};

/// Random bytes that are used once.
pub(crate) type Nonce = [u8; 16];

/// Bytes from the system's generator.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::System(format!("could not get random bytes: {error}").into()))?;
    Ok(bytes)
}

/// The first `N` bytes of the SHA-256 of `parts`. The first part names the use, so that no two uses collide.
pub(crate) fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let hash = hash.finalize();
    std::array::from_fn(|at| hash[at])
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret {
    bytes: [u8; 16],
    /// Set if other users of this host could know the bytes.
    same_user_only: bool,
}

impl Secret {
    pub fn random() -> Result<Self> {
        random().map(Self::new)
    }

    pub fn from_token(token: &str) -> Self {
        Self::new(digest(&[b"token", token.as_bytes()]))
    }

    fn new(bytes: [u8; 16]) -> Self {
        Self {
            bytes,
            same_user_only: false,
        }
    }

    /// The same secret, valid only between processes of one user on one host.
    pub fn same_user_only(mut self) -> Self {
        self.same_user_only = true;
        self
    }

    /// A secret that takes both this one and `token` to know. Only a token that `is_long` opens it to other users.
    pub fn with_token(self, token: &str, is_long: bool) -> Self {
        Self {
            bytes: digest(&[b"id and token", &self.bytes, token.as_bytes()]),
            same_user_only: self.same_user_only && !is_long,
        }
    }

    /// Whether the process at the other end of `socket` may use this secret.
    pub fn admits(&self, socket: &Socket) -> bool {
        !self.same_user_only || socket.is_same_user()
    }

    /// The pre-shared key of a Noise handshake.
    pub fn pre_shared_key(&self) -> [u8; 32] {
        digest(&[b"handshake", &self.bytes])
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(hidden)")
    }
}
