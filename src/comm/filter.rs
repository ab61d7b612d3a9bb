//! The sources and tags that a receive accepts.

/// In a receive or a probe, any source or any tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Any;

/// The source or the tag that a receive accepts: a number, or [`Any`]. With an `Option`, `None` is any.
pub trait Filter<T> {
    /// The one value that it accepts, unless it accepts any.
    fn only(self) -> Option<T>;
}

impl<T> Filter<T> for Any {
    #[inline]
    fn only(self) -> Option<T> {
        None
    }
}

impl<T> Filter<T> for Option<T> {
    #[inline]
    fn only(self) -> Option<T> {
        self
    }
}

impl Filter<usize> for usize {
    #[inline]
    fn only(self) -> Option<usize> {
        Some(self)
    }
}

impl Filter<u64> for u64 {
    #[inline]
    fn only(self) -> Option<u64> {
        Some(self)
    }
}
