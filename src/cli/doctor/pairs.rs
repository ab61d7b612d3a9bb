//! Times and checks the link between every two ranks, in both directions.

use std::time::Instant;

use super::finding::Finding;
use super::judge::{self, Reading};
use ringfold::{Communicator, Result};

/// The words in the message that measures bandwidth: 2 MiB.
const WORDS: usize = 1 << 18;
/// Of so many tries, the best counts.
const LONG_TRIES: usize = 3;
const SHORT_TRIES: usize = 20;
/// The most pairs that get a second measurement.
const MOST_RETESTED: usize = 32;

pub fn examine(comm: &mut Communicator) -> Result<Vec<Finding>> {
    let rank = comm.rank();
    let size = comm.size();
    let mut ours = Vec::new();
    for round in 0..size {
        // Two ranks are paired in the round that their numbers add up to, so every pair comes once.
        let peer = (round + size - rank) % size;
        ours.extend(
            (peer != rank)
                .then(|| measure_link(comm, peer))
                .transpose()?,
        );
        comm.barrier()?;
    }
    let all = comm.all_gather_values(&ours)?.concat();

    // Pairs that were timed together may have slowed each other, so the slow ones try again alone.
    let mut suspects = Vec::from_iter(judge::slow(&all).into_iter().map(Reading::pair));
    suspects.sort_unstable();
    suspects.dedup();
    for (a, b) in suspects.into_iter().take(MOST_RETESTED) {
        if rank == a || rank == b {
            let again = measure_link(comm, a + b - rank)?;
            ours.iter_mut()
                .filter(|first| first.to == again.to)
                .for_each(|first| first.improve(&again));
        }
        comm.barrier()?;
    }
    let all = comm.all_gather_values(&ours)?.concat();
    let hosts = Vec::from_iter(comm.members().iter().map(|member| member.host_name.clone()));
    Ok(judge::findings(&all, &hosts))
}

/// Takes turns with `peer`, and returns the reading of the way there.
fn measure_link(comm: &mut Communicator, peer: usize) -> Result<Reading> {
    let rank = comm.rank();
    if rank > peer {
        answer(comm, peer)?;
    }
    let short = ask(comm, peer, 1, SHORT_TRIES)?;
    let long = ask(comm, peer, WORDS, LONG_TRIES)?;
    if rank < peer {
        answer(comm, peer)?;
    }
    let one_way = (long.seconds - short.seconds).max(long.seconds / 2.0);
    Ok(Reading {
        from: rank,
        to: peer,
        is_shared: comm.members()[rank].host == comm.members()[peer].host,
        protection: comm.protection(peer),
        latency: short.seconds / 2.0,
        bandwidth: (WORDS * size_of::<u64>()) as f64 / one_way,
        is_intact: short.is_intact && long.is_intact,
    })
}

struct RoundTrip {
    /// The least time from a send to its acknowledgement.
    seconds: f64,
    /// Whether every message arrived unchanged.
    is_intact: bool,
}

/// Sends `words` to `peer`, `tries` times. The peer calls [`answer`].
fn ask(comm: &mut Communicator, peer: usize, words: usize, tries: usize) -> Result<RoundTrip> {
    let mut seconds = f64::MAX;
    let mut is_intact = true;
    for attempt in 0..tries {
        let message = Vec::from_iter(pattern(words, attempt));
        let mut reply = [0_u8];
        let start = Instant::now();
        comm.send(&message, peer)?;
        comm.receive(&mut reply, peer)?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
        comm.receive(&mut reply, peer)?;
        is_intact &= reply == [1];
    }
    Ok(RoundTrip { seconds, is_intact })
}

/// Acknowledges each message at once, and then says whether it was right.
fn answer(comm: &mut Communicator, peer: usize) -> Result<()> {
    for (words, tries) in [(1, SHORT_TRIES), (WORDS, LONG_TRIES)] {
        let mut message = vec![0; words];
        for attempt in 0..tries {
            comm.receive(&mut message, peer)?;
            comm.send(&[0_u8], peer)?;
            let is_intact = message.iter().copied().eq(pattern(words, attempt));
            comm.send(&[u8::from(is_intact)], peer)?;
        }
    }
    Ok(())
}

fn pattern(words: usize, attempt: usize) -> impl Iterator<Item = u64> {
    (1..=words).map(move |at| ((attempt * words + at) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}
