//! Turns a message that was not the expected one into an error that shows both ranks' calls.

use std::time::{Duration, Instant};

use super::health::Stall;
use super::world::World;
use crate::transport::Header;
use crate::types::call::{Call, Extent};
use crate::types::error::Error;

/// How long a peer gets to say which call it made in place of ours.
const INQUIRY: Duration = Duration::from_millis(1500);

/// Ends the world because `theirs` came from `peer` where our `call`, number `sequence` among the
/// collectives or else among the receives from that peer, expected `ours`. Returns the world's error.
pub(crate) fn explain(
    world: &World,
    peer: usize,
    call: Call,
    sequence: u64,
    collective: bool,
    ours: Header,
    theirs: Header,
) -> Error {
    let rank = world.rank();
    let disagreement = |detail: String| Error::Disagreement { rank, peer, detail };
    let Some(their_call) = Call::from_words(theirs.signature) else {
        return world.fail(disagreement(format!(
            "during {call}, rank {peer} sent a message that belongs to no call"
        )));
    };
    let ahead = i64::from(theirs.sequence.wrapping_sub(ours.sequence) as i32);
    let their_sequence = sequence.wrapping_add_signed(ahead);
    if collective && (ahead > 0 || ahead == 0 && ours.signature == theirs.signature) {
        // The peer went through this call with nothing to send us, or differed in an earlier one. Only it knows
        // what its call was.
        let stall = Stall {
            peer,
            collective: Some(sequence),
            call,
            since: Instant::now(),
        };
        while stall.since.elapsed() < INQUIRY {
            if let Err(error) = world.stalled(&stall) {
                return error;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    let our_call = match ahead {
        0 => Some(call),
        ..0 if collective => world.recall(their_sequence),
        _ => None,
    };
    world.fail(match our_call {
        Some(ours) if ours != their_call => {
            Error::Mismatch { sequence: their_sequence, rank, ours: ours.into(), peer, theirs: their_call.into() }
        }
        _ if ahead != 0 => disagreement(format!(
            "rank {rank} is in call #{sequence}, {call}, but the next message from rank {peer} belongs to call \
             #{their_sequence}, {their_call}; every rank must make the same calls in the same order"
        )),
        _ if call.extent == Extent::Pairwise && ours.signature != theirs.signature => disagreement(format!(
            "in call #{sequence}, {call}, rank {peer} sends {} elements to rank {rank}, which expects {}",
            theirs.signature[1], ours.signature[1]
        )),
        _ => disagreement(format!("in call #{sequence}, {call:#}, they follow different plans, or their earlier calls differed")),
    })
}
