//! What needs the stand-in driver: its counters, its switches, or several GPUs.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ringfold::cudarc::driver::CudaContext;
use ringfold::{Communicator, Operation, Sum};

use crate::arguments::join_two;
use crate::common::ranks::{Links, Ranks};
use crate::support::{Gpu, LONG, alone, assert_says, core, one_gpu, paths, processes, spread};
use crate::{direct, faults, graphs, groups};

/// One of the stand-in's own functions.
///
/// # Safety
/// `F` is its type.
pub unsafe fn stand_in_function<F: Copy>(name: &str) -> F {
    static DRIVER: LazyLock<libloading::Library> = LazyLock::new(|| {
        ringfold::cuda::device_count().unwrap();
        // SAFETY: the library is loaded already.
        unsafe { libloading::Library::new("libcuda.so.1") }.unwrap()
    });
    // SAFETY: the caller's promise, and the library is never unloaded.
    *unsafe { DRIVER.get::<F>(name) }.unwrap()
}

/// One of the counters in docs/stand-in.md.
pub fn counter(name: &str) -> u64 {
    // SAFETY: that is the function's type, and it is given a C string.
    unsafe {
        let read: unsafe extern "C" fn(*const c_char) -> u64 = stand_in_function("standInCounter");
        read(CString::new(name).unwrap().as_ptr())
    }
}

/// By how much `work` raises each counter.
pub fn counted<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(counter);
    work();
    std::array::from_fn(|at| counter(names[at]) - before[at])
}

const HARSH: &[(&str, &str)] = &[("STAND_IN_QUEUES", "1"), ("STAND_IN_STRICT", "1")];

#[test]
fn the_core_passes_with_one_hardware_queue_and_loads_that_wait() {
    let sharing = Ranks::new(3, Links::Shared).with(one_gpu);
    alone(HARSH, || {
        sharing.threads(core);
        sharing.threads(groups::everything_in_one_group);
        paths(3)[0].threads(core);
        sharing.threads(direct::calls_follow_each_other);
        paths(2)[0].threads(direct::sends_of_any_length_keep_their_order);
        groups::one_thread_drives(sharing);
        groups::one_thread_drives(paths(2)[2]);
    });
    processes(sharing, HARSH, core);
    processes(paths(2)[2], HARSH, groups::everything_in_one_group);
    processes(paths(2)[0], HARSH, graphs::replays_mix_with_direct_calls);
}

/// Ranks 0 and 2 share a queue. What rank 2 waits for comes from rank 0 by way of another process.
#[test]
fn ranks_that_share_a_queue_can_depend_on_each_other_through_a_third() {
    let body = |process: usize| {
        let id: &ringfold::UniqueId = &std::env::var("RINGFOLD_ID").unwrap().parse().unwrap();
        let ranks = Ranks::new(3, Links::Shared).with(one_gpu);
        let run = |rank| core(Communicator::join(id, rank, 3, &ranks.config(rank)).unwrap());
        std::thread::scope(|scope| {
            (process..3)
                .step_by(2)
                .for_each(|rank| _ = scope.spawn(move || run(rank)))
        });
    };
    let children = crate::common::ranks::Children::start_with(
        2,
        |_, command| _ = command.envs(HARSH.iter().copied()),
        body,
    );
    children
        .into_iter()
        .for_each(|children| children.expect_success("two processes"));
}

#[test]
fn the_core_passes_without_ipc() {
    processes(paths(2)[0], &[("STAND_IN_NO_IPC", "1")], |comm| {
        assert_eq!(
            counted(["peer_copies", "peer_kernel_bytes"], || core(comm)),
            [0, 0]
        );
    });
}

#[test]
fn the_core_passes_with_peer_access_between_only_some_gpus() {
    alone(&[("STAND_IN_PEERS", "none")], || {
        assert_eq!(
            counted(["peer_copies", "peer_kernel_bytes"], || _ =
                paths(2)[0].threads(core)),
            [0, 0]
        );
    });
    processes(paths(3)[0], &[("STAND_IN_PEERS", "pairs")], core);
    alone(&[("STAND_IN_PEERS", "pairs")], || {
        _ = paths(3)[0].threads(core)
    });
}

#[test]
fn the_core_passes_on_several_hosts_with_several_gpus_each() {
    processes(
        Ranks::new(4, Links::Hosts(2)).with(spread),
        &[("STAND_IN_STRICT", "1")],
        core,
    );
}

#[test]
fn the_core_passes_and_faults_end_without_stream_waits() {
    let off = &[("STAND_IN_NO_STREAM_WAITS", "1")];
    alone(off, || {
        Ranks::new(2, Links::Shared).with(one_gpu).threads(core);
        paths(2)[0].threads(faults::rank_0_is_aborted);
    });
    processes(paths(2)[2], off, core);
    processes(paths(2)[0], off, |comm| faults::rank_1_differs(comm, 0));
}

/// Rank 0 makes no further driver call until rank 1 has its result.
#[test]
fn work_that_a_peer_awaits_runs_on_a_driver_that_waits_to_be_asked() {
    for ranks in paths(2) {
        processes(ranks, &[("STAND_IN_LAZY", "1")], |mut comm| {
            let gpu = Gpu::of(&mut comm);
            let mut values = gpu.put(&[1 + comm.rank() as u32; 9]);
            comm.all_reduce(&mut values, Sum).unwrap();
            if comm.rank() == 1 {
                assert_eq!(gpu.get(&values), [3; 9]);
            }
            comm.barrier().unwrap();
            core(comm);
        });
    }
}

#[test]
fn threads_on_gpus_of_their_own_can_capture() {
    alone(&[], || {
        let mut comms = paths(2)[0].threads(|comm| comm);
        graphs::one_thread_captures(&mut comms);
    });
}

pub fn assert_returns_to(live: u64) {
    let start = Instant::now();
    while counter("live_allocations") != live {
        assert!(
            start.elapsed() < Duration::from_secs(10),
            "{} allocations are left",
            counter("live_allocations")
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The context is kept alive, or its end would hide a leak. Ranks leave at different times.
#[test]
fn a_drop_frees_everything() {
    let use_and_drop = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        comm.all_reduce(&mut gpu.put(&[1_u32; 9]), Sum).unwrap();
        std::thread::sleep(Duration::from_millis(60) * comm.rank() as u32);
        (gpu, comm.monitor())
    };
    alone(&[], || {
        let _kept = paths(3).map(|ranks| ranks.threads(use_and_drop));
        assert_returns_to(0);
    });
    processes(paths(2)[0], &[], |comm| {
        let _kept = use_and_drop(comm);
        assert_returns_to(0);
    });
}

#[test]
fn a_driver_error_at_join_or_in_a_call_reaches_every_rank() {
    for call in ["cuMemAlloc:3", "cuMemcpyHtoDAsync:1", "cuEventCreate:1"] {
        alone(&[("STAND_IN_FAIL", call)], || {
            let _kept = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap());
            for joined in join_two([Some(0), Some(1)]) {
                assert_says(
                    joined.and_then(|mut comm| comm.barrier()),
                    &["on rank", &call[..call.len() - 2]],
                );
            }
            assert_returns_to(0);
        });
    }
    // Joining takes a launch on each GPU, and two on each rank.
    let [peers, pinned, _] = paths(2);
    for (ranks, call) in [
        (pinned, "cuLaunchKernel:8"),
        (peers, "cuLaunchKernel:7"),
        (peers, "cuMemcpyPeerAsync:2"),
    ] {
        alone(&[("STAND_IN_FAIL", call)], || {
            ranks.threads(|mut comm| {
                let mut values = Gpu::of(&mut comm).put(&[1_u32; 9]);
                let outcome = comm.all_reduce(&mut values, Sum).and(comm.synchronize());
                assert_says(outcome, &["on rank", &call[..call.len() - 2]]);
            });
        });
    }
}

/// A rank fails after it has offered its buffer, and frees it at once. A later use would be a fault or a race.
#[test]
fn a_rank_that_fails_in_a_direct_call_takes_its_buffer_back() {
    for failure in [
        "cuStreamWaitEvent:3",
        "cuStreamWaitEvent:4",
        "cuLaunchKernel:6",
    ] {
        alone(
            &[("STAND_IN_FAIL", failure), ("STAND_IN_STRICT", "1")],
            || {
                Ranks::new(2, Links::Shared)
                    .with(one_gpu)
                    .threads(|mut comm| {
                        let context = CudaContext::new(0).unwrap();
                        // SAFETY: the buffer is used on its own stream alone, except by the call under test.
                        unsafe { context.disable_event_tracking() };
                        let gpu = Gpu(context.new_stream().unwrap());
                        let called = comm.all_reduce(&mut gpu.put(&vec![1_u32; LONG]), Sum);
                        assert_says(
                            called.and_then(|()| comm.barrier()),
                            &["on rank", &failure[..failure.len() - 2]],
                        );
                        context.synchronize().unwrap();
                    });
            },
        );
    }
}

#[test]
fn a_buffer_or_a_stream_of_another_gpu_is_refused() {
    paths(1)[0].threads(|mut comm| {
        let [ours, other] =
            [0, 1].map(|ordinal| Gpu(CudaContext::new(ordinal).unwrap().new_stream().unwrap()));
        let on = |values, gpu: &Gpu| Operation::all_reduce(values, Sum).on(&gpu.0);
        let mut here = ours.put(&[1_u8]);
        let mut there = other.put(&[1_u8]);
        assert_says(
            comm.run(on(&mut there, &ours)),
            &["buffer", "device 1", "device 0"],
        );
        assert_says(
            comm.run(on(&mut here, &other)),
            &["stream", "device 1", "device 0"],
        );
    });
}

/// The directory on the loader's path that holds `file`.
fn directory_of(file: &str) -> PathBuf {
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .find(|directory| directory.join(file).exists())
        .unwrap_or_default()
}

/// A real driver or toolkit on the loader's default path would be found all the same.
#[test]
fn what_is_missing_is_named_with_its_remedy_and_nvrtc_is_found_where_it_is_installed() {
    let driver = directory_of("libcuda.so.1");
    let nvrtc = directory_of("libnvrtc.so.13");
    let site = nvrtc.ancestors().nth(3).unwrap_or(&nvrtc);
    let bare = |path, site| {
        let unset = [
            "PATH",
            "VIRTUAL_ENV",
            "CONDA_PREFIX",
            "CUDA_HOME",
            "CUDA_PATH",
        ]
        .map(|name| (name, ""));
        [
            &unset[..],
            &[
                ("LD_LIBRARY_PATH", path),
                ("PYTHONPATH", site),
                ("HOME", "/dev/null"),
                ("XDG_CACHE_HOME", ""),
            ],
        ]
        .concat()
    };
    let driver = driver.to_str().unwrap();
    let site = site.to_str().unwrap();
    let fails = |words: &[&str]| {
        join_two([Some(0); 2])
            .into_iter()
            .for_each(|joined| assert_says(joined, words));
        assert!(ringfold::cuda::describe().to_string().contains(words[0]));
        join_two([None; 2])
            .into_iter()
            .for_each(|joined| _ = joined.unwrap());
    };
    alone(&bare("", ""), || {
        fails(&["no CUDA driver", "install NVIDIA's driver"])
    });
    alone(&bare(driver, ""), || {
        fails(&["NVRTC", "pip install nvidia-cuda-nvrtc"])
    });
    // One rank compiles only the utilities.
    let joins = || _ = paths(1)[0].threads(|comm| comm);
    alone(&bare(driver, site), joins);
    // Only the interpreter knows this part of its path.
    let bin = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("python/bin");
    if std::env::var_os("TEST_WORLD").is_none() {
        std::fs::create_dir_all(&bin).unwrap();
        std::fs::write(
            bin.join("python3"),
            format!("#!/bin/sh\necho\necho '{site}'\n"),
        )
        .unwrap();
        let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        std::fs::set_permissions(bin.join("python3"), executable).unwrap();
    }
    let mut variables = bare(driver, "");
    variables.push(("PATH", bin.to_str().unwrap()));
    alone(&variables, joins);
    for (variable, directory) in [("CONDA_PREFIX", "lib"), ("CUDA_HOME", "lib64")] {
        let prefix = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(variable);
        if std::env::var_os("TEST_WORLD").is_none() {
            let _ = std::fs::remove_dir_all(&prefix);
            std::fs::create_dir_all(&prefix).unwrap();
            std::os::unix::fs::symlink(&nvrtc, prefix.join(directory)).unwrap();
        }
        let mut variables = bare(driver, "");
        variables.push((variable, prefix.to_str().unwrap()));
        alone(&variables, joins);
    }
}
