//! A box that can be moved while its contents are borrowed.

use std::marker::PhantomData;
use std::ptr::NonNull;

/// Moving a `Box` would invalidate the addresses that started transfers have of its contents.
pub(crate) struct Anchored<B>(NonNull<B>, PhantomData<B>);

// SAFETY: it owns its `B`, as a `Box` does.
unsafe impl<B: Send> Send for Anchored<B> {}

// SAFETY: a shared reference gives safe code no access to the `B`.
unsafe impl<B: Send> Sync for Anchored<B> {}

impl<B> Anchored<B> {
    pub fn new(contents: B) -> Self {
        Self(Box::leak(Box::new(contents)).into(), PhantomData)
    }

    /// # Safety
    /// Nothing that comes from the result is used after `self` has been dropped, consumed or borrowed again.
    pub unsafe fn borrow<'b>(&self) -> &'b mut B {
        // SAFETY: the pointer came from a box, and the caller promises that this is the only use.
        unsafe { &mut *self.0.as_ptr() }
    }

    pub fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, and `drop` will not free it again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Anchored<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, which `into_inner` has not taken.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
