//! The links of one channel, each made when a plan first needs it.

use std::io;
use std::sync::atomic::{Ordering, fence};

use super::Channel;
use crate::control::World;
use crate::plan::{Place, QUEUE_DEPTH};
use crate::transport::{Header, Link, MulticastBuffer, Page, SharedLink};
use crate::types::error::Result;

/// From so many readers on, writing a message once always wins.
const MANY_READERS: usize = 7;

pub(super) struct Links {
    channel: u8,
    slot_bytes: usize,
    ends: Box<[End]>,
    /// The peers whose links still owe them something.
    unflushed: Vec<usize>,
    /// Made for the first long message to several ranks of this host. Without one, each gets a copy.
    multicast_buffer: Option<io::Result<MulticastBuffer>>,
}

#[derive(Default)]
struct End {
    link: Option<Box<Link>>,
    unflushed: bool,
}

impl End {
    #[inline(always)]
    fn reader(&mut self) -> Option<&mut SharedLink> {
        self.link.as_deref_mut()?.reader()
    }
}

impl Links {
    pub fn new(channel: u8, ranks: usize, slot_bytes: usize) -> Self {
        Self {
            channel,
            slot_bytes,
            ends: (0..ranks).map(|_| End::default()).collect(),
            unflushed: Vec::with_capacity(ranks),
            multicast_buffer: None,
        }
    }

    /// The link to `peer`, if it has been made.
    #[inline(always)]
    pub fn get(&mut self, peer: usize) -> Option<&mut Link> {
        self.ends[peer].link.as_deref_mut()
    }

    /// The same, to send or release on: it will be flushed.
    #[inline(always)]
    pub fn touch(&mut self, peer: usize) -> Option<&mut Link> {
        let end = &mut self.ends[peer];
        if !std::mem::replace(&mut end.unflushed, true) {
            self.unflushed.push(peer);
        }
        end.link.as_deref_mut()
    }

    /// Asks the world for the link to `peer`, and says whether it is there.
    #[cold]
    pub fn open(&mut self, world: &World, peer: usize) -> Result<bool> {
        if self.ends[peer].link.is_none()
            && let Some(wire) =
                world.wire(peer, self.channel, Link::segment_bytes(self.slot_bytes))?
        {
            let in_one_process =
                self.channel == Channel::Collectives as u8 && super::in_one_process(world, peer);
            let link = Link::new(wire, self.slot_bytes, world.rank() < peer, in_one_process);
            self.ends[peer].link = Some(Box::new(link.map_err(|error| world.broken(peer, error))?));
        }
        Ok(self.ends[peer].link.is_some())
    }

    /// A page of the multicast buffer for a message to `sinks`, if that beats a slot for each. The error is a peer
    /// to wait for, since a page will then come free; its queue is as full as any plan may count on.
    ///
    /// A slot that has just been read is cheaper to write than a page that others have read. So with few
    /// readers a page wins only if the data go `one_way`, and no slots come back.
    #[inline(never)]
    pub fn page_for(
        &mut self,
        sinks: &[Place],
        bytes: usize,
        one_way: bool,
    ) -> Result<Option<Page>, usize> {
        let Self {
            ends,
            multicast_buffer,
            slot_bytes,
            ..
        } = self;
        let peers = || sinks.iter().filter_map(Place::peer);
        let spares = peers().filter_map(|peer| ends[peer].reader().map(|link| link.has_spare()));
        let (readers, has_spare) =
            spares.fold((0, false), |(readers, any), has| (readers + 1, any | has));
        if readers
            < if one_way && !has_spare {
                2
            } else {
                MANY_READERS
            }
        {
            return Ok(None);
        }
        let Ok(multicast_buffer) =
            multicast_buffer.get_or_insert_with(|| MulticastBuffer::new(*slot_bytes))
        else {
            return Ok(None);
        };
        if peers()
            .filter(|&peer| {
                ends[peer]
                    .reader()
                    .is_some_and(|link| link.invite(multicast_buffer))
            })
            .count()
            < 2
        {
            return Ok(None);
        }
        let is_released = |(peer, mark): (usize, u64)| {
            ends[peer]
                .reader()
                .is_some_and(|link| link.is_released(mark))
        };
        if let Some(page) = multicast_buffer.free_page(bytes, is_released) {
            return Ok(Some(page));
        }
        let is_full = |&peer: &usize| {
            ends[peer]
                .reader()
                .is_some_and(|link| link.unreleased() >= QUEUE_DEPTH)
        };
        peers().find(is_full).map_or(Ok(None), Err)
    }

    /// Whether a message to `peer` goes by the page that `page_for` gave.
    #[inline(always)]
    pub fn reads_multicast_buffer(&mut self, peer: usize) -> bool {
        self.ends[peer]
            .reader()
            .is_some_and(|link| link.reads_multicast_buffer())
    }

    /// Sends such a message.
    pub fn post(&mut self, peer: usize, header: &Header, page: Page) -> io::Result<()> {
        let link = self
            .touch(peer)
            .and_then(Link::reader)
            .ok_or(io::ErrorKind::NotConnected)?;
        let mark = link.post(header, page)?;
        self.multicast_buffer
            .iter_mut()
            .flatten()
            .for_each(|multicast_buffer| multicast_buffer.add_reader(page, (peer, mark)));
        Ok(())
    }

    /// Wakes sleeping peers and flushes backlogs, or says whose link has broken.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<(), (usize, io::Error)> {
        fence(Ordering::SeqCst);
        for at in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[at];
            let end = &mut self.ends[peer];
            if end
                .link
                .as_deref_mut()
                .map_or(Ok(true), Link::flush)
                .map_err(|error| (peer, error))?
            {
                end.unflushed = false;
                self.unflushed.swap_remove(at);
            }
        }
        Ok(())
    }

    /// The peers that are still owed something: after `flush`, those with a backlog.
    #[inline(always)]
    pub fn backlogged(&self) -> &[usize] {
        &self.unflushed
    }

    /// A peer that has not released all our loans.
    pub fn borrower(&mut self) -> Option<usize> {
        (0..self.ends.len()).find(|&peer| {
            self.get(peer)
                .and_then(Link::lender)
                .is_some_and(|link| !link.is_repaid())
        })
    }

    /// After a failure: stops reading what peers have lent, and then stops them reading what we have.
    #[cold]
    pub fn end_loans(&mut self) {
        let mut lenders = Vec::from_iter(
            self.ends
                .iter_mut()
                .filter_map(|end| end.link.as_deref_mut()?.lender()),
        );
        lenders.iter_mut().for_each(|link| link.put_down());
        lenders.iter_mut().for_each(|link| link.recall());
    }

    /// A figure that changes whenever part of a message moves.
    pub fn traffic(&self) -> u64 {
        self.ends
            .iter()
            .filter_map(|end| end.link.as_deref())
            .map(Link::traffic)
            .sum()
    }
}
