//! The links that carry collectives, each made when a plan first needs it.

use std::io;
use std::sync::atomic::{Ordering, fence};

use crate::control::World;
use crate::plan::{QUEUE_DEPTH, Step};
use crate::transport::{Header, Link, MulticastBuffer, Page, Reader, SharedLink};
use crate::types::error::Result;

/// The channel of collectives. Sends and receives have links of their own.
const CHANNEL: u8 = 0;

/// With this many readers, one page always costs less than a slot for each.
const MANY_READERS: usize = 7;

pub(super) struct Links {
    slot_bytes: usize,
    by_peer: Box<[PeerLink]>,
    /// The peers that have a link.
    opened: Vec<usize>,
    /// The peers whose links have been used since they were last flushed.
    unflushed: Vec<usize>,
    /// Made for the first long multicast. If that fails, each reader gets a copy.
    multicast_buffer: Option<io::Result<MulticastBuffer>>,
}

#[derive(Default)]
struct PeerLink {
    link: Option<Box<Link>>,
    unflushed: bool,
}

impl PeerLink {
    #[inline(always)]
    fn shared(&mut self) -> Option<&mut SharedLink> {
        self.link.as_deref_mut()?.shared()
    }
}

impl Links {
    pub fn new(ranks: usize, slot_bytes: usize) -> Self {
        Self {
            opened: Vec::new(),
            slot_bytes,
            by_peer: (0..ranks).map(|_| PeerLink::default()).collect(),
            unflushed: Vec::new(),
            multicast_buffer: None,
        }
    }

    /// The link to `peer`, if it has been made.
    #[inline(always)]
    pub fn get(&mut self, peer: usize) -> Option<&mut Link> {
        self.by_peer[peer].link.as_deref_mut()
    }

    /// The link to `peer`, for a caller that will send or release a message. The next `flush` includes it.
    #[inline(always)]
    pub fn get_and_mark(&mut self, peer: usize) -> Option<&mut Link> {
        let entry = &mut self.by_peer[peer];
        if !std::mem::replace(&mut entry.unflushed, true) {
            self.unflushed.push(peer);
        }
        entry.link.as_deref_mut()
    }

    /// Asks the world for the link to `peer`, and says whether it is there.
    #[cold]
    pub fn open(&mut self, world: &World, peer: usize) -> Result<bool> {
        if self.by_peer[peer].link.is_none()
            && let Some(connection) =
                world.connection(peer, CHANNEL, Link::segment_bytes(self.slot_bytes))?
        {
            let link = Link::new(connection, self.slot_bytes, world.rank() < peer);
            self.by_peer[peer].link =
                Some(Box::new(link.map_err(|error| world.broken(peer, error))?));
            self.opened.push(peer);
        }
        Ok(self.by_peer[peer].link.is_some())
    }

    /// A page of the multicast buffer for a message of `bytes` from `step`, or `None` if each receiver is to
    /// get a copy.
    ///
    /// If no page is free and a receiver's queue is full, `Err` holds that receiver's rank: the checker has proved
    /// that waiting for a full queue cannot deadlock. If no queue is full, the proof does not cover a wait, so the
    /// step sends copies.
    #[inline(never)]
    pub fn page_for(&mut self, step: &Step, bytes: usize) -> Result<Option<Page>, usize> {
        let Self {
            by_peer,
            multicast_buffer,
            slot_bytes,
            ..
        } = self;
        let mut count = |test: &mut dyn FnMut(&mut SharedLink) -> bool| {
            step.receivers()
                .filter(|&peer| by_peer[peer].shared().is_some_and(&mut *test))
                .count()
        };
        // A slot that this rank has just read is in its cache, so it is cheaper to write than a page that
        // other cores have read. That outweighs the further copies for a few readers.
        let has_spare = count(&mut |link| link.has_spare()) > 0;
        if count(&mut |_| true) < if has_spare { MANY_READERS } else { 2 } {
            return Ok(None);
        }
        let Ok(buffer) = multicast_buffer.get_or_insert_with(|| MulticastBuffer::new(*slot_bytes))
        else {
            return Ok(None);
        };
        if count(&mut |link| link.offer(buffer)) < 2 {
            return Ok(None);
        }
        let is_released = |reader: Reader| {
            by_peer[reader.peer]
                .shared()
                .is_some_and(|link| link.is_released(reader.message))
        };
        if let Some(page) = buffer.free_page(bytes, is_released) {
            return Ok(Some(page));
        }
        let is_full = |&peer: &usize| {
            by_peer[peer]
                .shared()
                .is_some_and(|link| link.unreleased() >= QUEUE_DEPTH)
        };
        step.receivers().find(is_full).map_or(Ok(None), Err)
    }

    /// Whether `peer` can read the page that `page_for` gave.
    #[inline(always)]
    pub fn reads_multicast_buffer(&mut self, peer: usize) -> bool {
        self.by_peer[peer]
            .shared()
            .is_some_and(|link| link.reads_multicast_buffer())
    }

    /// Sends a message whose payload is on `page`, to a peer that has mapped the multicast buffer.
    pub fn send_page(&mut self, peer: usize, header: &Header, page: Page) -> io::Result<()> {
        let link = self
            .get_and_mark(peer)
            .and_then(Link::shared)
            .ok_or(io::ErrorKind::NotConnected)?;
        let message = link.send_page(header, page)?;
        if let Some(Ok(buffer)) = &mut self.multicast_buffer {
            buffer.add_reader(page, Reader { peer, message });
        }
        Ok(())
    }

    /// Wakes sleeping peers and flushes backlogs, or says whose link has broken.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<(), (usize, io::Error)> {
        fence(Ordering::SeqCst);
        for at in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[at];
            let entry = &mut self.by_peer[peer];
            if entry
                .link
                .as_deref_mut()
                .map_or(Ok(true), Link::flush)
                .map_err(|error| (peer, error))?
            {
                entry.unflushed = false;
                self.unflushed.swap_remove(at);
            }
        }
        Ok(())
    }

    /// The peers whose links need a `flush`. After one, those whose sockets have not taken everything.
    #[inline(always)]
    pub fn unflushed(&self) -> &[usize] {
        &self.unflushed
    }

    /// The bytes that all TCP links have sent and received.
    pub fn traffic(&self) -> u64 {
        let links = self
            .opened
            .iter()
            .filter_map(|&peer| self.by_peer[peer].link.as_deref());
        links.map(Link::traffic).sum()
    }
}
