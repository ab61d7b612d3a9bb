use super::*;
use crate::plan::QUEUE_DEPTH;

const SLOT_BYTES: usize = 1 << 20;

fn pairs() -> [[Link; 2]; 2] {
    [Wire::shared_pair(Link::segment_bytes(SLOT_BYTES)).unwrap(), Wire::tcp_pair().unwrap()].map(
        |(near, far)| {
            [
                Link::new(near, SLOT_BYTES, true, false).unwrap(),
                Link::new(far, SLOT_BYTES, false, false).unwrap(),
            ]
        },
    )
}

fn message(number: usize, bytes: usize) -> (Header, Vec<u8>) {
    (
        Header::new(number as u64, 1, 2, [3, bytes as u64]),
        (0..bytes).map(|at| (at * 7 + at / 251 + number) as u8).collect(),
    )
}

fn send(link: &mut Link, number: usize, bytes: usize) {
    let (header, payload) = message(number, bytes);
    assert!(link.has_room(bytes), "no room for message {number}");
    // SAFETY: a claimed slot takes `bytes`, and so does `payload` give them.
    unsafe {
        if let Some(slot) = link.claim(bytes, false).unwrap() {
            slot.copy_from(payload.as_ptr(), bytes);
        }
        link.send(&header, payload.as_ptr(), bytes).unwrap();
    }
}

fn receive([link, sender]: [&mut Link; 2], number: usize, bytes: usize) -> Result<(), Fault> {
    let (header, payload) = message(number, bytes);
    loop {
        sender.settle()?;
        // SAFETY: there is no landing place.
        if let Some(arrived) = unsafe { link.receive(&header, bytes, None)? } {
            // SAFETY: the payload has `bytes` bytes until it is released.
            assert!(unsafe { std::slice::from_raw_parts(arrived, bytes) } == payload, "message {number}");
            link.release();
            return Ok(());
        }
    }
}

#[test]
fn both_queues_hold_their_depth_whatever_the_peer_keeps() {
    for [mut a, mut b] in pairs() {
        for round in 0..4 {
            (0..QUEUE_DEPTH).for_each(|number| send(&mut a, number, SLOT_BYTES - round));
            (0..round).for_each(|number| send(&mut b, number, SLOT_BYTES));
            (0..QUEUE_DEPTH)
                .for_each(|number| receive([&mut b, &mut a], number, SLOT_BYTES - round).unwrap());
            (round..QUEUE_DEPTH).for_each(|number| send(&mut b, number, SLOT_BYTES));
            (0..QUEUE_DEPTH).for_each(|number| send(&mut a, number, 300));
            (0..QUEUE_DEPTH).for_each(|number| receive([&mut a, &mut b], number, SLOT_BYTES).unwrap());
            (0..QUEUE_DEPTH).for_each(|number| receive([&mut b, &mut a], number, 300).unwrap());
        }
    }
}

#[test]
fn messages_of_mixed_sizes_stay_in_order_while_the_counters_wrap() {
    let [[mut a, mut b], _] = pairs();
    let bytes = |number: usize| [0, 300, 32, 225, 224, 260][number % 6];
    for first in (0..140_000).step_by(QUEUE_DEPTH) {
        (first..first + QUEUE_DEPTH).for_each(|number| send(&mut a, number, bytes(number)));
        (first..first + QUEUE_DEPTH)
            .for_each(|number| receive([&mut b, &mut a], number, bytes(number)).unwrap());
    }
}

#[test]
fn another_header_is_reported_even_if_its_payload_is_shorter() {
    for [mut a, mut b] in pairs() {
        send(&mut a, 5, 8);
        let fault = receive([&mut b, &mut a], 5, 4096).unwrap_err();
        assert!(matches!(fault, Fault::Unexpected(header) if header == message(5, 8).0));
    }
}

#[test]
fn a_loan_is_read_in_place_until_it_is_recalled() {
    let (near, far) = Wire::shared_pair(Link::segment_bytes(SLOT_BYTES)).unwrap();
    let [mut a, mut b] =
        [(near, true), (far, false)].map(|(wire, lower)| Link::new(wire, SLOT_BYTES, lower, true).unwrap());
    let (header, payload) = message(0, 5000);
    for recalled in [false, true] {
        assert!(a.has_room(payload.len()));
        a.lender().unwrap().lend(&header, payload.as_ptr()).unwrap();
        // SAFETY: there is no landing place.
        assert_eq!(unsafe { b.receive(&header, payload.len(), None) }.unwrap(), Some(payload.as_ptr()));
        assert!(!a.lender().unwrap().is_repaid());
        if recalled {
            a.lender().unwrap().recall();
        }
        assert_eq!(b.lender().unwrap().pick_up().is_err(), recalled);
        b.release();
        assert!(a.lender().unwrap().is_repaid());
    }
}
