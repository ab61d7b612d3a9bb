use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::helpers::Helpers;
use super::link::TcpLink;
use super::record::{Codec, Protection};
use super::stream::{Keys, ReadError, Receiver, Stream, is_damage};
use crate::os::Socket;
use crate::transport::Header;
use crate::transport::thread_pool::ThreadPool;

const PROTECTED: [Protection; 2] = [Protection::Checksum, Protection::Encryption];

fn keys(sending: u8, receiving: u8) -> Keys {
    Keys {
        sending: [sending; 32],
        receiving: [receiving; 32],
    }
}

/// Both ends of a stream over so many loopback connections.
pub(crate) fn pair(sockets: usize, protection: Protection) -> [Stream; 2] {
    let one = |_| {
        let (near, far) = Socket::tcp_pair().unwrap();
        [
            Stream::new(near, protection, &keys(1, 2)),
            Stream::new(far, protection, &keys(2, 1)),
        ]
    };
    let join = |[mut near, mut far]: [Stream; 2], [more_near, more_far]: [Stream; 2]| {
        near.join(more_near);
        far.join(more_far);
        [near, far]
    };
    (0..sockets).map(one).reduce(join).unwrap()
}

fn data(bytes: usize, seed: usize) -> Vec<u8> {
    let pattern = Vec::from_iter((0..4099).map(|at| (at * 7 + at / 251 + seed) as u8));
    let mut data = pattern.repeat(bytes / pattern.len() + 1);
    data.truncate(bytes);
    data
}

fn codec(protection: Protection) -> Codec {
    Codec::new(protection, &[9; 32]).unwrap()
}

fn seal(codec: &mut Codec, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    let tail = codec.seal(bytes, &mut encoded);
    [&encoded, tail].concat()
}

/// What a receiver returns from `encoded`, which arrives `step` bytes at a time, and how the stream ends.
fn open(protection: Protection, mut encoded: &[u8], step: usize) -> (Vec<u8>, &'static str) {
    let mut receiver = Receiver::new(codec(protection));
    let mut target = vec![0; encoded.len()];
    let mut received = 0;
    let mut blocks = false;
    let end = loop {
        let source = |buffer: &mut [u8]| {
            blocks = !blocks;
            if blocks {
                return Err(ErrorKind::WouldBlock.into());
            }
            let count = buffer.len().min(step);
            io::Read::read(&mut encoded, &mut buffer[..count])
        };
        match receiver.read(source, &mut target[received..], true) {
            Ok(0) => break "closed",
            Ok(count) => received += count,
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Err(ReadError::Io(_)) => break "cut short",
            Err(ReadError::Damaged) => break "damaged",
        }
    };
    target.truncate(received);
    (target, end)
}

#[test]
fn records_of_any_length_arrive_whole_however_the_socket_cuts_them() {
    let lengths = [1, 24, 2039, 2041, 16383, 16384, 65536, 65537, 3, 3 << 20, 7];
    for protection in PROTECTED {
        let mut sender = codec(protection);
        let bodies = lengths.map(|length| data(length, length));
        let encoded = bodies.each_ref().map(|body| seal(&mut sender, body));
        for step in [997, 70_000, usize::MAX] {
            let (received, end) = open(protection, &encoded.concat(), step);
            assert!(received == bodies.concat(), "{protection}, step {step}");
            assert_eq!(end, "closed");
        }
        let short = encoded[..4].concat();
        assert_eq!(open(protection, &short, 1).0, bodies[..4].concat());
        assert_eq!(open(protection, &short[..40], 1).1, "cut short");
    }
}

#[test]
fn any_changed_bit_is_damage_and_no_byte_of_its_record_is_returned() {
    for protection in PROTECTED {
        let mut sender = codec(protection);
        let first = seal(&mut sender, &data(10, 0));
        for (length, stride) in [(40, 1), (150_000, 20_011)] {
            let mut sender = codec(protection);
            seal(&mut sender, &data(10, 0));
            let second = seal(&mut sender, &data(length, 1));
            let prefix_bits = 8 * (second.len() - length);
            for bit in (0..prefix_bits).chain((prefix_bits..8 * second.len()).step_by(stride)) {
                let mut encoded = [&first[..], &second].concat();
                encoded[first.len() + bit / 8] ^= 1 << (bit % 8);
                let outcome = open(protection, &encoded, usize::MAX);
                assert_eq!(outcome, (data(10, 0), "damaged"), "{protection}, bit {bit}");
            }
        }
    }
}

#[test]
fn a_record_that_is_repeated_or_left_out_is_damage() {
    for protection in PROTECTED {
        let mut sender = codec(protection);
        let [a, _, c] = [0, 1, 2].map(|seed| seal(&mut sender, &data(30, seed)));
        for encoded in [[&a[..], &a].concat(), [&a[..], &c].concat()] {
            assert_eq!(open(protection, &encoded, 64), (data(30, 0), "damaged"));
        }
    }
}

#[test]
fn encrypted_records_hide_their_bytes_and_never_repeat() {
    let mut sender = codec(Protection::Encryption);
    let zeros = vec![0; 128 << 10];
    let encoded = Vec::from_iter((0..60).map(|_| seal(&mut sender, &zeros)));
    let piece_ends = encoded.iter().flat_map(|record| {
        let body = &record[record.len() - zeros.len()..];
        body.chunks(64 << 10).map(|piece| &piece[..16])
    });
    let distinct = std::collections::HashSet::<&[u8]>::from_iter(piece_ends);
    assert_eq!(distinct.len(), 120);
    assert!(!distinct.contains(&zeros[..16]));
}

#[test]
fn helpers_write_the_same_records_as_one_core_and_find_the_same_damage() {
    let pool = Arc::new(ThreadPool::of(3).unwrap());
    let with_helpers = || {
        let mut codec = codec(Protection::Encryption);
        codec.helpers = Helpers::of(Arc::clone(&pool));
        codec
    };
    let body = data(1_000_000, 0);
    let encoded = seal(&mut with_helpers(), &body);
    assert!(encoded == seal(&mut codec(Protection::Encryption), &body));
    for changed in [None, Some(5), Some(500_000), Some(999_999)] {
        let mut record = encoded.clone();
        let (prefix, bytes) = record.split_at_mut(encoded.len() - body.len());
        changed.into_iter().for_each(|at| bytes[at] ^= 1);
        let outcome = with_helpers().open(prefix, bytes);
        assert_eq!(outcome.is_ok(), changed.is_none());
        assert_eq!(*bytes == *body, changed.is_none());
    }
    assert_eq!(pool.calls.load(Relaxed), 5);
}

#[test]
fn a_link_delivers_through_a_backlog_under_every_protection() {
    let sizes = [0, 8, 2049, 16384, 300_000, 5, 2 << 20, 2 << 20, 2 << 20, 9];
    for protection in [Protection::None, PROTECTED[0], PROTECTED[1]] {
        for sockets in [1, 3] {
            let [mut near, mut far] = pair(sockets, protection).map(TcpLink::new);
            let header = |number: usize| Header {
                sequence: number as u32,
                position: 0,
                signature: [1, 2],
            };
            for (number, &bytes) in sizes.iter().enumerate() {
                near.send(&header(number), &data(bytes, number), number % 3 == 0)
                    .unwrap();
            }
            for (number, &bytes) in sizes.iter().enumerate() {
                let mut destination = vec![0; bytes];
                let payload = loop {
                    near.flush().unwrap();
                    let destination = (number % 2 == 0).then_some(&mut destination[..]);
                    if let Some(payload) = far.receive(&header(number), bytes, destination).unwrap()
                    {
                        // SAFETY: the payload has `bytes` bytes until it is released.
                        break unsafe { std::slice::from_raw_parts(payload, bytes) };
                    }
                };
                assert!(payload == data(bytes, number), "{protection}, {number}");
                far.release();
            }
        }
    }
}

#[test]
fn damage_names_both_addresses() {
    let (near, far) = Socket::tcp_pair().unwrap();
    let mut near = Stream::new(near, Protection::Encryption, &keys(1, 2));
    let mut far = Stream::new(far, Protection::Encryption, &keys(2, 3));
    near.send(b"weights").unwrap();
    let error = loop {
        match far.read(&mut [0; 16]).unwrap_err() {
            error if error.kind() == ErrorKind::WouldBlock => {}
            error => break error,
        }
    };
    assert!(is_damage(&error));
    assert_eq!(
        error.to_string(),
        "a record from 127.0.0.1 to 127.0.0.1 failed its authentication"
    );
}
