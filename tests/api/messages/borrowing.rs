//! Transfers that share a buffer, or borrow one in a scope.

use ringfold::raw::Buffers;
use ringfold::{Any, Element, Memory, Operation, Status, Sum, View};

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks};
use crate::{assert_fails, everywhere, sum};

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
