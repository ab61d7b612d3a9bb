//! Orders of events that the public calls cannot force.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::{Engine, Envelope, Pattern, Receive, Room, Send, Transfer};
use crate::control::{Config, World};
use crate::types::element::Element;
use crate::types::error::Error;

fn pair() -> [Arc<Engine>; 2] {
    let id = crate::UniqueId::local().unwrap();
    let join = |rank| World::join(id, rank, 2, &Config::default(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        [0, 1]
            .map(|rank| scope.spawn(move || join(rank).unwrap()))
            .map(|joining| Arc::new(Engine::new(Arc::new(joining.join().unwrap()), 256 << 10)))
    })
}

fn send_of(payload: &[u32]) -> Send {
    Send {
        to: 1,
        envelope: Envelope {
            tag: 0,
            format: u32::FORMAT,
            len: payload.len(),
        },
        address: payload.as_ptr() as usize,
        may_overlap: false,
    }
}

fn receive_into(room: &mut [u32]) -> Receive {
    Receive {
        pattern: Pattern {
            source: Some(0),
            tag: Some(0),
        },
        format: u32::FORMAT,
        room: Room::Exactly {
            address: room.as_mut_ptr() as usize,
            len: room.len(),
        },
        status: None,
        may_overlap: false,
    }
}

#[test]
fn a_message_that_had_partly_arrived_when_its_sender_was_lost_can_be_received() {
    let [sender, receiver] = pair();
    let payload = Vec::from_iter((0..50_000_u32).map(|at| at * 7 + 1));
    let mut first_room = vec![0; payload.len()];
    let mut second_room = vec![0; payload.len()];
    // SAFETY: every buffer outlives its transfer, and is not touched before that has ended.
    unsafe {
        sender.send(&send_of(&[])).unwrap();
        receiver.receive(&receive_into(&mut [])).unwrap();
        let receive = Transfer::Receive(receive_into(&mut first_room));
        let started = receiver.start(&[receive]).unwrap();

        // The receiver reads the envelope and one frame of data, and then hears of the loss.
        let mut state = receiver.lock();
        sender.send(&send_of(&payload)).unwrap();
        state.pull(0, None);
        state.pull(0, None);
        assert_eq!(state.peers[0].filling.len(), 1);
        let cause = "it left".into();
        let lost = state.fail(Error::Lost { rank: 0, cause });
        drop(state);
        assert_eq!(started.take_outcome(), Err(lost));

        _ = sender.leave();
        let deadline = Instant::now() + Duration::from_secs(20);
        while !receiver.world().has_left(0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        receiver.receive(&receive_into(&mut second_room)).unwrap();
    }
    assert!(second_room == payload);
    _ = receiver.leave();
}
