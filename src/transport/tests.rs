use super::*;
use crate::plan::QUEUE_DEPTH;

const SLOT_BYTES: usize = 1 << 20;

fn pairs() -> [[Link; 2]; 3] {
    [
        Connection::shared_pair(Link::segment_bytes(SLOT_BYTES)),
        Connection::tcp_pair(1),
        Connection::tcp_pair(3),
    ]
    .map(Result::unwrap)
    .map(|(near, far)| {
        [
            Link::new(near, SLOT_BYTES, true).unwrap(),
            Link::new(far, SLOT_BYTES, false).unwrap(),
        ]
    })
}

fn message(number: usize, bytes: usize) -> (Header, Vec<u8>) {
    (
        Header {
            sequence: number as u32,
            position: 2,
            signature: [3, bytes as u64],
        },
        (0..bytes)
            .map(|at| (at * 7 + at / 251 + number) as u8)
            .collect(),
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
        link.send(&header, payload.as_ptr(), bytes, || number % 4 != 3)
            .unwrap();
    }
}

fn receive([link, sender]: [&mut Link; 2], number: usize, bytes: usize) -> Result<(), Fault> {
    let (header, payload) = message(number, bytes);
    loop {
        sender.flush()?;
        // SAFETY: there is no destination.
        if let Some(arrived) = unsafe { link.receive(&header, bytes, None)? } {
            // SAFETY: the payload has `bytes` bytes until it is released.
            let arrived = unsafe { std::slice::from_raw_parts(arrived, bytes) };
            assert!(arrived == payload, "message {number}");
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
            (0..QUEUE_DEPTH)
                .for_each(|number| receive([&mut a, &mut b], number, SLOT_BYTES).unwrap());
            (0..QUEUE_DEPTH).for_each(|number| receive([&mut b, &mut a], number, 300).unwrap());
        }
    }
}

#[test]
fn messages_of_mixed_sizes_stay_in_order_while_the_stamps_wrap() {
    let [[mut a, mut b], ..] = pairs();
    let bytes = |number: usize| [0, 300, 32, 225, 224, 260][number % 6];
    for first in (0..1400).step_by(QUEUE_DEPTH) {
        (first..first + QUEUE_DEPTH).for_each(|number| send(&mut a, number, bytes(number)));
        (first..first + QUEUE_DEPTH)
            .for_each(|number| receive([&mut b, &mut a], number, bytes(number)).unwrap());
    }
}

/// A message tells how many its sender had released. By the time it is read, that may be long out of date.
#[test]
fn an_old_message_makes_no_room() {
    let [[mut a, mut b], ..] = pairs();
    send(&mut b, 0, 8);
    for number in 0..70_000 {
        send(&mut a, number, 8);
        receive([&mut b, &mut a], number, 8).unwrap();
    }
    (0..QUEUE_DEPTH).for_each(|number| send(&mut a, number, 300));
    receive([&mut a, &mut b], 0, 8).unwrap();
    assert!(!a.has_room(300));
    receive([&mut b, &mut a], 0, 300).unwrap();
    assert!(a.has_room(300));
}

#[test]
fn the_socket_may_change_anywhere_in_a_message() {
    let [.., [mut a, mut b]] = pairs();
    for number in 0..80 {
        // Each pair of messages ends one byte further before the stream changes sockets.
        let bytes = [(64 << 10) - 2 * size_of::<Header>() - 3001, 3000][number % 2];
        send(&mut a, number, bytes);
        receive([&mut b, &mut a], number, bytes).unwrap();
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
fn a_page_is_read_where_it_lies_and_is_free_once_it_is_released() {
    let [[mut a, mut b], ..] = pairs();
    let mut multicast_buffer = MulticastBuffer::new(SLOT_BYTES).unwrap();
    assert!(!a.shared().unwrap().offer(&multicast_buffer));
    send(&mut a, 0, 5000);
    receive([&mut b, &mut a], 0, 5000).unwrap();
    assert!(a.shared().unwrap().offer(&multicast_buffer));

    // The writer fills every page.
    let mut read = 0;
    for number in 0..700 {
        let page = loop {
            match multicast_buffer.free_page(300, |reader| {
                a.shared().unwrap().is_released(reader.message)
            }) {
                Some(page) => break page,
                None => assert_eq!(number - read, 2 * QUEUE_DEPTH),
            }
            (read..=read + number % 5)
                .for_each(|number| receive([&mut b, &mut a], number, 300).unwrap());
            read += 1 + number % 5;
        };
        let (header, payload) = message(number, 300);
        assert!(a.has_room(300));
        // SAFETY: the page is free, and holds that many bytes.
        unsafe { page.address.copy_from(payload.as_ptr(), 300) };
        let message = a.shared().unwrap().send_page(&header, page).unwrap();
        multicast_buffer.add_reader(page, Reader { peer: 1, message });
    }

    (read..700).for_each(|number| receive([&mut b, &mut a], number, 300).unwrap());
    a.shared()
        .unwrap()
        .send_page(
            &message(0, 300).0,
            Page {
                number: 99,
                address: std::ptr::null_mut(),
            },
        )
        .unwrap();
    assert!(matches!(
        receive([&mut b, &mut a], 0, 300),
        Err(Fault::Broken(_))
    ));
}
