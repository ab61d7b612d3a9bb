//! Which receive gets which message.

use ringfold::{Any, Error, Operation, Sum};

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks, scaled};
use crate::{assert_fails, everywhere};

#[test]
fn each_receive_gets_the_message_with_its_tag() {
    everywhere(&[2], |comm| {
        for tags in [[65_538, 131_073], [1, 2], [1 << 63, 0]] {
            for len in [4, LONG] {
                if comm.rank() == 0 {
                    let sends =
                        [0, 1].map(|at| comm.start_send_message(message(at, len), 1, tags[at]));
                    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
                    continue;
                }
                for at in [1, 0] {
                    let mut room = vec![0_u32; len];
                    comm.transfer(Operation::receive(&mut room, 0).tagged(tags[at]))
                        .unwrap();
                    assert!(room == message(at, len));
                }
            }
        }
    });
}

#[test]
fn sources_take_turns() {
    everywhere(&[4], |mut comm| {
        let rank = comm.rank();
        if rank > 0 {
            (0..50).for_each(|at| comm.send_message(&[rank as u64, at], 0, at).unwrap());
        } else {
            (1..4).for_each(|source| _ = comm.probe(source, 49).unwrap());
            for turn in 0..150 {
                let probed = comm.probe(Any, Any).unwrap();
                let mut room = [0_u64; 5];
                let status = comm.receive_message(&mut room, Any, Any).unwrap();
                assert_eq!(status, probed);
                assert_eq!(
                    (status.source, status.tag, status.len),
                    (1 + turn % 3, turn as u64 / 3, 2)
                );
                assert_eq!(room, [status.source as u64, status.tag, 0, 0, 0]);
            }
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn very_many_receives_are_matched_in_any_order() {
    let count = scaled(20_000, 2000);
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        if comm.rank() == 0 {
            comm.barrier().unwrap();
            return (0..count)
                .rev()
                .for_each(|tag| comm.send_message(&!tag, 1, tag).unwrap());
        }
        let receives =
            Vec::from_iter((0..count).map(|tag| comm.start_receive_message(0_u64, 0, tag)));
        comm.barrier().unwrap();
        assert!(
            receives
                .into_iter()
                .zip(0..)
                .all(|(it, tag)| it.wait().unwrap().0 == !tag)
        );
    });
}

#[test]
fn unclaimed_messages_are_buffered_up_to_the_bound_and_hold_up_no_other() {
    const LEN: usize = (64 << 10) / 4;
    // Each counts for its payload and 128 bytes.
    const FITTING: usize = (4 << 20) / (4 * LEN + 128);
    everywhere(&[2], |mut comm| {
        for _ in 0..2 {
            if comm.rank() == 0 {
                (0..FITTING).for_each(|at| comm.send_message(&message(at, LEN), 1, 1).unwrap());
                let waiting = comm.start_send_message(message(FITTING, LEN), 1, 1);
                comm.barrier().unwrap();
                comm.send_message(&message(0, LEN), 1, 2).unwrap();
                assert!(!waiting.is_done());
                comm.barrier().unwrap();
                waiting.wait().unwrap();
            } else {
                comm.barrier().unwrap();
                let mut room = vec![0_u32; LEN];
                comm.receive_message(&mut room, 0, 2).unwrap();
                comm.barrier().unwrap();
                for at in 0..=FITTING {
                    comm.receive_message(&mut room, 0, 1).unwrap();
                    assert!(room == message(at, LEN));
                }
            }
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn a_mismatch_says_who_sent_and_who_received() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let outcome = match comm.rank() {
            0 => comm.receive_message(&mut [0_i32; 3], Any, Any).map(drop),
            _ => comm
                .send_message(&[1.0_f32; 3], 0, 1 << 40)
                .and_then(|()| comm.barrier()),
        };
        assert_fails(
            outcome,
            "rank 1 sent it by send_receive(3 × f32, tag 1099511627776), but rank 0 received it by \
             send_receive(3 × i32",
        );
    });
}

#[test]
fn the_tag_of_a_collective_is_a_part_of_its_signature() {
    for tags in [[1, 2], [65_538, 131_073], [1 << 40, 1 << 41], [0, 1]] {
        Ranks::new(2, Links::Shared).threads(|mut comm| {
            let mut all_reduce = |tag| {
                let mut term = 1_u32;
                comm.run(Operation::all_reduce(&mut term, Sum).tagged(tag))
                    .map(|()| term)
            };
            assert_eq!(tags.map(&mut all_reduce), [Ok(2), Ok(2)]);
            let tag = tags[comm.rank()];
            let error = comm
                .run(Operation::all_reduce(&mut 1_u32, Sum).tagged(tag))
                .unwrap_err();
            assert!(
                matches!(error, Error::Mismatch { .. }) && error.to_string().contains("tag"),
                "{error}"
            );
        });
    }
}
