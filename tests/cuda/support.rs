//! A rank's GPU as the tests use it, and the checks that several of them repeat.

use std::sync::Arc;

use ringfold::config::GpuWait;
use ringfold::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr, result};
use ringfold::{Collective, Communicator, Config, Memory, Operation, Operator, Sum};

use crate::common::matrix::{Arena, Case, Kind, cases, collectives};
use crate::common::ranks::{Children, Links, Ranks};
use crate::common::reference::{assert_same, f16, reduced, samples};

/// The bytes of one slot in every stripe. The tests ask for two stripes of the smallest slots, so that their
/// sizes do not depend on the GPU.
pub const ROUND_BYTES: usize = 2 * (16 << 10);
/// A count of 4-byte elements that no queue can hold at once.
pub const LONG: usize = ROUND_BYTES / 4 * 6 + 5;

/// Each rank has a GPU of its own, as far as there are enough.
pub fn spread(rank: usize, config: &mut Config) {
    config.device = Some(rank % ringfold::cuda::device_count().unwrap());
    config.gpu_buffer = 8 * ROUND_BYTES;
}

pub fn one_gpu(_rank: usize, config: &mut Config) {
    spread(0, config);
}

/// Kernels spin, even among threads. Such ranks need a process to themselves: another test that frees memory
/// would wait for them.
pub fn spinning(rank: usize, config: &mut Config) {
    spread(rank, config);
    config.gpu_wait = GpuWait::Kernel;
}

pub fn in_rounds(rank: usize, config: &mut Config) {
    spread(rank, config);
    config.gpu_wait = GpuWait::Stream;
}

pub fn host_slots(rank: usize, config: &mut Config) {
    spread(rank, config);
    config.peer_access = false;
}

/// Only the pairs without rank 1 use each other's memory.
pub fn some_host_slots(rank: usize, config: &mut Config) {
    spread(rank, config);
    config.peer_access = rank != 1;
}

/// Ranks linked by each of the three paths.
pub fn paths(size: usize) -> [Ranks; 3] {
    let local = Ranks::new(size, Links::Shared);
    [
        local.with(spread),
        local.with(host_slots),
        Ranks::new(size, Links::Tcp).with(spread),
    ]
}

pub struct Gpu(pub Arc<CudaStream>);

impl Gpu {
    pub fn of(comm: &mut Communicator) -> Self {
        let stream = CudaContext::new(comm.device().unwrap())
            .unwrap()
            .new_stream()
            .unwrap();
        comm.set_stream(&stream);
        Self(stream)
    }

    pub fn put<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.0.clone_htod(values).unwrap()
    }

    pub fn get<T: DeviceRepr>(&self, values: &CudaSlice<T>) -> Vec<T> {
        self.0.clone_dtoh(values).unwrap()
    }

    pub fn address<T>(&self, values: &CudaSlice<T>) -> usize {
        values.device_ptr(&self.0).0 as usize
    }
}

impl Arena for Gpu {
    const MEMORY: Memory = Memory::Device;

    fn hold(&self, bytes: &mut [u8], call: &mut dyn FnMut(usize)) {
        let buffer = self.put(bytes);
        call(self.address(&buffer));
        bytes.copy_from_slice(&self.get(&buffer));
    }
}

/// Memory from `cuMemAlloc`, which other GPUs can use. cudarc's slices come from a pool, which they cannot.
pub struct Plain<'g>(pub &'g Gpu);

impl Arena for Plain<'_> {
    const MEMORY: Memory = Memory::Device;

    fn hold(&self, bytes: &mut [u8], call: &mut dyn FnMut(usize)) {
        let stream = &self.0.0;
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the allocation has the length of `bytes`, and both outlive the stream's use of them.
        unsafe {
            let address = result::malloc_sync(bytes.len()).unwrap();
            result::memcpy_htod_async(address, bytes, stream.cu_stream()).unwrap();
            call(address as usize);
            result::memcpy_dtoh_async(bytes, address, stream.cu_stream()).unwrap();
            stream.synchronize().unwrap();
            result::free_sync(address).unwrap();
        }
    }
}

/// Runs `body` in a process of its own, with these variables set.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    let children = Children::start_with(
        1,
        |_, command| _ = command.envs(variables.iter().copied()),
        |_| body(),
    );
    children
        .into_iter()
        .for_each(|children| children.expect_success(&format!("{variables:?}")));
}

/// Runs `body` in a process for each rank, with these variables set.
pub fn processes(ranks: Ranks, variables: &[(&str, &str)], body: impl FnOnce(Communicator)) {
    let body = |rank| body(Communicator::from_launcher(&ranks.config(rank)).unwrap());
    let children = Children::start_with(
        ranks.size,
        |_, command| _ = command.envs(variables.iter().copied()),
        body,
    );
    children
        .into_iter()
        .for_each(|children| children.expect_success(&format!("{ranks:?} {variables:?}")));
}

/// The core of the suite: every collective, a message of many tiles, calls in flight, and groups.
pub fn core(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    for case in cases(&[Kind::of::<f16>()], 600, 1)
        .iter()
        .filter(|case| case.operator != Operator::Product)
    {
        case.check(&mut comm, &gpu);
    }
    for (collective, seed) in collectives().zip(0..) {
        Case::new(collective, Kind::of::<f16>(), Operator::Sum, 50, seed)
            .check(&mut comm, &Plain(&gpu));
    }
    Case::new(
        Collective::AllReduce,
        Kind::of::<f32>(),
        Operator::Sum,
        LONG * comm.size(),
        2,
    )
    .check(&mut comm, &gpu);
    calls_in_flight(&mut comm, &gpu);
    a_group_meets_single_calls(&mut comm, &gpu);
}

pub fn calls_in_flight(comm: &mut Communicator, gpu: &Gpu) {
    let mut buffers =
        Vec::from_iter((0..12).map(|salt| gpu.put(&samples::<f32>(comm.rank(), 40, salt))));
    buffers
        .iter_mut()
        .for_each(|buffer| comm.all_reduce(buffer, Sum).unwrap());
    comm.synchronize().unwrap();
    for (buffer, salt) in buffers.iter().zip(0..) {
        assert_same(
            &gpu.get(buffer),
            &reduced(Operator::Sum, comm.size(), 40, salt),
            salt,
        );
    }
}

/// Rank 0 sends to the next rank and receives from the last in one group. The others make two calls, in
/// the one order and then in the other, so no fixed order of rank 0's steps would do for both.
pub fn a_group_meets_single_calls(comm: &mut Communicator, gpu: &Gpu) {
    let rank = comm.rank();
    let size = comm.size();
    let count = LONG;
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    for salt in 0..2 {
        let mine = gpu.put(&samples::<u32>(rank, count, salt));
        let mut theirs = gpu.put(&vec![0_u32; count]);
        let mut calls = [
            Operation::send(&mine, next),
            Operation::receive(&mut theirs, previous),
        ];
        if salt == 1 {
            calls.reverse();
        }
        if rank == 0 {
            comm.group(calls).unwrap();
        } else {
            calls.into_iter().for_each(|call| comm.run(call).unwrap());
        }
        comm.synchronize().unwrap();
        assert_same(&gpu.get(&theirs), &samples(previous, count, salt), salt);
    }
}

/// Fails unless the error's text has all of `words`.
#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(result: ringfold::Result<T>, words: &[&str]) {
    let text = result.unwrap_err().to_string();
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{text:?} lacks one of {words:?}"
    );
}
