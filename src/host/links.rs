//! The links of one lane, each made when a plan first needs it.

use std::sync::atomic::{Ordering, fence};

use super::Lane;
use crate::error::Result;
use crate::link::Link;
use crate::world::World;

pub(super) struct Links {
    lane: u8,
    slot_bytes: usize,
    ends: Box<[End]>,
    /// The peers whose links still owe them something.
    unsettled: Vec<usize>,
}

#[derive(Default)]
struct End {
    link: Option<Box<Link>>,
    unsettled: bool,
}

impl Links {
    pub fn new(lane: u8, ranks: usize, slot_bytes: usize) -> Self {
        Self {
            lane,
            slot_bytes,
            ends: (0..ranks).map(|_| End::default()).collect(),
            unsettled: Vec::with_capacity(ranks),
        }
    }

    /// The link to `peer`, if it has been made.
    #[inline(always)]
    pub fn get(&mut self, peer: usize) -> Option<&mut Link> {
        self.ends[peer].link.as_deref_mut()
    }

    /// The same, to send or release on: it will be settled.
    #[inline(always)]
    pub fn touch(&mut self, peer: usize) -> Option<&mut Link> {
        let end = &mut self.ends[peer];
        if !std::mem::replace(&mut end.unsettled, true) {
            self.unsettled.push(peer);
        }
        end.link.as_deref_mut()
    }

    /// Asks the world for the link to `peer`, and says whether it is there.
    #[cold]
    pub fn open(&mut self, world: &World, peer: usize) -> Result<bool> {
        if self.ends[peer].link.is_none()
            && let Some(wire) = world.wire(peer, self.lane, Link::segment_bytes(self.slot_bytes))?
        {
            let in_one_process = self.lane == Lane::Collectives as u8 && super::in_one_process(world, peer);
            let link = Link::new(wire, self.slot_bytes, world.rank() < peer, in_one_process);
            self.ends[peer].link = Some(Box::new(link.map_err(|error| world.broken(peer, error))?));
        }
        Ok(self.ends[peer].link.is_some())
    }

    /// Wakes sleeping peers and flushes backlogs, or says whose link has broken.
    #[inline(always)]
    pub fn settle(&mut self) -> Result<(), (usize, std::io::Error)> {
        fence(Ordering::SeqCst);
        for at in (0..self.unsettled.len()).rev() {
            let peer = self.unsettled[at];
            let end = &mut self.ends[peer];
            if end.link.as_deref_mut().map_or(Ok(true), Link::settle).map_err(|error| (peer, error))? {
                end.unsettled = false;
                self.unsettled.swap_remove(at);
            }
        }
        Ok(())
    }

    /// The peers that are still owed something: after `settle`, those with a backlog.
    #[inline(always)]
    pub fn backlogged(&self) -> &[usize] {
        &self.unsettled
    }

    /// A peer that has not released all our loans.
    pub fn borrower(&mut self) -> Option<usize> {
        (0..self.ends.len())
            .find(|&peer| self.get(peer).and_then(Link::lender).is_some_and(|link| !link.is_repaid()))
    }

    /// After a failure: stops reading what peers have lent, and then stops them reading what we have.
    #[cold]
    pub fn end_loans(&mut self) {
        let mut lenders =
            Vec::from_iter(self.ends.iter_mut().filter_map(|end| end.link.as_deref_mut()?.lender()));
        lenders.iter_mut().for_each(|link| link.put_down());
        lenders.iter_mut().for_each(|link| link.recall());
    }

    /// A figure that changes whenever part of a message moves.
    pub fn traffic(&self) -> u64 {
        self.ends.iter().filter_map(|end| end.link.as_deref()).map(Link::traffic).sum()
    }
}
