//! A rank's multicast buffer: shared memory in which the rank writes a payload once, for several ranks of its host to
//! read. A *page* of the buffer has the size of a slot, not that of a page of the OS.
//!
//! Each reader gets an ordinary message that holds only the page's number, so the links still see to
//! order, headers and waking. A page is free again when all those messages have been released.

use std::io;

use crate::os::{Segment, SegmentHandle};
use crate::plan::QUEUE_DEPTH;

/// There are more pages than a queue has slots, so a writer runs out of pages only when a queue is full.
const PAGES: usize = 2 * QUEUE_DEPTH;

/// Long buffers start near the start of a memory page. This offset puts our pages in other cache sets.
const FIRST_PAGE: usize = 1024;

/// A mapping of a multicast buffer, ours or a peer's.
pub(super) struct Pages {
    segment: Segment,
    page_bytes: usize,
}

impl Pages {
    pub fn attach(segment_handle: SegmentHandle, page_bytes: usize) -> io::Result<Self> {
        Ok(Self {
            segment: Segment::attach(segment_handle, segment_bytes(page_bytes))?,
            page_bytes,
        })
    }

    /// The address of a page, if there is one of this number and `bytes` fit it.
    #[inline]
    pub fn locate(&self, page: usize, bytes: usize) -> Option<*mut u8> {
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

/// A peer that was sent a page's number, and the message that carried the number.
#[derive(Clone, Copy)]
pub(crate) struct Reader {
    pub peer: usize,
    /// The message's number on the link to that peer.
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
    pub(super) segment_handle: SegmentHandle,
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
    pub is_lower: bool,
    /// The tries that are left to send the peer our buffer's handle.
    pub offers_left: u8,
    pub peer_has_attached: bool,
    /// The peer's buffer.
    pub pages: Option<Pages>,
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
