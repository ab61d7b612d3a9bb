//! Sends and receives of host buffers: the matching of messages to receives, and the protocol between ranks.
//!
//! **Matching.** A receive names a source or any, and a tag or any. An arriving message goes to the oldest
//! posted receive that accepts it, or else joins the *unexpected* messages. A new receive takes the oldest
//! unexpected message that it accepts. Where several sources have one, they take turns.
//!
//! **The protocol.** A short message is *eager*: it is sent at once, and the receiver buffers it if need be.
//! That uses up *credit*, which the receiver returns when a receive takes the message, so the buffering is
//! bounded. A long message, or a short one without credit, is only *announced*. Its payload follows when a
//! receive accepts it, straight into that receive's buffer. The receiver can always take the next frame out of a
//! link, so a message that nobody has asked for holds up no other.
//!
//! **Threads.** One lock protects everything. Whoever waits also polls the links, so no call needs a second
//! thread. A progress thread takes over only when no caller has polled for a moment.
//!
//! | File | Holds |
//! |---|---|
//! | `transfer`, `frame` | what callers ask for, and what travels on a link |
//! | `matching`, `ranges`, `peer` | the queues, the index of buffers, and one link |
//! | `state`, with `send`, `receive`, `read` and `links` | the protocol, as methods that never wait |
//! | `departure` | what happens when a peer leaves, and when this rank does |
//! | `engine`, with `wait`, `timeout` and `progress` | the lock, waiting, and the progress thread |
//! | `calls`, `started` | blocking calls, and the handle to started transfers |

mod calls;
mod departure;
mod engine;
mod frame;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzzing;
mod links;
mod matching;
mod peer;
mod progress;
mod ranges;
mod read;
mod receive;
mod send;
mod started;
mod state;
#[cfg(test)]
mod tests;
mod timeout;
mod transfer;
mod wait;

pub(crate) use engine::{BorrowGuard, Engine};
pub(crate) use started::Started;
pub(crate) use state::{Owner, next_finish_order};
pub use transfer::Status;
pub(crate) use transfer::{Envelope, Pattern, Receive, Room, Send, Transfer};
pub(crate) use wait::Limits;
