//! Messages from and to a rank that leaves.

use std::time::Duration;

use ringfold::{Any, Communicator, Error, Operation, Result};

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks, TIME_LIMIT};
use crate::{assert_fails, everywhere};

/// The two ranks of a new communicator, for one thread to drive.
fn pair(links: Links) -> [Communicator; 2] {
    let comms = Ranks::new(2, links).threads(|comm| comm);
    comms.try_into().unwrap()
}

/// Returns once `comm` knows that `peer` has left. That does not end the communicator.
fn await_departure(comm: &Communicator, peer: usize) {
    let never = comm.start_receive_message(0_u8, peer, u64::MAX);
    assert!(never.is_done_within(TIME_LIMIT));
}

fn unreceived(count: u64, first_tag: Option<u64>) -> Result<()> {
    Err(Error::Unreceived {
        sender: 0,
        receiver: 1,
        count,
        first_tag,
    })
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

#[test]
fn a_send_to_a_rank_that_has_left_fails_and_its_messages_stay_readable() {
    let sends: [fn(&mut Communicator) -> Result<()>; 5] = [
        |comm| comm.send(&[0_u8; 0], 1),
        |comm| comm.send(&1_u32, 1),
        |comm| comm.send(&message(0, LONG), 1),
        |comm| comm.start_send(1_u32, 1).wait().map(drop),
        |comm| comm.group([Operation::send(&1_u32, 1)]),
    ];
    for links in [Links::Shared, Links::Tcp] {
        for send in sends {
            let [mut staying, leaving] = pair(links);
            staying.probe_within(1, Any, Duration::ZERO).unwrap();
            for (tag, len) in [(0, 50_000), (1, 3), (2, 0), (3, 900)] {
                leaving
                    .send_message(&message(tag, len), 0, tag as u64)
                    .unwrap();
            }
            leaving.close().unwrap();
            await_departure(&staying, 1);
            assert_fails(send(&mut staying), "rank 1 is lost: it left");

            let mut room = vec![0_u32; 50_000];
            assert_eq!(staying.probe(Any, 3).unwrap().len, 900);
            let started = staying.start_receive_resizing(Vec::<u32>::new(), Any, 3);
            assert_eq!(started.wait().unwrap().0, message(3, 900));
            staying.group([Operation::receive(&mut room, 1)]).unwrap();
            assert!(room == message(0, 50_000));
            for (tag, len) in [(1, 3), (2, 0)] {
                let status = staying.receive_message(&mut room, 1, Any).unwrap();
                assert_eq!(room[..status.len], message(tag, len));
            }
            assert_fails(staying.receive(&mut room, 1), "rank 1 is lost");
            assert_fails(staying.barrier(), "rank 1 is lost");
        }
    }
}

#[test]
fn closing_reports_the_messages_that_this_rank_did_not_receive() {
    for links in [Links::Shared, Links::Tcp] {
        let [sender, receiver] = pair(links);
        (5..9).for_each(|tag| sender.send_message(&tag, 1, tag).unwrap());
        receiver.receive_message(&mut 0_u64, 0, 5).unwrap();
        receiver.probe(0, 8).unwrap();
        let outcome = receiver.close();
        assert_eq!(outcome, unreceived(3, Some(6)));
        assert_fails(
            outcome,
            "rank 1 left without receiving 3 messages from rank 0, the first with tag 6",
        );
        assert_eq!(sender.close(), Ok(()));
    }
}

#[test]
fn a_rank_that_has_made_no_message_call_reports_them_too() {
    for links in [Links::Shared, Links::Tcp] {
        let [sender, receiver] = pair(links);
        sender.send_message(&1_u8, 1, 4).unwrap();
        assert_eq!(sender.close(), Ok(()));
        assert_eq!(receiver.close(), unreceived(1, Some(4)));
    }
}

/// The send comes before, while or after its destination leaves.
#[test]
fn a_send_that_races_with_a_departure_is_never_lost_in_silence() {
    for round in 0..40 {
        let [mut sender, mut receiver] = pair(Links::Shared);
        sender.send(&1_u8, 1).unwrap();
        receiver.receive(&mut 0_u8, 0).unwrap();
        std::thread::scope(|scope| {
            let leaving = scope.spawn(|| receiver.close());
            std::thread::sleep(Duration::from_micros(10 * round));
            let sent = sender.send(&2_u8, 1).and_then(|()| sender.close());
            let left = leaving.join().unwrap();
            assert!(sent.is_err() || left.is_err(), "round {round}");
        });
    }
}

#[test]
fn closing_reports_nothing_when_every_message_was_received() {
    everywhere(&[1, 3], |comm| {
        let next = (comm.rank() + 1) % comm.size();
        for len in [1, LONG] {
            let sent = comm.start_send_message(message(0, len), next, 1);
            comm.receive_resizing(&mut Vec::<u32>::new(), Any, 1)
                .unwrap();
            sent.wait().unwrap();
        }
        // A stop message counts as received once the program has seen its receive end.
        let stop = comm.start_receive_message([0_u8; 0], Any, 2);
        comm.send_message(&[0_u8; 0], next, 2).unwrap();
        assert!(stop.is_done_within(TIME_LIMIT));
        drop(stop);
        assert_eq!(comm.close(), Ok(()));
    });
}

#[test]
fn a_wait_for_the_receives_of_two_communicators_counts_as_receiving() {
    let [sender, receiver] = pair(Links::Shared);
    let [_silent, other] = pair(Links::Shared);
    let stops = [&other, &receiver].map(|comm| comm.start_receive_message([0_u8; 0], 0, 2));
    sender.send_message(&[0_u8; 0], 1, 2).unwrap();
    assert_eq!(ringfold::wait_any_within(&stops, TIME_LIMIT), Some(1));
    drop(stops);
    assert_eq!(receiver.close(), Ok(()));
}

#[test]
fn closing_cancels_a_receive_whose_source_has_left() {
    let [staying, leaving] = pair(Links::Shared);
    let stop = staying.start_receive([0_u8], 1);
    drop(leaving);
    await_departure(&staying, 1);
    assert_eq!(staying.close(), Ok(()));
    assert_eq!(stop.wait(), Err(Error::Cancelled));
}
