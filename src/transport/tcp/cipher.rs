//! AES-256-GCM, with the nonces and the change of keys that the Noise specification prescribes.
//!
//! Two libraries implement it. graviola is several times faster, but needs a recent processor. Both give
//! the same bytes, so the two ends of a connection need not use the same one.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};

pub(super) const TAG_BYTES: usize = 16;

pub(crate) type Key = [u8; 32];
pub(super) type Tag = [u8; TAG_BYTES];

pub(super) enum Cipher {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Fast(Box<graviola::aead::AesGcm>),
    Portable(Box<Aes256Gcm>),
}

impl Cipher {
    pub fn new(key: &Key) -> Self {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if graviola::util::is_cpu_supported() {
            return Self::Fast(Box::new(graviola::aead::AesGcm::new(key)));
        }
        Self::portable(key)
    }

    fn portable(key: &Key) -> Self {
        Self::Portable(Box::new(Aes256Gcm::new(key.into())))
    }

    /// Encrypts `bytes` in place. No `counter` may be used twice with one key.
    pub fn encrypt(&self, counter: u64, bytes: &mut [u8]) -> Tag {
        let nonce = nonce(counter);
        match self {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            Self::Fast(cipher) => {
                let mut tag = Tag::default();
                cipher.encrypt(&nonce, &[], bytes, &mut tag);
                tag
            }
            Self::Portable(cipher) => cipher
                .encrypt_inout_detached(&nonce.into(), &[], bytes.into())
                .expect("a record is far shorter than GCM's limit")
                .into(),
        }
    }

    /// Decrypts `bytes` in place, and says whether they are authentic.
    pub fn decrypt(&self, counter: u64, bytes: &mut [u8], tag: &[u8]) -> bool {
        let nonce = nonce(counter);
        match self {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            Self::Fast(cipher) => cipher.decrypt(&nonce, &[], bytes, tag).is_ok(),
            Self::Portable(cipher) => tag.try_into().is_ok_and(|tag| {
                cipher
                    .decrypt_inout_detached(&nonce.into(), &[], bytes.into(), tag)
                    .is_ok()
            }),
        }
    }

    /// The cipher with the next key. The old key cannot be computed from the new one.
    pub fn rekeyed(&self) -> Self {
        let mut key = Key::default();
        self.encrypt(u64::MAX, &mut key);
        Self::new(&key)
    }
}

fn nonce(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    nonce
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_libraries_speak_noise_before_and_after_a_change_of_keys() {
        let builder = || snow::Builder::new("Noise_NN_25519_AESGCM_SHA256".parse().unwrap());
        let mut near = builder().build_initiator().unwrap();
        let mut far = builder().build_responder().unwrap();
        let mut encoded = [0; 1024];
        let length = near.write_message(&[], &mut encoded).unwrap();
        far.read_message(&encoded[..length], &mut []).unwrap();
        let length = far.write_message(&[], &mut encoded).unwrap();
        near.read_message(&encoded[..length], &mut []).unwrap();

        let (key, _) = near.dangerously_get_raw_split();
        let mut reference = near.into_transport_mode().unwrap();
        let mut ciphers = [Cipher::new(&key), Cipher::portable(&key)];
        let plain = Vec::from_iter((0..777).map(|at| (at * 5) as u8));
        for counter in 0..4 {
            let length = reference.write_message(&plain, &mut encoded).unwrap();
            let (expected, tag) = encoded[..length].split_at(plain.len());
            for cipher in &ciphers {
                let mut bytes = plain.clone();
                assert_eq!(cipher.encrypt(counter, &mut bytes), tag);
                assert_eq!(bytes, expected);
                assert!(!cipher.decrypt(counter + 1, &mut bytes.clone(), tag));
                assert!(cipher.decrypt(counter, &mut bytes, tag));
                assert_eq!(bytes, plain);
            }
            if counter == 1 {
                reference.rekey_outgoing();
                ciphers = ciphers.map(|cipher| cipher.rekeyed());
            }
        }
    }
}
