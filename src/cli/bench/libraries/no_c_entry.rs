//! Takes the place of `c_entry.rs` in a build without CUDA, which has no C functions.

use ringfold::Communicator;

use super::nccl::Nccl;
use crate::cli::bench::calls::buffers::RankBuffers;

pub struct CEntry {
    pub library: Nccl,
}

impl CEntry {
    pub fn new(_: &mut Vec<Communicator>, _: &[RankBuffers]) -> Option<Self> {
        None
    }

    pub fn take_out(&self, _: &mut Vec<Communicator>) {}

    pub fn put_back(&self, _: &mut Vec<Communicator>) {}
}
