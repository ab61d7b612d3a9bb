//! A rank's multicast buffer: shared pages on which it writes once what several ranks of its host are to read.
//!
//! Each reader gets an ordinary message that holds only the page's number, so the links still see to
//! order, headers and waking. A page is free again when all those messages have been released.
//!
//! The writer offers each reader the buffer's handle over their link's socket. Until the reader has
//! attached it, the reader gets copies in slots.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::link::SharedLink;
use super::mapping::damaged;
use crate::os::{Segment, SegmentHandle};
use crate::plan::QUEUE_DEPTH;
use crate::transport::Header;

/// There are more pages than a queue has slots, so a writer runs out of pages only when a queue is full.
const PAGES: usize = 2 * QUEUE_DEPTH;

/// Long buffers start near the start of a memory page. This offset puts our pages in other cache sets.
const FIRST_PAGE: usize = 1024;

/// The states of an offer, after 0. The handle is on the socket.
const OFFERED: u32 = 1;
/// The reader has looked for the handle. If it did not get it, messages go on using slots.
const SOUGHT: u32 = 2;
/// The reader has mapped the buffer.
const ATTACHED: u32 = 3;

/// A reader looks for the handle in this many reads. Few wake-up bytes precede it, since each sleep reads them.
const MOST_READS: usize = 16;

/// A mapping of a multicast buffer, ours or a peer's.
struct Pages {
    segment: Segment,
    page_bytes: usize,
}

impl Pages {
    fn attach(segment_handle: SegmentHandle, page_bytes: usize) -> io::Result<Self> {
        Ok(Self {
            segment: Segment::attach(segment_handle, segment_bytes(page_bytes))?,
            page_bytes,
        })
    }

    /// The address of a page, if there is one of this number and `bytes` fit it.
    #[inline]
    fn locate(&self, page: usize, bytes: usize) -> Option<*mut u8> {
        (page < PAGES && bytes <= self.page_bytes).then(|| {
            self.segment
                .as_ptr()
                .wrapping_add(FIRST_PAGE + page * self.page_bytes)
        })
    }
}

fn segment_bytes(page_bytes: usize) -> usize {
    FIRST_PAGE + PAGES * page_bytes
}

/// A message that names a page.
#[derive(Clone, Copy)]
pub(crate) struct Reader {
    pub peer: usize,
    /// Its number on the link to that peer.
    pub message: u64,
}

/// A page that may be written.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub number: usize,
    pub address: *mut u8,
}

pub(crate) struct MulticastBuffer {
    pages: Pages,
    segment_handle: SegmentHandle,
    /// For each page, the messages that have yet to be seen released.
    readers: [Vec<Reader>; PAGES],
}

impl MulticastBuffer {
    pub fn new(page_bytes: usize) -> io::Result<Self> {
        let (segment, segment_handle) = Segment::create_with_handle(segment_bytes(page_bytes))?;
        Ok(Self {
            pages: Pages {
                segment,
                page_bytes,
            },
            segment_handle,
            readers: Default::default(),
        })
    }

    /// The first page for `bytes` that nobody reads any more. It is the likeliest to be in a cache.
    pub fn free_page(
        &mut self,
        bytes: usize,
        mut is_released: impl FnMut(Reader) -> bool,
    ) -> Option<Page> {
        let number = self.readers.iter_mut().position(|readers| {
            while readers.pop_if(|reader| is_released(*reader)).is_some() {}
            readers.is_empty()
        })?;
        Some(Page {
            number,
            address: self.pages.locate(number, bytes)?,
        })
    }

    pub fn add_reader(&mut self, page: Page, reader: Reader) {
        self.readers[page.number].push(reader);
    }
}

/// What one end of a link knows of the two ends' multicast buffers.
pub(super) struct Multicast {
    is_lower: bool,
    /// The tries that are left to send the peer our buffer's handle.
    offers_left: u8,
    peer_has_attached: bool,
    /// The peer's buffer.
    pages: Option<Pages>,
}

impl Multicast {
    pub fn new(is_lower: bool) -> Self {
        Self {
            is_lower,
            offers_left: u8::MAX,
            peer_has_attached: false,
            pages: None,
        }
    }
}

/// The writer's side.
impl SharedLink {
    /// Offers the peer our buffer, if that is still to do, and says whether the peer can read it by now.
    pub fn offer(&mut self, buffer: &MulticastBuffer) -> bool {
        let multicast = &mut self.multicast;
        let state = self.mapping.offer(multicast.is_lower);
        if multicast.offers_left > 0 {
            multicast.offers_left -= 1;
            let handle = buffer.segment_handle.try_clone();
            if handle
                .and_then(|handle| self.socket.write_with_segment(&[1], handle))
                .is_ok()
            {
                multicast.offers_left = 0;
                state.fetch_max(OFFERED, Relaxed);
            }
        }
        multicast.peer_has_attached =
            multicast.peer_has_attached || state.load(Relaxed) == ATTACHED;
        multicast.peer_has_attached
    }

    /// What `offer` last returned.
    #[inline(always)]
    pub fn reads_multicast_buffer(&self) -> bool {
        self.multicast.peer_has_attached
    }

    /// Sends a message whose payload is on a page of our buffer, and returns the message's number.
    pub fn send_page(&mut self, header: &Header, page: Page) -> io::Result<u64> {
        let cell = self.claim(size_of::<u32>(), false)?;
        // SAFETY: the cell has been claimed for a `u32`, and a cell's payload is aligned for one.
        unsafe { cell.cast::<u32>().write(page.number as u32) };
        self.publish(header, size_of::<u32>());
        Ok(self.end.last_sent())
    }

    pub fn is_released(&mut self, message: u64) -> bool {
        self.end.is_released(self.mapping.control(), message)
    }

    pub fn unreleased(&mut self) -> usize {
        self.end.unreleased(self.mapping.control()) as usize
    }

    pub fn has_spare(&self) -> bool {
        self.end.has_spare()
    }
}

/// The reader's side.
impl SharedLink {
    /// Looks on the socket for the handle of the peer's buffer, if the peer has just offered it.
    pub(super) fn accept_offer(&mut self) {
        let state = self.mapping.offer(!self.multicast.is_lower);
        if state.load(Relaxed) == OFFERED {
            state.store(SOUGHT, Relaxed);
            _ = (0..MOST_READS).all(|_| self.read_socket());
        }
    }

    pub(super) fn attach_pages(&mut self, handle: SegmentHandle) {
        if let Ok(pages) = Pages::attach(handle, self.mapping.slot_bytes()) {
            self.multicast.pages.get_or_insert(pages);
            self.mapping
                .offer(!self.multicast.is_lower)
                .store(ATTACHED, Relaxed);
        }
    }

    /// The address of the page that the message being received names in its `cell`.
    pub(super) fn locate_page(&self, cell: *mut u8, bytes: usize) -> io::Result<*const u8> {
        // SAFETY: a cell's payload is aligned for a `u32`, and is ours until the message is released.
        let number = unsafe { cell.cast::<u32>().read() } as usize;
        let pages = self.multicast.pages.as_ref();
        let page = pages.and_then(|pages| pages.locate(number, bytes));
        page.map(<*mut u8>::cast_const).ok_or_else(damaged)
    }
}
