//! Sends and receives with tags, any source and unknown lengths.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ringfold::raw::Buffers;
use ringfold::{
    Any, Communicator, Element, Error, Memory, Operation, Status, Sum, View, wait_any,
    wait_any_within,
};

use crate::common::ranks::{Links, Ranks, TIME_LIMIT, scaled};
use crate::{assert_fails, everywhere, sum};

/// More elements than are sent before their receive has been posted.
const LONG: usize = 300_000;

fn message(seed: usize, len: usize) -> Vec<u32> {
    (0..len)
        .map(|at| (at * 31 + seed * 7 + len) as u32)
        .collect()
}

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
fn waiting_for_any_names_the_first_to_finish() {
    everywhere(&[2], |mut comm| {
        if comm.rank() == 1 {
            comm.barrier().unwrap();
            [2, 0, 1, 9]
                .into_iter()
                .for_each(|tag| comm.send_message(&tag, 0, tag).unwrap());
            return comm.barrier().unwrap();
        }
        let mut receives =
            Vec::from_iter((0..3).map(|tag| comm.start_receive_message(7_u64, 1, tag)));
        assert_eq!(wait_any_within(&receives, Duration::from_millis(5)), None);
        comm.barrier().unwrap();
        comm.probe(1, 9).unwrap();
        for tag in [2, 0, 1] {
            let first = wait_any(&receives).unwrap();
            assert_eq!(receives.remove(first).wait().unwrap().0, tag);
        }
        assert_eq!(wait_any(&receives), None);

        let never = comm.start_receive([0_u8], 1);
        let barrier = comm.start(Communicator::barrier);
        assert_eq!(
            wait_any([&never as &dyn ringfold::traits::Waitable, &barrier]),
            Some(1)
        );
    });
}

#[test]
fn a_receive_need_not_know_the_length() {
    let words = || BTreeMap::from([("one".to_owned(), vec![1.5]), ("two".to_owned(), vec![])]);
    everywhere(&[2], |comm| {
        if comm.rank() == 0 {
            comm.send_message(&[1.0_f32, 2.0, 3.0], 1, 5).unwrap();
            [0, 9, LONG]
                .into_iter()
                .for_each(|len| comm.send_message(&message(0, len), 1, 6).unwrap());
            comm.send_value(&words(), 1, 7).unwrap();
            return comm.send_value(&7_u8, 1, 8).unwrap();
        }
        let short = comm.receive_message(&mut [0.0_f32; 2], 0, 5).unwrap_err();
        assert!(
            matches!(
                short,
                Error::Length {
                    expected: 3,
                    actual: 2,
                    ..
                }
            ) && !short.is_fatal()
        );
        let mut room = [0.0_f32; 8];
        assert_eq!(comm.receive_message(&mut room, 0, 5).unwrap().len, 3);
        assert_eq!(room[..4], [1.0, 2.0, 3.0, 0.0]);

        let mut vector = vec![1_u32; 5];
        for len in [0, 9] {
            comm.receive_resizing(&mut vector, Any, 6).unwrap();
            assert_eq!(vector, message(0, len));
        }
        assert!(comm.start_receive_resizing(vector, 0, 6).wait().unwrap().0 == message(0, LONG));
        assert_eq!(
            comm.receive_value::<BTreeMap<String, Vec<f64>>>(0, Any)
                .unwrap()
                .0,
            words()
        );
        assert_fails(comm.receive_value::<i8>(0, 8), "not a value of type i8");
    });
}

#[test]
fn a_length_past_the_limit_is_refused_before_anything_is_allocated() {
    let ranks = Ranks::new(1, Links::Shared).with(|_, config| config.message_limit = 100);
    ranks.threads(|comm| {
        comm.send_message(&[1_u8; 101], 0, 0).unwrap();
        let mut vector = Vec::<u8>::new();
        assert_fails(
            comm.receive_resizing(&mut vector, 0, 0),
            "RINGFOLD_MESSAGE_LIMIT",
        );
        assert_eq!(vector.capacity(), 0);
        assert_eq!(
            comm.receive_message(&mut [0_u8; 200], 0, 0).unwrap().len,
            101
        );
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
fn a_receive_that_nobody_waits_for_does_no_harm() {
    let ranks =
        Ranks::new(2, Links::Shared).with(|_, config| config.timeout = Duration::from_secs(1));
    ranks.threads(|mut comm| {
        let peer = 1 - comm.rank();
        let stops = [Some(peer), None].map(|source| comm.start_receive_message([0_u8], source, 1));
        std::thread::sleep(Duration::from_millis(1500));
        assert!(!stops[0].is_done() && !stops[1].is_done());
        assert_eq!(sum(&mut comm, 1), 2);
        comm.cancel_receives();
        comm.barrier().unwrap();
        assert_eq!(
            stops.map(|stop| stop.wait()),
            [Err(Error::Cancelled), Err(Error::Cancelled)]
        );
    });
}

#[test]
fn a_wait_for_any_source_times_out() {
    let returned = Barrier::new(2);
    let ranks =
        Ranks::new(2, Links::Shared).with(|_, config| config.timeout = Duration::from_secs(1));
    ranks.threads(|comm| {
        let outcome = (comm.rank() == 0).then(|| comm.receive_message(&mut [0_u8], Any, 4));
        returned.wait();
        outcome
            .into_iter()
            .for_each(|it| assert_fails(it, "rank 0 waits for any rank"));
    });
}

#[test]
fn closing_cancels_a_receive_at_once() {
    let closed = Barrier::new(2);
    Ranks::new(2, Links::Shared).threads(|comm| {
        if comm.rank() == 0 {
            let stop = comm.start_receive([0_u8], 1);
            let messenger = comm.messenger();
            let start = Instant::now();
            drop(comm);
            assert!(start.elapsed() < TIME_LIMIT / 4);
            assert_eq!(stop.wait(), Err(Error::Cancelled));
            assert!(messenger.send_message(&[0_u8], 1, 0).is_err());
        }
        closed.wait();
    });
}

#[test]
fn a_receive_from_a_rank_that_has_left_fails_only_when_it_is_waited_for() {
    everywhere(&[3], |mut comm| {
        if comm.rank() == 2 {
            return comm.send_message(&message(2, 50_000), 0, 1).unwrap();
        }
        let peer = 1 - comm.rank();
        let stop = comm.start_receive_message([0_u8], 2, 9);
        assert!(stop.is_done_within(TIME_LIMIT));
        if comm.rank() == 0 {
            let mut room = Vec::<u32>::new();
            comm.receive_resizing(&mut room, Any, 1).unwrap();
            assert!(room == message(2, 50_000));
            comm.send(&1_u8, peer).unwrap();
            assert_fails(comm.receive(&mut 0_u8, peer), "rank 2 is lost");
        } else {
            comm.receive(&mut 0_u8, peer).unwrap();
            assert_fails(stop.wait(), "rank 2 is lost");
        }
    });
}

/// What `tokio::time::timeout` does: it polls the future, and drops it.
#[test]
fn a_dropped_receive_swallows_no_message() {
    everywhere(&[2], |mut comm| {
        for len in [3, 20_000, LONG] {
            if comm.rank() == 0 {
                comm.barrier().unwrap();
                (0..2).for_each(|seed| comm.send(&message(seed, len), 1).unwrap());
                continue;
            }
            {
                let early = pin!(comm.start_receive(vec![0_u32; len], 0));
                assert!(
                    early
                        .poll(&mut Context::from_waker(Waker::noop()))
                        .is_pending()
                );
            }
            let late = comm.start_receive(vec![0_u32; len], 0);
            comm.barrier().unwrap();
            assert!(late.is_done_within(TIME_LIMIT));
            drop(late);
            for seed in 0..2 {
                assert!(
                    comm.start_receive(vec![0_u32; len], 0).wait().unwrap() == message(seed, len)
                );
            }
        }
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
fn threads_share_a_messenger_while_the_communicator_is_in_a_collective() {
    everywhere(&[2], |mut comm| {
        let rank = comm.rank();
        let peer = 1 - comm.rank();
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|tag| {
                let messenger = comm.messenger();
                scope.spawn(move || {
                    for round in 0..30 {
                        let len = [1, 9000, LONG][if round == 7 { 2 } else { round % 2 }];
                        let sent =
                            messenger.start_send_message(message(rank + round, len), peer, tag);
                        let mut room = Vec::<u32>::new();
                        messenger.receive_resizing(&mut room, peer, tag).unwrap();
                        assert!(room == message(peer + round, len) && sent.wait().is_ok());
                        if round % 10 == tag as usize + rank {
                            std::thread::sleep(Duration::from_millis(3));
                        }
                    }
                })
            });
            if rank == 1 {
                threads
                    .into_iter()
                    .for_each(|thread| thread.join().unwrap());
            }
            comm.barrier().unwrap();
        });
    });
}

fn raw(buffer: &mut [u32]) -> Buffers<'static> {
    // SAFETY: each test keeps its buffer until the calls that get it have ended.
    Buffers::in_place(unsafe {
        View::from_raw(
            buffer.as_mut_ptr() as usize,
            buffer.len(),
            u32::FORMAT,
            Memory::Host,
        )
    })
}

#[test]
fn a_group_that_sends_from_and_receives_into_one_buffer_swaps() {
    everywhere(&[1, 2], |mut comm| {
        let rank = comm.rank();
        let peer = comm.size() - 1 - comm.rank();
        for (len, shift) in [(5, 0), (50_000, 3), (1 << 20, 0), (1 << 20, 1000)] {
            let mut buffer = [message(rank, len), vec![0; shift]].concat();
            let receive = Operation::receive(raw(&mut buffer[shift..]), peer);
            comm.group([receive, Operation::send(raw(&mut buffer[..len]), peer)])
                .unwrap();
            assert!(buffer[shift..] == message(peer, len));
        }
    });
}

#[test]
fn started_transfers_on_one_buffer_swap_or_are_refused() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let rank = comm.rank();
        let peer = 1 - comm.rank();
        let mut buffer = message(rank, LONG);
        let mut send =
            || comm.start_transfers((), |_| vec![Operation::send(raw(&mut buffer), peer)]);
        let sent = send();
        let again = raw(&mut buffer[7..]);
        let room = raw(&mut buffer);
        let received = comm.start_transfers((), |_| vec![Operation::receive(room, peer)]);
        assert_fails(comm.send(again, peer), "overlaps that of a receive");
        assert!(sent.wait().is_ok() && received.wait().is_ok() && buffer == message(peer, LONG));

        let send = Operation::send(raw(&mut buffer), peer);
        let all_reduce = Operation::all_reduce(raw(&mut buffer), ringfold::Operator::Sum);
        assert_fails(
            comm.group([send, all_reduce]),
            "overlaps a buffer of all_reduce",
        );
    });
}

#[test]
fn a_scope_lends_buffers_to_background_work() {
    everywhere(&[1, 3], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let next = (rank + 1) % size;
        let previous = (rank + size - 1) % size;
        for len in [2, LONG] {
            let ours = message(rank, len);
            let mut first = vec![0_u32; len];
            let mut second = vec![0_u32; len + 1];
            let mut status = Status::default();
            let mut total = 1_u64;
            let outcome = comm.scope(|scope| {
                let received = scope.start_receive(&mut first, previous);
                _ = scope.start_send(&ours, next);
                _ = scope.start(|comm| comm.all_reduce(&mut total, Sum));
                std::mem::forget(scope.start_group([
                    Operation::receive_message(&mut second, Any, 3, &mut status),
                    Operation::send(&ours[1..], next).tagged(3),
                ]));
                Ok(received.wait()?[1])
            });
            assert_eq!(
                (outcome, total),
                (Ok(message(previous, len)[1]), size as u64)
            );
            assert!(status.source == previous && second[..status.len] == first[1..]);
        }
    });
}

#[test]
fn a_scope_that_fails_or_panics_takes_its_buffers_back() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let peer = 1 - comm.rank();
        let mut room = [0_u8];
        let outcome = comm.scope(|scope| {
            _ = scope.start_receive(&mut room, peer);
            _ = scope.start_send(&[1_u8], 2);
            Ok(())
        });
        assert_fails(outcome, "no rank 2");
        assert_eq!(sum(&mut comm, 1), 2);
        if comm.rank() == 0 {
            let panicking = std::panic::AssertUnwindSafe(|| {
                comm.scope::<()>(|scope| {
                    _ = scope.start_receive(&mut room, peer);
                    panic!("on purpose")
                })
            });
            assert!(std::panic::catch_unwind(panicking).is_err());
        }
        assert_fails(comm.barrier(), "rank 0 is lost: it panicked");
    });
}

#[test]
fn a_wait_for_any_source_names_a_rank_that_has_crashed() {
    let ranks =
        Ranks::new(3, Links::Shared).with(|_, config| config.timeout = Duration::from_secs(4));
    ranks.processes(|mut comm| {
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            comm.send_message(&7_u8, 0, 0).unwrap();
            return std::mem::forget(comm); // The process exits without a goodbye.
        }
        if comm.rank() == 0 {
            assert_eq!(comm.receive_message(&mut 0_u8, Any, Any).unwrap().source, 2);
        }
        assert_fails(comm.receive_message(&mut 0_u8, Any, Any), "rank 2 is lost");
    });
}
