//! Records: the unit in which a stream's bytes are encrypted or checksummed. This module does no I/O.
//!
//! ```text
//! length   4 bytes           of the body, from 1 byte to 1 MiB
//! check    4 bytes           CRC-32C of the length and of the record's position in the stream
//! tags     16 or 4 bytes     for each piece of the body: its AES-GCM tag, or its CRC-32C
//! body     `length` bytes    in pieces of 64 KiB, which several cores can process at once
//! ```
//!
//! The length has a check of its own, because a receiver that believed a damaged length would wait for
//! bytes that never come. The tags come first, so that the body can be read straight into its destination.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crc_fast::crc32_iscsi as crc32c;
use serde::{Deserialize, Serialize};

pub(crate) use super::cipher::Key;
use super::cipher::{self, Cipher};
use super::helpers::Helpers;

pub(super) const RECORD_HEADER_BYTES: usize = 8;
pub(super) const LONGEST_BODY: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;
const CHECKSUM_BYTES: usize = 4;

/// A key encrypts this many pieces, which is at most 64 GiB. That is far within the limits of AES-GCM.
const PIECES_PER_KEY: u64 = if cfg!(test) { 50 } else { 1 << 20 };

/// How the data between two ranks are protected. A later variant protects more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Protection {
    /// The data do not leave the host: they go through shared memory or over loopback.
    None,
    /// A CRC-32C detects damage. Whoever is on the path can read the data, and can change them on purpose.
    Checksum,
    /// AES-256-GCM hides the data, and detects any change.
    Encryption,
}

impl Protection {
    /// What the setting `encrypt` means for a connection.
    pub(crate) fn between_ranks(stays_on_host: bool, encrypt: bool) -> Self {
        if stays_on_host {
            Self::None
        } else if encrypt {
            Self::Encryption
        } else {
            Self::Checksum
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Checksum => "checksum (CRC-32C)",
            Self::Encryption => "encryption (AES-256-GCM)",
        })
    }
}

/// A record differs from what its sender wrote.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Damaged;

/// The lengths of a record's two parts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// The header and the tags.
    pub prefix: usize,
    pub body: usize,
}

/// Writes or reads the records of one direction of a connection.
pub(super) struct Codec {
    /// `None` if records carry a checksum.
    cipher: Option<Cipher>,
    /// The number of pieces so far, which is the nonce of the next.
    pieces: u64,
    rekey_at: u64,
    pub helpers: Helpers,
}

impl Codec {
    /// `None` if the bytes travel as they are.
    pub fn new(protection: Protection, key: &Key) -> Option<Self> {
        let cipher = match protection {
            Protection::None => return None,
            Protection::Checksum => None,
            Protection::Encryption => Some(Cipher::new(key)),
        };
        Some(Self {
            cipher,
            pieces: 0,
            rekey_at: PIECES_PER_KEY,
            helpers: Helpers::default(),
        })
    }

    /// Appends `bytes` to `encoded` as records. With checksums a body is not changed, so the last one is returned
    /// instead of being copied. The caller must send it right after `encoded`.
    pub fn seal<'b>(&mut self, bytes: &'b [u8], encoded: &mut Vec<u8>) -> &'b [u8] {
        let mut uncopied: &[u8] = &[];
        for body in bytes.chunks(LONGEST_BODY) {
            encoded.extend_from_slice(uncopied);
            let length = body.len() as u32;
            encoded.extend_from_slice(&length.to_le_bytes());
            encoded.extend_from_slice(&self.check_of(length));
            match &self.cipher {
                None => {
                    for piece in body.chunks(PIECE_BYTES) {
                        encoded.extend_from_slice(&crc32c(piece).to_le_bytes());
                    }
                    uncopied = body;
                }
                Some(cipher) => self.encrypt(cipher, body, encoded),
            }
            self.advance(body.len());
        }
        uncopied
    }

    fn encrypt(&self, cipher: &Cipher, body: &[u8], encoded: &mut Vec<u8>) {
        let start = encoded.len();
        let length = body.len();
        let tag_bytes = self.tag_bytes(length);
        encoded.resize(start + tag_bytes, 0);
        encoded.extend_from_slice(body);
        let (tags, body) = encoded[start..].split_at_mut(tag_bytes);
        let pieces = body
            .chunks_mut(PIECE_BYTES)
            .zip(tags.chunks_mut(cipher::TAG_BYTES));
        self.helpers
            .for_each(length, pieces.enumerate(), |(nth, (piece, tag))| {
                tag.copy_from_slice(&cipher.encrypt(self.pieces + nth as u64, piece));
            });
    }

    /// The layout of the next record, if `encoded` holds its header.
    pub fn layout(&self, encoded: &[u8]) -> Result<Option<Layout>, Damaged> {
        let Some(&[a, b, c, d, ref check @ ..]) = encoded.first_chunk::<RECORD_HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_le_bytes([a, b, c, d]);
        let body = length as usize;
        if *check != self.check_of(length) || !(1..=LONGEST_BODY).contains(&body) {
            return Err(Damaged);
        }
        let prefix = RECORD_HEADER_BYTES + self.tag_bytes(body);
        Ok(Some(Layout { prefix, body }))
    }

    /// Verifies the next record, whose parts have the lengths that `layout` gave, and decrypts it in place.
    pub fn open(&mut self, prefix: &[u8], body: &mut [u8]) -> Result<(), Damaged> {
        let tags = &prefix[RECORD_HEADER_BYTES..];
        let length = body.len();
        let pieces = body.chunks_mut(PIECE_BYTES);
        let is_intact = match &self.cipher {
            None => pieces
                .zip(tags.chunks(CHECKSUM_BYTES))
                .all(|(piece, tag)| crc32c(piece).to_le_bytes() == tag),
            Some(cipher) => {
                let pieces = pieces.zip(tags.chunks(cipher::TAG_BYTES)).enumerate();
                let is_intact = AtomicBool::new(true);
                self.helpers
                    .for_each(length, pieces, |(nth, (piece, tag))| {
                        if !cipher.decrypt(self.pieces + nth as u64, piece, tag) {
                            is_intact.store(false, Relaxed);
                        }
                    });
                is_intact.into_inner()
            }
        };
        if !is_intact {
            return Err(Damaged);
        }
        self.advance(length);
        Ok(())
    }

    fn check_of(&self, length: u32) -> [u8; 4] {
        let mut covered = [0; 12];
        covered[..8].copy_from_slice(&self.pieces.to_le_bytes());
        covered[8..].copy_from_slice(&length.to_le_bytes());
        crc32c(&covered).to_le_bytes()
    }

    fn tag_bytes(&self, body: usize) -> usize {
        let each = match self.cipher {
            None => CHECKSUM_BYTES,
            Some(_) => cipher::TAG_BYTES,
        };
        body.div_ceil(PIECE_BYTES) * each
    }

    /// Counts a record. Both ends change keys after the same one.
    fn advance(&mut self, body: usize) {
        self.pieces += body.div_ceil(PIECE_BYTES) as u64;
        if self.pieces >= self.rekey_at {
            self.rekey_at = self.pieces + PIECES_PER_KEY;
            self.cipher = self.cipher.as_ref().map(Cipher::rekeyed);
        }
    }
}
