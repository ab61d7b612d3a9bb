//! An array's layout, type and place, whichever protocol gave them.

use ringfold::Memory;

use super::element::Element;
use super::strided::Layout;

/// What an array's owner says about it.
#[derive(Clone)]
pub struct Description {
    /// On a GPU it is contiguous.
    pub layout: Layout,
    pub element: Element,
    pub memory: Memory,
    pub is_read_only: bool,
    /// The CUDA stream on which its owner wants it used.
    pub stream: Option<usize>,
}
