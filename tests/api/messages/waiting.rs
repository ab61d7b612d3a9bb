//! Waiting for messages: on several handles or threads, and up to the timeout.

use std::sync::Barrier;
use std::time::Duration;

use ringfold::{Any, Communicator, Error, Result, wait_any, wait_any_within};

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks};
use crate::{assert_fails, everywhere, sum};

#[test]
fn waiting_for_any_names_the_first_to_finish() {
    everywhere(&[2], |mut comm| {
        if comm.rank() == 1 {
            comm.barrier().unwrap();
            [2, 0, 1, 9]
                .into_iter()
                .for_each(|tag| comm.send_message(&tag, 0, tag).unwrap());
            return (0..2).for_each(|_| comm.barrier().unwrap());
        }
        let mut receives =
            Vec::from_iter((0..3).map(|tag| comm.start_receive_message(7_u64, 1, tag)));
        assert_eq!(wait_any_within(&receives, Duration::from_millis(5)), None);
        comm.barrier().unwrap();
        comm.receive_message(&mut 0_u64, 1, 9).unwrap();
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
        comm.barrier().unwrap();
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

/// Rank 1 goes on sending with another tag until the communicator ends, so a wait that this reset would never end.
#[test]
fn other_traffic_does_not_reset_the_timeout() {
    let waits: [fn(&Communicator) -> Result<()>; 6] = [
        |comm| comm.receive_message(&mut 0_u8, 1, 1).map(drop),
        |comm| comm.receive_message(&mut 0_u8, Any, 1).map(drop),
        |comm| comm.probe(1, 1).map(drop),
        |comm| comm.send_message(&message(0, LONG), 1, 1),
        |comm| comm.start_receive_message(0_u8, 1, 1).wait().map(drop),
        |comm| {
            let receives = [1, 3].map(|tag| comm.start_receive_message(0_u8, 1, tag));
            wait_any(&receives);
            comm.monitor().check()
        },
    ];
    let run = |wait: fn(&Communicator) -> Result<()>, links, pause| {
        Ranks::new(2, links).threads(|mut comm| {
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                comm.monitor().set_timeout(Duration::from_millis(300));
                let outcome = wait(&comm);
                return assert!(
                    matches!(outcome, Err(Error::Timeout { rank: 1, .. })),
                    "{outcome:?}"
                );
            }
            let has_ended = (0..30_000).any(|_| {
                std::thread::sleep(pause);
                comm.send_message(&0_u8, 0, 2).is_err()
            });
            assert!(has_ended);
        });
    };
    // With the longer pause the waiting thread sleeps between messages, and with the shorter one it stays awake.
    for (links, micros) in [(Links::Shared, 300), (Links::Tcp, 2000)] {
        let pause = Duration::from_micros(micros);
        std::thread::scope(|scope| {
            for wait in waits {
                scope.spawn(move || run(wait, links, pause));
            }
        });
    }
}
