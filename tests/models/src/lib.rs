//! loom models of the real slot queue, and of sleep and wake. A race, a wrong payload, an empty pool or a
//! lost wake-up fails them. The calls come in the order in which the host executor makes them.

#![cfg(test)]

mod checked;

#[allow(dead_code, unused_unsafe, clippy::undocumented_unsafe_blocks)]
mod queue {
    include!(concat!(env!("OUT_DIR"), "/queue.rs"));
}

mod transport {
    pub mod header {
        pub type Header = u32;
    }
}

mod plan {
    pub const QUEUE_DEPTH: usize = 3;
}

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use checked::cell::UnsafeCell;
use loom::sync::atomic::fence;
use queue::{INLINE_BYTES, LinkEnd, Payload, QueuePair, SITES, SLOTS};

const SHORT: usize = INLINE_BYTES;
const LONG: usize = INLINE_BYTES + 1;

#[derive(Default)]
struct Segment {
    pair: QueuePair,
    slots: [UnsafeCell<u32>; SLOTS],
    /// Each end's socket. It is no loom type, so that it orders nothing and cannot hide a weak ordering.
    sockets: [std::sync::atomic::AtomicBool; 2],
}

struct Rank {
    side: usize,
    end: LinkEnd,
    segment: Arc<Segment>,
    /// Whether it waits by sleeping, or by spinning.
    sleeps: bool,
}

impl Rank {
    fn wait<T>(&mut self, mut poll: impl FnMut(&mut LinkEnd, &QueuePair) -> Option<T>) -> T {
        let Segment { pair, sockets, .. } = &*Arc::clone(&self.segment);
        loop {
            if let Some(found) = poll(&mut self.end, pair) {
                return found;
            }
            if !self.sleeps {
                loom::thread::yield_now();
                continue;
            }
            self.end.park(pair);
            let found = poll(&mut self.end, pair);
            // If the peer never writes to the socket, loom gives up on this loop and fails the model.
            while found.is_none() && !sockets[self.side].swap(false, Relaxed) {
                loom::thread::yield_now();
            }
            self.end.unpark(pair);
            if let Some(found) = found {
                return found;
            }
        }
    }

    /// What `Links::flush` does. Its fence is the site after the queue's own.
    fn flush(&self) {
        if self.sleeps {
            fence(checked::site(SITES.len(), SeqCst));
            if self.end.must_wake(&self.segment.pair) {
                self.segment.sockets[1 - self.side].store(true, Relaxed);
            }
        }
    }

    fn locate(&self, payload: Payload) -> &UnsafeCell<u32> {
        match payload {
            // SAFETY: `UnsafeCell::cast` gave the address of a cell in the queues, which `self` keeps alive.
            Payload::Inline(address) => unsafe { &*address.cast() },
            Payload::Slot(slot) => &self.segment.slots[usize::from(slot)],
        }
    }

    fn send(&mut self, number: u32, bytes: usize) {
        self.wait(|end, pair| end.has_room(pair, bytes).then_some(()));
        let payload = self
            .end
            .claim(&self.segment.pair, bytes, true)
            .expect("the pool is empty");
        self.locate(payload).write(!number);
        self.end.publish(&self.segment.pair, &number);
        self.flush();
    }

    /// Receives a message, and runs `meanwhile` before it lets go.
    fn receive(&mut self, number: u32, meanwhile: impl FnOnce(&mut Self)) {
        let (header, payload) = self.wait(|end, pair| end.peek(pair));
        assert_eq!((header, self.locate(payload).read()), (number, !number));
        meanwhile(self);
        self.end.release(&self.segment.pair);
        self.flush();
    }
}

fn model(sleeps: bool, first: fn(&mut Rank), second: fn(&mut Rank)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        #[allow(
            clippy::arc_with_non_send_sync,
            reason = "loom's threads share one real thread"
        )]
        let segment = Arc::new(Segment::default());
        let [mut near, mut far] = [0, 1].map(|side| Rank {
            side,
            end: LinkEnd::new(side == 1),
            segment: Arc::clone(&segment),
            sleeps,
        });
        let other = loom::thread::spawn(move || second(&mut far));
        first(&mut near);
        other.join().unwrap();
    });
}

#[test]
fn model_short_messages_lap_the_ring() {
    model(
        false,
        |a| (0..5).for_each(|n| a.send(n, SHORT)),
        |b| (0..5).for_each(|n| b.receive(n, |_| ())),
    );
}

#[test]
fn model_slots_return_through_the_pool() {
    model(
        false,
        |a| (0..4).for_each(|n| a.send(n, LONG)),
        |b| (0..4).for_each(|n| b.receive(n, |_| ())),
    );
}

#[test]
fn model_a_reply_reuses_the_slot_that_it_answers() {
    let ask = |a: &mut Rank| {
        (0..2).for_each(|n| a.send(n, LONG));
        (0..2).for_each(|n| a.receive(10 + n, |_| ()));
    };
    model(false, ask, |b| {
        (0..2).for_each(|n| b.receive(n, |b| b.send(10 + n, LONG)))
    });
}

/// Only the replies tell the asker that it has room.
#[test]
fn model_replies_make_room() {
    let ask = |a: &mut Rank| {
        for n in 0..5 {
            a.send(n, LONG);
            a.receive(10 + n, |_| ());
        }
    };
    let reply = |b: &mut Rank| {
        for n in 0..5 {
            b.receive(n, |_| ());
            b.send(10 + n, SHORT);
        }
    };
    model(false, ask, reply);
}

#[test]
fn model_a_sleeper_is_woken_for_a_message() {
    model(true, |a| a.send(0, SHORT), |b| b.receive(0, |_| ()));
}

#[test]
fn model_a_sleeper_is_woken_for_room() {
    model(
        true,
        |a| (0..4).for_each(|n| a.send(n, LONG)),
        |b| b.receive(0, |_| ()),
    );
}

#[test]
fn every_ordering_is_needed() {
    let sites = SITES.iter().chain(&["the fence in flush"]).enumerate();
    let passes = |&(number, _): &(usize, _)| {
        let mut models = Command::new(std::env::current_exe().unwrap());
        models
            .arg("model_")
            .env("WEAKEN", number.to_string())
            .env("RUST_BACKTRACE", "0");
        models.output().unwrap().status.success()
    };
    assert!(SITES.len() >= 7, "{SITES:?}");
    assert_eq!(
        sites.filter(passes).collect::<Vec<_>>(),
        [],
        "the models pass with these weakened"
    );
}
