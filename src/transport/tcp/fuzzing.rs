//! The fuzz target for records.

use std::io::{ErrorKind, Read};

use super::record::{Codec, Protection};
use super::stream::{ReadError, Receiver};

/// The input chooses some records, how the socket cuts them, how the caller reads, and what is changed on
/// the way. The receiver must return a prefix of what was sent, and all of it exactly if nothing was changed.
pub fn records(input: &[u8]) {
    let Some((&[mode, records, cut, room], rest)) = input.split_first_chunk() else {
        return;
    };
    let protection = [Protection::Checksum, Protection::Encryption][usize::from(mode & 1)];
    let codec = || Codec::new(protection, &[7; 32]).expect("both protections have a codec");
    let (lengths, changes) = rest.split_at(rest.len().min(usize::from(records % 6)));

    let mut sender = codec();
    let mut sent = Vec::new();
    let mut encoded = Vec::new();
    for &length in lengths {
        let start = sent.len();
        sent.extend(input.repeat(scale(length).div_ceil(input.len())));
        sent.truncate(start + scale(length));
        let tail = sender.seal(&sent[start..], &mut encoded);
        encoded.extend_from_slice(tail);
    }
    let original = encoded.clone();
    match mode & 6 {
        0 => encoded.extend_from_slice(changes),
        // Up to three bytes change. More could, with a search, be made to match a checksum.
        _ => {
            for change in changes.chunks_exact(3).take(3) {
                let at = scale(change[0]) + usize::from(change[1]) - 1;
                encoded
                    .get_mut(at)
                    .into_iter()
                    .for_each(|it| *it ^= change[2]);
            }
        }
    }

    let mut receiver = Receiver::new(codec());
    let mut unread = &encoded[..];
    let mut received = vec![0; encoded.len() + 1];
    let mut count = 0;
    let mut blocks = false;
    let is_clean = loop {
        let socket = |buffer: &mut [u8]| {
            blocks = !blocks;
            if blocks {
                return Err(ErrorKind::WouldBlock.into());
            }
            let most = buffer.len().min(scale(cut).max(encoded.len() / 200));
            unread.read(&mut buffer[..most])
        };
        let end = received
            .len()
            .min(count + scale(room).max(encoded.len() / 200));
        match receiver.read(socket, &mut received[count..end], mode & 8 != 0) {
            Ok(0) => break true,
            Ok(more) => count += more,
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => break false,
        }
    };
    assert!(sent.starts_with(&received[..count]));
    assert_eq!(is_clean, encoded == original);
    assert!(!is_clean || count == sent.len());
}

/// Maps a byte to a length from 1 to about 130,000.
fn scale(byte: u8) -> usize {
    let byte = usize::from(byte);
    1 + byte + byte.pow(3) / 128
}
