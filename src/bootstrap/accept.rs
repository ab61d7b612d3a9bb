//! The listening side of a handshake, from the greeting to a [`Stream`].

use std::io::{self, ErrorKind};

use super::handshake::{self, Admitted, Greeting, REFUSAL, REQUEST_BYTES, Rejection, Request};
use super::purpose::Purpose;
use super::secret::{Secret, random};
use crate::os::{Handle, SegmentHandle, Socket};
use crate::transport::Stream;

/// Somebody who has been greeted and has yet to prove the secret.
pub(crate) struct Incoming {
    socket: Socket,
    greeting: Greeting,
    request: Box<Request>,
    received: usize,
}

pub(crate) enum Progress {
    /// The request has not come whole.
    Pending(Incoming),
    /// The caller has been dropped.
    Refused,
    Proved(Proved),
}

/// A caller who has proved the secret, and waits for the reply.
pub(crate) struct Proved {
    socket: Socket,
    admitted: Admitted,
}

impl Incoming {
    /// Greets a connection that the listener with this `identity` has accepted.
    pub fn greet(socket: Socket, identity: u64) -> io::Result<Self> {
        let greeting = handshake::greet(identity, random().map_err(io::Error::other)?);
        // An empty send buffer takes so few bytes whole.
        socket.write(&greeting)?;
        Ok(Self {
            socket,
            greeting,
            request: Box::new([0; REQUEST_BYTES]),
            received: 0,
        })
    }

    pub fn handle(&self) -> Handle {
        self.socket.handle()
    }

    /// Reads what has come of the request, which must be made with `secret`.
    pub fn advance(mut self, secret: &Secret) -> Progress {
        while self.received < REQUEST_BYTES {
            if handshake::check_preamble(&self.request[..self.received]).is_err() {
                return Progress::Refused;
            }
            match self.socket.read(&mut self.request[self.received..]) {
                Ok(count @ 1..) => self.received += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Progress::Pending(self);
                }
                _ => return Progress::Refused,
            }
        }
        let socket = self.socket;
        let verdict = if secret.admits(&socket) {
            Admitted::new(secret, &self.greeting, &self.request)
        } else {
            Err(Rejection::Secret)
        };
        match verdict {
            Ok(admitted) => Progress::Proved(Proved { socket, admitted }),
            Err(rejection) => {
                if rejection == Rejection::Secret {
                    _ = socket.write(&REFUSAL);
                }
                Progress::Refused
            }
        }
    }
}

impl Proved {
    pub fn purpose(&self) -> &Purpose {
        &self.admitted.purpose
    }

    /// Whether the caller is on this host, and can be sent a segment.
    pub fn is_local(&self) -> bool {
        self.socket.is_local()
    }

    /// Sends the reply, with a segment if one is given. If this fails, the caller dials again.
    pub fn accept(self, segment_handle: Option<SegmentHandle>) -> io::Result<Stream> {
        // Whether to encrypt is the dialler's setting. Joining has checked that all ranks have the same.
        let encrypt = !self.admitted.declines_encryption();
        let least = handshake::least_protection(&self.socket, encrypt);
        let (session, reply) = self.admitted.reply(least).map_err(io::Error::other)?;
        match segment_handle {
            Some(segment_handle) => self.socket.write_with_segment(&reply, segment_handle)?,
            None => self.socket.write(&reply)?,
        };
        Ok(Stream::new(self.socket, session.protection, &session.keys))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::bootstrap::handshake::Requested;
    use crate::os::{Interest, wait};
    use crate::transport::Protection;

    /// Whether a dialler that knows the secret, and does not check who listens, is let in.
    fn is_admitted((near, far): (Socket, Socket), secret: Secret) -> bool {
        let caller = Incoming::greet(far, 7).unwrap();
        let greeting = caller.greeting;
        let (_, request) =
            Requested::new(&secret, &greeting, &Purpose::Rendezvous, Protection::None).unwrap();
        near.write(&request).unwrap();
        wait(
            &[(caller.handle(), Interest::Read)],
            Duration::from_secs(10),
        );
        matches!(caller.advance(&secret), Progress::Proved(_))
    }

    #[test]
    fn a_secret_for_the_same_user_is_refused_where_the_user_is_unknown() {
        let secret = Secret::from_token("");
        assert!(is_admitted(Socket::tcp_pair().unwrap(), secret));
        assert!(is_admitted(
            Socket::pair().unwrap(),
            secret.same_user_only()
        ));
        assert!(!is_admitted(
            Socket::tcp_pair().unwrap(),
            secret.same_user_only()
        ));
    }
}
