//! Joining with a device, wrong arguments, and the helpers in `ringfold::cuda`.

use ringfold::cuda::{self, Location};
use ringfold::cudarc::driver::CudaContext;
use ringfold::raw::Buffers;
use ringfold::{Communicator, Config, Custom, Element, Memory, Operator, Sum, UniqueId, View};

use crate::common::ranks::{Links, Ranks};
use crate::support::{Gpu, alone, assert_says, calls_in_flight, paths};

pub fn join_two(devices: [Option<usize>; 2]) -> [ringfold::Result<Communicator>; 2] {
    let id = &UniqueId::local().unwrap();
    std::thread::scope(|scope| {
        let join = |rank: usize| {
            let mut config = Config::default();
            config.device = devices[rank];
            scope.spawn(move || Communicator::join(id, rank, 2, &config))
        };
        [0, 1].map(join).map(|thread| thread.join().unwrap())
    })
}

#[test]
fn a_bad_ordinal_fails_the_join_on_every_rank() {
    let sees = format!("sees {}", cuda::device_count().unwrap());
    for joined in join_two([Some(0), Some(99)]) {
        assert_says(joined, &["rank 1", "no CUDA device 99", &sees]);
    }
}

#[test]
fn if_a_rank_has_no_device_only_host_calls_work() {
    Ranks::new(2, Links::Shared)
        .with(|rank, config| config.device = (rank == 0).then_some(0))
        .threads(|mut comm| {
            let mut values = CudaContext::new(0)
                .unwrap()
                .default_stream()
                .clone_htod(&[1_u8])
                .unwrap();
            assert_says(
                comm.all_reduce(&mut values, Sum),
                &["rank 1 joined without", "Config::device"],
            );
            let mut sum = [1_u8];
            comm.all_reduce(&mut sum, Sum)
                .and_then(|()| comm.synchronize())
                .unwrap();
            assert_eq!(sum, [2]);
        });
}

#[test]
fn wrong_arguments_leave_the_communicator_usable() {
    paths(2)[0].threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1.0_f32; 4]);
        // SAFETY: the snippet only computes with its operands.
        let misspelt =
            unsafe { Custom::cuda_commutative("T combine(T a, T b) {\n return a + bee; }") };
        assert_says(
            comm.all_reduce(&mut values, misspelt),
            &["reducer(2)", "\"bee\" is undefined"],
        );
        assert_says(
            comm.all_reduce(&mut values, Custom::ordered(|a: f32, _| a)),
            &["with_cuda"],
        );
        assert_says(
            comm.all_reduce((&values, &mut [0.0_f32; 4]), Sum),
            &["device memory", "host memory"],
        );

        // SAFETY: the snippet only computes with its operands.
        let too_small = unsafe {
            Custom::<[u32; 2]>::cuda_ordered("typedef int T; T combine(T a, T b) { return a; }")
        };
        // SAFETY: the views lie within `values`, and the calls are refused.
        let view = |offset, format| unsafe {
            View::from_raw(gpu.address(&values) + offset, 1, format, Memory::Device)
        };
        let too_small = ringfold::Reducer::reduction(&too_small);
        assert_says(
            comm.all_reduce(Buffers::in_place(view(0, <[u32; 2]>::FORMAT)), too_small),
            &["T must have 8 bytes"],
        );
        assert_says(
            comm.all_reduce(Buffers::in_place(view(2, f32::FORMAT)), Operator::Sum),
            &["multiple of 4 bytes"],
        );
        calls_in_flight(&mut comm, &gpu);
    });
}

#[test]
fn addresses_are_told_apart_without_loading_the_driver() {
    alone(&[], || {
        let ordinary = [0_u8; 8];
        assert_eq!(cuda::locate(ordinary.as_ptr() as usize), Location::Pageable);
        assert!(!cuda::is_driver_loaded());

        let last = cuda::device_count().unwrap() - 1;
        let address = cuda::allocate(last, 100).unwrap();
        assert!(cuda::is_driver_loaded());
        assert_eq!(cuda::current_device(), Ok(None));
        assert_eq!(cuda::locate(address + 99), Location::Device(last));
        assert_eq!(cuda::locate(ordinary.as_ptr() as usize), Location::Pageable);
        // SAFETY: the memory is not read.
        let pinned = unsafe { CudaContext::new(0).unwrap().alloc_pinned::<u8>(8) }.unwrap();
        assert_eq!(
            cuda::locate(pinned.as_ptr().unwrap() as usize),
            Location::Pinned
        );
        cuda::free(address).unwrap();
        assert_says(cuda::free(address), &["not a live allocation"]);

        let found = cuda::describe();
        assert!(found.driver.as_ref().unwrap().0 >= 12 && found.nvrtc.as_ref().unwrap().0.0 >= 12);
        assert!(
            found
                .to_string()
                .contains(&format!("device {last}: {}", found.devices[last].name))
        );
    });
}
