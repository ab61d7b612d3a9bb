//! Work that goes on in the background.

use std::pin::pin;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ringfold::{Communicator, Error, Operation, Operator, Pending, Sum};

use crate::common::ranks::{Links, Ranks, TIME_LIMIT};
use crate::common::reference::{reduced, samples};
use crate::{assert_fails, everywhere, sum};

/// More elements than any queue or socket holds.
const LONG: usize = 3 << 20;

fn message(from: usize, len: usize) -> Vec<u32> {
    (0..len)
        .map(|at| (at * 31 + from * 7 + len) as u32)
        .collect()
}

fn start_sum(comm: &mut Communicator, len: usize) -> Pending<Vec<i32>> {
    let mut buffer = samples(comm.rank(), len, 1);
    comm.start(move |comm| comm.all_reduce(&mut buffer, Sum).map(|()| buffer))
}

fn the_sum(size: usize, len: usize) -> Vec<i32> {
    reduced(Operator::Sum, size, len, 1)
}

#[test]
fn started_collectives_keep_their_order_with_blocking_ones() {
    everywhere(&[1, 3], |mut comm| {
        for round in 0..20 {
            let lengths = [1 + round, if round == 0 { 200_000 } else { 50 }, 7];
            let results = lengths.map(|len| match (round + comm.rank()) % 3 {
                0 => {
                    let mut buffer = samples(comm.rank(), len, 1);
                    comm.group([Operation::all_reduce(&mut buffer, Sum)])
                        .unwrap();
                    Err(buffer)
                }
                _ => Ok(start_sum(&mut comm, len)),
            });
            assert_eq!(sum(&mut comm, round), comm.size() * round);
            for (result, len) in results.into_iter().zip(lengths).rev() {
                assert!(result.as_ref().map_or(true, Pending::is_done));
                assert_eq!(
                    result.map_or_else(|done| done, |it| it.wait().unwrap()),
                    the_sum(comm.size(), len)
                );
            }
        }
    });
}

#[test]
fn work_progresses_while_its_caller_is_elsewhere() {
    for links in Links::ALL {
        let barrier = Barrier::new(2);
        Ranks::new(2, links).threads(|mut comm| {
            if comm.rank() == 0 {
                let pending = (
                    start_sum(&mut comm, 500_000),
                    comm.start_receive(vec![0; LONG], 1),
                );
                assert!(
                    !pending.0.is_done_within(Duration::from_millis(20)) && !pending.1.is_done()
                );
                barrier.wait();
                barrier.wait();
                assert_eq!(pending.0.wait().unwrap(), the_sum(2, 500_000));
                assert!(pending.1.wait().unwrap() == message(1, LONG));
            } else {
                barrier.wait();
                comm.send(&message(1, LONG), 0).unwrap();
                comm.all_reduce(&mut samples::<i32>(1, 500_000, 1), Sum)
                    .unwrap();
                barrier.wait();
            }
        });
    }
}

#[test]
fn a_ring_of_send_then_receive_finishes_at_any_size() {
    everywhere(&[2, 3], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let next = (rank + 1) % size;
        let previous = (rank + size - 1) % size;
        for len in [0, 1, LONG] {
            let sent = comm.start_send(message(rank, len), next);
            assert_eq!(sum(&mut comm, 1), size);
            assert_eq!(start_sum(&mut comm, 9).wait().unwrap(), the_sum(size, 9));
            let received = comm.start_receive(vec![0_u32; len], previous);
            assert_eq!(sent.wait().unwrap().len(), len);
            assert!(received.wait().unwrap() == message(previous, len));
        }
    });
}

#[test]
fn transfers_keep_their_order_whether_started_or_blocking() {
    everywhere(&[2], |mut comm| {
        let rank = comm.rank();
        let peer = 1 - comm.rank();
        let _first = comm.start_send(message(rank, LONG), peer);
        let _second = comm.start_send(message(rank, 2), peer);
        let mut first = vec![0_u32; LONG];
        let mut third = [0_u32; 3];
        let mut total = [1];
        comm.receive(&mut first, peer).unwrap();
        let second = comm.start_receive([0_u32; 2], peer);
        let ours = message(rank, 3);
        let group = [
            Operation::receive(&mut third, peer),
            Operation::all_reduce(&mut total, Sum),
        ];
        comm.group(group.into_iter().chain([Operation::send(&ours, peer)]))
            .unwrap();
        assert!(first == message(peer, LONG));
        assert_eq!(
            [&second.wait().unwrap()[..], &third],
            [message(peer, 2), message(peer, 3)]
        );
        assert_eq!(total, [2]);

        comm.synchronize().unwrap();
        comm.group([
            Operation::send(&total, peer),
            Operation::receive(&mut [0], peer),
        ])
        .unwrap();
    });
}

#[test]
fn a_send_ends_before_a_later_one_that_nobody_receives_yet() {
    everywhere(&[2], |mut comm| {
        if comm.rank() == 0 {
            let [short, long] = [5, LONG].map(|len| comm.start_send(message(0, len), 1));
            short.wait().unwrap();
            comm.barrier().unwrap();
            long.wait().unwrap();
        } else {
            comm.receive(&mut [0_u32; 5], 0).unwrap();
            comm.barrier().unwrap();
            assert!(comm.start_receive(vec![0; LONG], 0).wait().unwrap() == message(0, LONG));
        }
    });
}

#[test]
fn a_blocking_transfer_does_not_wait_for_a_started_collective() {
    everywhere(&[2], |mut comm| {
        let mut received = [0_u8; 2];
        if comm.rank() == 0 {
            let _pending = comm.start(Communicator::barrier);
            comm.send(&[1_u8], 1).unwrap();
            comm.group([Operation::barrier(), Operation::send(&[2_u8], 1)])
                .unwrap();
        } else {
            received
                .chunks_mut(1)
                .for_each(|part| comm.receive(part, 0).unwrap());
            comm.group([Operation::barrier(), Operation::barrier()])
                .unwrap();
            assert_eq!(received, [1, 2]);
        }
    });
}

#[test]
fn work_with_leaked_handles_ends_before_the_communicator_does() {
    everywhere(&[2], |mut comm| {
        if comm.rank() == 0 {
            std::mem::forget(start_sum(&mut comm, 300_000));
            std::mem::forget(comm.start_send(message(0, LONG), 1));
        } else {
            comm.probe(0, 0).unwrap();
            let pending = (
                start_sum(&mut comm, 300_000),
                comm.start_receive(vec![0; LONG], 0),
            );
            drop(comm);
            assert!(pending.0.is_done() && pending.1.is_done());
            assert!(
                pending.0.wait().unwrap() == the_sum(2, 300_000)
                    && pending.1.wait().unwrap() == message(0, LONG)
            );
        }
    });
}

/// A waker that reports on a channel.
pub fn channel_waker() -> (Waker, mpsc::Receiver<()>) {
    struct Report(mpsc::Sender<()>);

    impl Wake for Report {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    let (sender, receiver) = mpsc::channel();
    (Arc::new(Report(sender)).into(), receiver)
}

#[test]
fn a_receive_wakes_whoever_awaits_it() {
    everywhere(&[2], |mut comm| {
        for len in [1, LONG] {
            if comm.rank() == 1 {
                comm.barrier().unwrap();
                comm.send(&message(1, len), 0).unwrap();
                continue;
            }
            let (waker, woken) = channel_waker();
            let mut context = Context::from_waker(&waker);
            let mut future = pin!(comm.start_receive(vec![0_u32; len], 1));
            assert!(future.as_mut().poll(&mut context).is_pending());
            comm.barrier().unwrap();
            woken.recv_timeout(TIME_LIMIT).unwrap();
            assert!(future.poll(&mut context) == Poll::Ready(Ok(message(1, len))));
        }
    });
}

#[test]
fn a_handle_wakes_whoever_awaits_it() {
    let polled = Barrier::new(2);
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        if comm.rank() == 1 {
            polled.wait();
            return assert_eq!(comm.all_gather_values(&'b').unwrap(), ['a', 'b']);
        }
        let (waker, woken) = channel_waker();
        let mut future = pin!(async { comm.start(|comm| comm.all_gather_values(&'a')).await });
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        polled.wait();
        woken.recv_timeout(TIME_LIMIT).unwrap();
        assert_eq!(
            future.poll(&mut Context::from_waker(&waker)),
            Poll::Ready(Ok(vec!['a', 'b']))
        );
    });
}

#[test]
fn an_abort_ends_all_started_work() {
    everywhere(&[2], |mut comm| {
        let aborted = Err(Error::Aborted { rank: 0 });
        let received = comm.start_receive([0_u8], 1 - comm.rank());
        if comm.rank() == 0 {
            let barriers = [(); 2].map(|()| comm.start(Communicator::barrier));
            assert!(!barriers[0].is_done_within(Duration::from_millis(20)));
            comm.monitor().abort();
            assert_eq!(
                barriers.map(Pending::wait),
                [aborted.clone(), aborted.clone()]
            );
        }
        assert_eq!(received.wait().map(drop), aborted);
        assert_eq!(comm.start_send([0_u8], 0).wait().map(drop), aborted);
        assert_eq!(comm.synchronize(), aborted);
    });
}

#[test]
fn a_panic_in_started_work_is_an_error_on_every_rank() {
    everywhere(&[3], |mut comm| {
        let pending = comm.start(|comm| {
            if comm.rank() == 1 {
                panic!("on purpose")
            } else {
                comm.barrier()
            }
        });
        assert_fails(
            pending.wait(),
            "rank 1 is lost: work that it had started panicked: on purpose",
        );
        assert_fails(comm.barrier(), "rank 1 is lost");
    });
}

#[test]
fn misuse_is_refused_and_leaves_the_communicator_usable() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let rank = comm.rank();
        assert_fails(
            comm.start(|comm| comm.start(Communicator::barrier).wait())
                .wait(),
            "cannot start more",
        );
        assert_fails(
            comm.start(|comm| comm.broadcast(&mut [1_u8], 2)).wait(),
            "no rank 2",
        );
        assert_fails(comm.start_send([1_u8], 2).wait(), "no rank 2");
        assert_fails(comm.receive(&mut [1_u8], rank), "in the same group");
        assert_fails(
            comm.start_transfers((), |_| vec![Operation::barrier()])
                .wait(),
            "not barrier",
        );
        comm.start_transfers((), |_| Vec::new()).wait().unwrap();
        let copied = comm.start_transfers(([5_u8], [0_u8]), |(from, to)| {
            vec![Operation::receive(to, rank), Operation::send(&*from, rank)]
        });
        assert_eq!((copied.wait().unwrap().1, sum(&mut comm, 1)), ([5], 2));
    });
}

#[test]
fn a_timeout_of_its_own_ends_a_collective_and_spares_one_started_earlier() {
    let returned = Barrier::new(2);
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_millis(500));
        }
        let earlier = start_sum(&mut comm, 7);
        let short = Duration::from_millis(50);
        comm.with_timeout(short, |_| Ok(())).unwrap();
        assert_eq!(earlier.wait().unwrap(), the_sum(2, 7));
        returned.wait();
        let outcome = (comm.rank() == 0).then(|| comm.with_timeout(short, Communicator::barrier));
        returned.wait();
        assert!(outcome.is_none_or(|it| matches!(it, Err(Error::Timeout { rank: 1, .. }))));
    });
}

#[test]
fn a_blocked_call_can_be_interrupted() {
    let calls: [fn(&mut Communicator) -> ringfold::Result<()>; 3] = [
        Communicator::barrier,
        |comm| (comm.start(Communicator::barrier), comm.synchronize()).1,
        |comm| (comm.start_receive([0_u8], 1), comm.receive(&mut [0_u8], 1)).1,
    ];
    for call in calls {
        let returned = Barrier::new(2);
        Ranks::new(2, Links::Shared).threads(|mut comm| {
            let mut answers = [false, true].into_iter();
            comm.interrupt_when(move || answers.next().unwrap_or(true));
            let outcome = (comm.rank() == 0).then(|| call(&mut comm));
            returned.wait();
            assert!(outcome.is_none_or(|outcome| outcome == Err(Error::Aborted { rank: 0 })));
        });
    }
}
