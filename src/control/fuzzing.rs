//! A way in to each decoder, for the targets in `fuzz/`. None may panic, whatever the bytes.

use std::sync::Arc;
use std::time::Duration;

use super::history::History;
use super::membership::{Activity, Membership, Message, Vote};
use super::thread::envelope::Envelope;
use super::thread::sessions::Frame;
use super::{Config, UniqueId};
use crate::bootstrap::handshake::{
    self, GREETING_BYTES, Purpose, REPLY_BYTES, REQUEST_BYTES, Secret, field,
};
use crate::bootstrap::id::RendezvousAddress;
use crate::bootstrap::message::{decode, encode};
use crate::bootstrap::rendezvous::{Reply, Request};
use crate::types::call::Call;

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

/// The three opening messages. Without the secret, none may be accepted.
pub fn handshake(bytes: &[u8]) {
    _ = handshake::check_preamble(bytes);
    let bytes = [bytes, &[0; GREETING_BYTES + REQUEST_BYTES + REPLY_BYTES]].concat();
    let (greeting, request) = (field(&bytes, 0), field(&bytes, GREETING_BYTES));
    let (secret, reply) = (
        Secret::random().unwrap(),
        field(&bytes, GREETING_BYTES + REQUEST_BYTES),
    );
    assert!(handshake::admit(&secret, &greeting, &request).is_err());
    assert!(handshake::confirm(&secret, &greeting, &request, &reply).is_err());
    let purpose = Purpose::Connection {
        rank: reply[0].into(),
        channel: reply[1],
        bytes: reply[2].into(),
    };
    if let Ok(honest) = handshake::request(&secret, 0, &greeting, purpose, field(&reply, 0)) {
        assert_eq!(
            handshake::admit(&secret, &greeting, &honest).unwrap().0,
            purpose
        );
    }
}

/// An id as bytes and as text, and an address. Nothing is resolved or dialled.
pub fn id(bytes: &[u8]) {
    _ = RendezvousAddress::decode(bytes).map(|rendezvous_address| {
        (
            rendezvous_address.scope(),
            rendezvous_address.secret(&Config::default()),
        )
    });
    let text = String::from_utf8_lossy(bytes);
    if let Ok(id) = text.parse::<UniqueId>() {
        assert_eq!(id.to_string(), text.trim().to_lowercase());
    }
    if let Ok(id) = UniqueId::from_address(&text) {
        assert!(RendezvousAddress::decode(&id.to_bytes()).is_some());
    }
}

/// A setting, and a launcher's variables. Each line is the value of some of them.
pub fn environment(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    Config::NAMES
        .iter()
        .for_each(|name| _ = Config::default().set(name, &text));
    let lines: Vec<_> = text.split('\n').collect();
    let line_of = |name: &str| lines.get(name.bytes().map(usize::from).sum::<usize>() % 61);
    let variable = |name: &str| {
        Ok(line_of(name)
            .filter(|line| !line.is_empty())
            .map(|&line| line.to_owned()))
    };
    _ = crate::bootstrap::launch::Environment(&variable).launch();
}

/// The signature in a data message's header.
pub fn signature(bytes: &[u8]) {
    let bytes = [bytes, &[0; 16]].concat();
    if let Some(call) = Call::from_words([0, 8].map(|at| u64::from_le_bytes(field(&bytes, at)))) {
        assert_eq!(Call::from_words(call.to_words()), Some(call), "{call:#}");
        _ = call.beside(&call);
    }
}
