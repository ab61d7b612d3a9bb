//! A way in to the control plane's decoders, for a target in `fuzz/`. It may not panic, whatever the bytes.

use std::sync::Arc;
use std::time::Duration;

use super::history::History;
use super::membership::{Activity, Membership, Message, Vote};
use super::thread::envelope::Envelope;
use super::thread::sessions::session::Frame;
use crate::bootstrap::message::{decode, encode};
use crate::bootstrap::rendezvous::protocol::{Reply, Request};

/// A series of control messages, which a rank's state machine takes in, and the messages of the rendezvous.
pub fn control(mut bytes: &[u8]) {
    _ = decode::<Frame<Envelope>>(bytes);
    _ = postcard::from_bytes::<Request>(bytes);
    _ = postcard::from_bytes::<Reply>(bytes);
    let mut machine = Membership::new(2, 12, Arc::new(History::new()), Duration::ZERO);
    machine.vote(0, Vote::default());
    let mut now = Duration::ZERO;
    while let Ok(((from, message), rest)) = postcard::take_from_bytes::<(usize, Message)>(bytes) {
        bytes = rest;
        now += Duration::from_millis(400);
        assert_eq!(
            decode(&encode(&message)).unwrap().map(|it| it.0),
            Some(message.clone())
        );
        machine.receive(from, message, now);
        machine.tick(Activity::default(), now);
        while let Some(action) = machine.next_action() {
            _ = format!("{action:?}");
        }
    }
}
