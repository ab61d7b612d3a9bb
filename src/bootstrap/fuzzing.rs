//! The fuzz targets for what a rank reads before it has joined.

use super::address::RendezvousAddress;
use super::config::Config;
use super::exchange::IdRequest;
use super::handshake::{
    self, Admitted, GREETING_BYTES, Greeting, REPLY_BYTES, REQUEST_BYTES, Request, Requested, field,
};
use super::id::UniqueId;
use super::launch::Environment;
use super::purpose::Purpose;
use super::secret::Secret;
use crate::transport::Protection;

/// The three messages that open a connection, and an answer from a store. Without the secret none may be
/// accepted. With it, both ends must agree on the purpose and the keys.
pub fn handshake(input: &[u8]) {
    _ = handshake::check_preamble(input);
    let padded = [input, &[0; GREETING_BYTES + REQUEST_BYTES + REPLY_BYTES]].concat();
    let greeting: Greeting = field(&padded, 0);
    let forged: Request = field(&padded, GREETING_BYTES);
    let reply = field(&padded, GREETING_BYTES + REQUEST_BYTES);
    let secret = Secret::from_token("a token that the input does not know");
    assert!(Admitted::new(&secret, &greeting, &forged).is_err());
    let forged = handshake::with_checksum(&greeting, forged);
    assert!(Admitted::new(&secret, &greeting, &forged).is_err());
    if handshake::check_greeting(&greeting, 0).is_err() {
        return;
    }

    let purpose = postcard::from_bytes(&reply).unwrap_or(Purpose::Rendezvous);
    let request = || Requested::new(&secret, &greeting, &purpose, Protection::Checksum).unwrap();
    assert!(request().0.confirm(&reply).is_err());
    let (requested, request) = request();
    let admitted = Admitted::new(&secret, &greeting, &request).unwrap();
    assert_eq!(admitted.purpose, purpose);
    let (far, reply) = admitted.reply(Protection::None).unwrap();
    let near = requested.confirm(&reply).unwrap();
    assert_eq!(near.keys.sending, far.keys.receiving);

    let id_request = IdRequest::new(1, &Config::default()).unwrap();
    assert!(id_request.open(&input[input.len().min(20)..]).is_err());
}

/// An id as bytes and as text, and an address. Nothing is resolved or dialled.
pub fn id(input: &[u8]) {
    if let Some(address) = RendezvousAddress::decode(input) {
        _ = address.scope();
        _ = address.secret(&Config::default());
    }
    let text = String::from_utf8_lossy(input);
    if let Ok(id) = text.parse::<UniqueId>() {
        assert_eq!(id.to_string(), text.trim().to_lowercase());
    }
    if let Ok(id) = UniqueId::from_address(&text) {
        assert!(RendezvousAddress::decode(&id.to_bytes()).is_some());
    }
}

/// A setting, and a launcher's variables. Each line of the input is the value of some of them.
pub fn environment(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut config = Config::default();
    for name in Config::NAMES {
        _ = config.set(name, &text);
    }
    if let Some(filter) = config.interfaces {
        assert_eq!(filter.to_string().parse(), Ok(filter));
    }
    let lines = Vec::from_iter(text.split('\n'));
    let variable = |name: &str| {
        let line = lines.get(name.bytes().map(usize::from).sum::<usize>() % 61);
        Ok(line.filter(|it| !it.is_empty()).map(|&it| it.to_owned()))
    };
    let environment = Environment {
        variable: &variable,
        was_set_at_launch: &|_, _| [None, Some(false), Some(true)][input.len() % 3],
    };
    _ = environment.launch();
}
