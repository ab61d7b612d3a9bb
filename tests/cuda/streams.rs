//! Which stream a call is ordered on, and what waits for what.

use ringfold::cudarc::driver::{CudaContext, result};
use ringfold::raw::Buffers;
use ringfold::{Element, Memory, Operation, Operator, Stream, Sum, View};

use crate::common::reference::{assert_same, reduced, samples};
use crate::support::{Gpu, paths};

/// Only the stream orders the upload before the call, and the download after it.
#[test]
fn a_call_is_ordered_on_its_buffers_own_stream() {
    paths(2)[0].threads(|mut comm| {
        let context = CudaContext::new(comm.device().unwrap()).unwrap();
        for (stream, salt) in [
            context.default_stream(),
            context.per_thread_stream(),
            context.new_stream().unwrap(),
        ]
        .into_iter()
        .zip(0..)
        {
            let input = stream
                .clone_htod(&samples::<f32>(comm.rank(), 103, salt))
                .unwrap();
            let mut output = stream.alloc_zeros::<f32>(105).unwrap();
            comm.all_reduce((&input.slice(..), &mut output.slice_mut(1..104)), Sum)
                .unwrap();
            let expected = [
                &[0.0],
                &reduced::<f32>(Operator::Sum, 2, 103, salt)[..],
                &[0.0],
            ]
            .concat();
            assert_same(&stream.clone_dtoh(&output).unwrap(), &expected, salt);
        }
    });
}

#[test]
fn calls_run_in_issue_order_whatever_their_streams() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let others = [(); 2].map(|()| gpu.0.context().new_stream().unwrap());
        let streams = [
            Stream::NULL,
            (&others[0]).into(),
            Stream::PER_THREAD,
            (&others[1]).into(),
        ];
        let values = gpu.put(&samples::<u32>(comm.rank(), 64, 0));
        let address = gpu.address(&values);
        gpu.0.synchronize().unwrap();
        for stream in streams.iter().cycle().take(16) {
            // SAFETY: `values` outlives the calls. A raw view keeps cudarc from ordering them for us.
            let view = unsafe { View::from_raw(address, 64, u32::FORMAT, Memory::Device) };
            comm.run(Operation::all_reduce(Buffers::in_place(view), Operator::Sum).on(stream))
                .unwrap();
        }
        comm.synchronize().unwrap();
        let expected = reduced::<u32>(Operator::Sum, 2, 64, 0)
            .into_iter()
            .map(|sum| sum << 15);
        assert_eq!(gpu.get(&values), Vec::from_iter(expected));
    });
}

#[test]
fn a_buffer_is_tracked_on_a_stream_that_is_not_its_own() {
    paths(2)[0].threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let side = gpu.0.context().new_stream().unwrap();
        // SAFETY: `side` outlives the calls.
        let raw = unsafe { Stream::from_raw(side.cu_stream() as usize) };
        for (stream, salt) in [Stream::from(&side), raw].iter().cycle().zip(0..8) {
            let mut values = gpu.put(&samples::<f32>(comm.rank(), 500, salt));
            comm.run(Operation::all_reduce(&mut values, Sum).on(stream))
                .unwrap();
            assert_same(
                &gpu.get(&values),
                &reduced(Operator::Sum, 2, 500, salt),
                salt,
            );
        }
    });
}

#[test]
fn a_group_waits_for_all_its_streams_and_holds_them_all() {
    paths(2)[0].threads(|mut comm| {
        let context = CudaContext::new(comm.device().unwrap()).unwrap();
        // SAFETY: each buffer is used on its own stream alone, except by the group under test.
        unsafe { context.disable_event_tracking() };
        let gpus = [(); 3].map(|()| Gpu(context.new_stream().unwrap()));
        for round in 0..4 {
            let mut buffers = [0, 1, 2]
                .map(|at| gpus[at].put(&samples::<f32>(comm.rank(), 300, round + at as u64)));
            comm.group(
                buffers
                    .iter_mut()
                    .map(|buffer| Operation::all_reduce(buffer, Sum)),
            )
            .unwrap();
            for (at, buffer) in buffers.iter().enumerate() {
                assert_same(
                    &gpus[at].get(buffer),
                    &reduced(Operator::Sum, 2, 300, round + at as u64),
                    at,
                );
            }
        }
    });
}

#[test]
fn the_current_context_is_left_as_it_was() {
    paths(2)[0].threads(|mut comm| {
        assert_eq!(ringfold::cuda::current_device(), Ok(None), "after joining");
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1_u8; 9]);
        assert_eq!(ringfold::cuda::current_device(), Ok(comm.device()));
        // SAFETY: no context is a valid one to make current.
        unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
        comm.all_reduce(&mut values, Sum)
            .and_then(|()| comm.synchronize())
            .unwrap();
        drop(comm);
        assert_eq!(
            ringfold::cuda::current_device(),
            Ok(None),
            "after a call and a drop"
        );
        assert_eq!(gpu.get(&values), [2; 9]);
    });
}
