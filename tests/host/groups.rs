//! Operations that progress together.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ringfold::{Communicator, Operation, Sum};

use crate::common::ranks::{Links, Ranks, scaled};
use crate::common::reference::{reduced, samples};

#[test]
fn a_ring_of_long_sends_before_receives_does_not_deadlock() {
    // More than a queue and a socket's buffers hold together; when emulated, more than the queue.
    let count = scaled(3_000_000, 170_000);
    for (links, size) in Links::ALL
        .into_iter()
        .flat_map(|links| scaled(1..=3, 3..=3).map(move |size| (links, size)))
    {
        Ranks::new(size, links).threads(|mut comm| {
            let me = comm.rank();
            let next = (comm.rank() + 1) % size;
            let previous = (comm.rank() + size - 1) % size;
            let long = samples::<u64>(me, count, 0);
            let mut sum = samples::<u64>(me, 70_000, 1);
            let mut first = vec![0_u64; count];
            let mut second = [0_u8; 2];
            comm.group([
                Operation::send(&long, next),
                Operation::send(&[0_f32; 0], next),
                Operation::send(&[me as u8, 7], next),
                Operation::all_reduce(&mut sum, Sum),
                Operation::receive(&mut first, previous),
                Operation::receive(&mut [0_f32; 0], previous),
                Operation::receive(&mut second, previous),
            ])
            .unwrap();
            assert!(first == samples::<u64>(previous, count, 0) && second == [previous as u8, 7]);
            assert!(sum == reduced::<u64>(ringfold::Operator::Sum, size, 70_000, 1));
        });
    }
}

#[test]
fn a_send_waits_apart_from_collectives() {
    for links in [Links::Shared, Links::Tcp] {
        Ranks::new(2, links).threads(|mut comm| {
            let mut note = [0_i32; 3];
            let mut sum = [comm.rank() as i32 + 1];
            if comm.rank() == 0 {
                comm.send(&[4, 5, 6], 1).unwrap();
            }
            comm.all_reduce(&mut sum, Sum).unwrap();
            if comm.rank() == 1 {
                comm.receive(&mut note, 0).unwrap();
                assert_eq!((note, sum), ([4, 5, 6], [3]));
            }
        });
    }
}

#[test]
fn one_thread_drives_several_ranks() {
    let count = scaled(900_001, 40_001);
    for links in Links::ALL {
        let mut comms = Ranks::new(4, links).threads(|comm| comm);
        let mut buffers = Vec::from_iter((0..4).map(|rank| samples::<f32>(rank, count, 0)));
        let groups = comms.iter_mut().zip(&mut buffers).map(|(comm, buffer)| {
            (
                comm,
                [Operation::all_reduce(buffer, Sum), Operation::barrier()],
            )
        });
        Communicator::together(groups).unwrap();
        let expected = reduced::<f32>(ringfold::Operator::Sum, 4, count, 0);
        assert!(buffers.iter().all(|buffer| *buffer == expected));
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_come() {
    for (links, size) in Links::ALL
        .into_iter()
        .flat_map(|links| [(links, 2), (links, scaled(9, 3))])
    {
        let arrivals = AtomicUsize::new(0);
        let seen = Mutex::new(Vec::new());
        Ranks::new(size, links).threads(|mut comm| {
            for late in 0..size {
                if comm.rank() == late {
                    std::thread::sleep(std::time::Duration::from_millis(5));
                }
                arrivals.fetch_add(1, SeqCst);
                comm.barrier().unwrap();
                seen.lock()
                    .unwrap()
                    .push(arrivals.load(SeqCst) >= (late + 1) * size);
            }
        });
        assert_eq!(seen.into_inner().unwrap(), vec![true; size * size]);
    }
}
