//! What a link does for multicast: it passes the buffer's handle to the reader, and carries page numbers.
//!
//! The writer offers the handle over the link's socket. Until the reader has attached the buffer, the reader
//! gets copies in slots.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::link::SharedLink;
use super::mapping::damaged;
use super::multicast::{MulticastBuffer, Page, Pages};
use crate::os::SegmentHandle;
use crate::transport::header::Header;

/// The writer has sent the handle on the socket. Before that, an offer's state is 0.
const OFFERED: u32 = 1;
/// The reader has looked for the handle. If it did not get it, messages go on using slots.
const SOUGHT: u32 = 2;
/// The reader has mapped the buffer.
const ATTACHED: u32 = 3;

/// A reader looks for the handle in this many reads. Few wake-up bytes precede it, since each sleep reads them.
const MOST_READS: usize = 16;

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
        self.end.is_released(self.mapping.queues(), message)
    }

    pub fn unreleased(&mut self) -> usize {
        self.end.unreleased(self.mapping.queues()) as usize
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
