//! Receives that are cancelled or dropped.

use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ringfold::Error;

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks, TIME_LIMIT};
use crate::everywhere;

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

/// The first attempt always times out, since the sender waits for that. Later ones may, at any stage of a message.
#[test]
fn a_receive_that_tokio_times_out_can_be_tried_again() {
    const LENGTHS: [usize; 5] = [3, 20_000, LONG, 0, 10 * LONG];
    everywhere(&[2], |mut comm| {
        if comm.rank() == 0 {
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                comm.barrier().unwrap();
                comm.send_message(&message(seed, len), 1, 7).unwrap();
            }
            return;
        }
        let messenger = comm.messenger();
        let receive_within = async |patience| {
            let receive = messenger.start_receive_resizing(Vec::<u32>::new(), 0, 7);
            let received = tokio::time::timeout(patience, receive).await.ok()?;
            Some(received.unwrap().0)
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().build().unwrap().block_on(async {
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                let mut patience = Duration::from_micros(100);
                assert_eq!(receive_within(patience).await, None);
                comm.start(ringfold::Communicator::barrier).await.unwrap();
                let received = loop {
                    match receive_within(patience).await {
                        Some(received) => break received,
                        None => patience *= 2,
                    }
                };
                assert!(received == message(seed, len));
            }
        });
        assert_eq!(comm.close(), Ok(()));
    });
}
