//! Ranks that are all in one process, and use each other's buffers where they lie.

use std::sync::Barrier;
use std::time::Duration;

use ringfold::cudarc::driver::CudaContext;
use ringfold::{Algorithm, Communicator, Error, Operation, Operator, Stream, Sum};

use crate::common::matrix::{Kind, cases};
use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{assert_same, bf16, reduced, samples};
use crate::faults::rank_1_differs;
use crate::support::{Gpu, LONG, Plain, ROUND_BYTES, assert_says, one_gpu, spread};

fn sharing(size: usize) -> Ranks {
    Ranks::new(size, Links::Shared).with(one_gpu)
}

#[test]
fn every_collective_agrees_with_the_reference() {
    let kinds = Kind::all();
    for (size, turn) in [2, 3, 5, 8].into_iter().zip(0..) {
        let kinds = Vec::from_iter(kinds.iter().copied().skip(turn).step_by(4));
        let algorithm = (size % 2 == 1).then_some(Algorithm::Direct);
        sharing(size)
            .with([one_gpu, spread][turn / 2])
            .by(algorithm)
            .threads(|mut comm| {
                let gpu = Gpu::of(&mut comm);
                cases(&kinds, 200, turn as u64)
                    .iter()
                    .for_each(|case| case.check(&mut comm, &Plain(&gpu)));
            });
    }
}

/// Pools, which other GPUs cannot use, on all ranks and on some. Some counts are more than a slot holds.
#[test]
fn ranks_may_use_different_allocators() {
    for (size, pools) in [(2, 0b11), (3, 0b010), (5, 0b01101), (10, 0b11_0110_1001)] {
        sharing(size)
            .with(spread)
            .by((size > 8).then_some(Algorithm::Direct))
            .threads(|mut comm| {
                let gpu = Gpu::of(&mut comm);
                let mut all = cases(&[Kind::of::<bf16>()], 200, size as u64);
                all.iter_mut()
                    .skip(size % 4)
                    .step_by(4)
                    .for_each(|case| case.count += ROUND_BYTES / 2 / size.div_ceil(4));
                for case in all {
                    match pools >> comm.rank() & 1 {
                        1 => case.check(&mut comm, &gpu),
                        _ => case.check(&mut comm, &Plain(&gpu)),
                    }
                }
            });
    }
}

/// Short sends go through the slots and long ones directly, and may run ahead of their receives.
pub fn sends_of_any_length_keep_their_order(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let slot = ROUND_BYTES / 4;
    let long = LONG;
    for (count, salt) in [5, long, long, 0, 4 * slot + 1, 4 * slot, 7, long, 1]
        .into_iter()
        .zip(0..)
    {
        let sent = samples::<u32>(0, count, salt);
        if comm.rank() == 0 {
            let mut buffer = gpu.put(&sent);
            comm.send(&buffer, 1).unwrap();
            gpu.0.memset_zeros(&mut buffer).unwrap();
        } else {
            std::thread::sleep(Duration::from_millis(salt % 3 * 20));
            let mut buffer = gpu.put(&vec![0_u32; count]);
            comm.receive(&mut buffer, 0).unwrap();
            assert_same(&gpu.get(&buffer), &sent, salt);
        }
    }
    comm.synchronize().unwrap();
}

#[test]
fn a_receive_goes_where_its_send_has_gone() {
    sharing(2).threads(sends_of_any_length_keep_their_order);
    sharing(2)
        .with(spread)
        .threads(sends_of_any_length_keep_their_order);
}

#[test]
fn a_send_and_a_receive_of_different_lengths_touch_no_buffer() {
    for (sent, expected) in [(0, 1), (1, 0), (1, 2)] {
        sharing(2).threads(|mut comm| {
            let gpu = Gpu::of(&mut comm);
            let counts = [9, LONG, LONG + 1];
            let input = gpu.put(&vec![1_u32; counts[sent]]);
            let mut output = gpu.put(&vec![7_u32; counts[expected]]);
            let called = if comm.rank() == 0 {
                comm.send(&input, 1)
            } else {
                comm.receive(&mut output, 0)
            };
            let outcome = called
                .and_then(|()| comm.synchronize())
                .and_then(|()| comm.barrier());
            assert_says(
                outcome,
                &[
                    &format!("{} × u32", counts[sent]),
                    &format!("{} × u32", counts[expected]),
                ],
            );
            assert!(gpu.get(&output).iter().all(|&value| value == 7));
        });
    }
}

/// Each call takes the last one's result, on another stream, with no wait between. Then the input is
/// overwritten, which must not reach a peer that still reads it.
pub fn calls_follow_each_other(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let size = comm.size();
    let context = CudaContext::new(comm.device().unwrap()).unwrap();
    let streams = [
        context.default_stream(),
        context.per_thread_stream(),
        context.new_stream().unwrap(),
    ];
    let mut values = gpu.put(&samples::<u32>(comm.rank(), 3000, 0));
    let mut sums = gpu.put(&[0_u32; 3000]);
    for stream in streams.iter().cycle().take(9) {
        comm.run(Operation::all_reduce(&mut values, Sum).on(Stream::from(stream)))
            .unwrap();
    }
    comm.all_reduce((&values, &mut sums), Sum).unwrap();
    gpu.0.memset_zeros(&mut values).unwrap();
    let scale = |sum: u32| sum.wrapping_mul((size as u32).pow(9));
    let expected = Vec::from_iter(reduced(Operator::Sum, size, 3000, 0).into_iter().map(scale));
    assert_same(&gpu.get(&sums), &expected, "the sums");
    comm.synchronize().unwrap();
}

#[test]
fn streams_alone_keep_calls_in_order() {
    sharing(3).threads(calls_follow_each_other);
}

#[test]
fn calls_that_differ_touch_no_buffer() {
    (0..4).for_each(|how| _ = sharing(2).threads(|comm| rank_1_differs(comm, how)));
    sharing(2).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let rank = comm.rank();
        let input = gpu.put(&[1_u8; 4]);
        let mut output = gpu.put(&vec![7_u8; 4 + rank]);
        let called = comm.all_to_all_uneven((&input, &mut output), &[2, 2], &[2 + rank, 2]);
        assert_says(
            called
                .and_then(|()| comm.synchronize())
                .and_then(|()| comm.barrier()),
            &["sends 2", "expects 3"],
        );
    });
}

/// Rank 1's receive fails on its GPU, so what it then brings to the sum means nothing.
#[test]
fn a_fault_of_one_rank_spoils_the_results_of_all() {
    sharing(3).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1_u32; 8]);
        let first = match comm.rank() {
            1 => comm.receive(&mut values, 2),
            2 => comm.send(&values.slice(1..), 1),
            _ => Ok(()),
        };
        let outcome = first
            .and_then(|()| comm.all_reduce(&mut values, Sum))
            .and_then(|()| comm.synchronize());
        assert_says(outcome, &["7 × u32", "8 × u32"]);
    });
}

/// Rank 1 waits for rank 0's offer when it is aborted. Rank 0 comes after it has freed its buffer.
#[test]
fn an_abort_ends_the_wait_for_an_offer() {
    let freed = Barrier::new(2);
    sharing(2).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let monitor = comm.monitor();
        let mut values = gpu.put(&[1_u32; 8]);
        let called = std::thread::scope(|scope| {
            if comm.rank() == 0 {
                freed.wait();
            } else {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(100));
                    monitor.abort();
                });
            }
            comm.all_reduce(&mut values, Sum)
        });
        assert_eq!(gpu.get(&values), [1; 8]);
        drop(values);
        gpu.0.synchronize().unwrap();
        if comm.rank() == 1 {
            freed.wait();
        }
        assert_eq!(called, Err(Error::Aborted { rank: 1 }));
    });
}
