//! A rank's multicast buffer: shared pages on which it writes once what several ranks of its host are to read.
//!
//! Each reader gets a message that holds only the page's number, so order, headers and waking stay the
//! links' business. A page is free again when all those messages have been released.

use std::io;

use crate::os::{Segment, SegmentHandle};
use crate::plan::QUEUE_DEPTH;

/// More than a queue holds, so that a writer runs out only once it may wait.
const PAGES: usize = 2 * QUEUE_DEPTH;

/// Keeps a page's lines out of step with those of long buffers, which start near the start of a memory page.
const FIRST_PAGE: usize = 1024;

/// A mapping of a multicast buffer, ours or a peer's.
pub(crate) struct Pages {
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

/// A message that names a page: the peer that it went to, and its mark on that link.
pub(crate) type Reader = (usize, u64);

/// A page that may be written.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub number: usize,
    pub address: *mut u8,
}

pub(crate) struct MulticastBuffer {
    pages: Pages,
    pub(crate) segment_handle: SegmentHandle,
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
