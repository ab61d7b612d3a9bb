//! A way in to each decoder, for the targets in `fuzz/`. None may panic, whatever the bytes.

use std::time::Duration;

use super::stall::{View, find_mismatch, find_straggler};
use super::{Config, UniqueId};
use crate::bootstrap::handshake::{
    self, GREETING_BYTES, Purpose, REPLY_BYTES, REQUEST_BYTES, Secret, field,
};
use crate::bootstrap::id::RendezvousAddress;
use crate::bootstrap::message::{Message, decode, encode};
use crate::bootstrap::peer_info;
use crate::types::call::Call;

/// A control message, and what is then done with it. What decodes must survive a round trip.
pub fn control(bytes: &[u8]) {
    _ = decode(bytes);
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let Ok(Some((message, _))) = decode(&framed) else {
        return;
    };
    assert_eq!(decode(&encode(&message)).unwrap().unwrap().0, message);
    match message {
        Message::Heartbeat(status) => {
            let first = status.calls().next().map(|(_, call)| call);
            _ = find_mismatch((0, |_| first), (1, status.calls())).map(|error| error.to_string());
            let views = vec![
                View {
                    status: status.clone(),
                    ..View::default()
                };
                4
            ];
            status
                .waits
                .iter()
                .for_each(|&wait| _ = find_straggler(0, wait, &views, Duration::from_secs(1)));
        }
        Message::Roster { peer_infos, .. } => {
            _ = (
                peer_info::compare_settings(&peer_infos),
                peer_info::occupancy(&peer_infos),
            )
        }
        Message::Group { body, .. } => {
            _ = postcard::from_bytes::<super::regroup::Application>(&body)
        }
        Message::Goodbye(record) => _ = record.describe_last(),
        Message::Failure(error) => _ = error.to_string(),
        _ => {}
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
