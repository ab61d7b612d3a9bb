//! The spinning kernel under the stand-in's harsher schedules and its weak memory.

use std::ffi::c_void;
use std::process::Command;
use std::sync::Mutex;

use ringfold::{
    Algorithm, Collective, Communicator, Config, Error, Monitor, Operation, Operator, Sum,
};

use crate::common::matrix::{Case, Kind, algorithms, collectives};
use crate::common::ranks::{Children, Links, Ranks};
use crate::common::reference::{assert_same, bf16, hash, reduced, samples};
use crate::groups;
use crate::stand_in::{counted, counter, stand_in_function};
use crate::support::{Gpu, LONG, alone, core, paths, processes, spinning};

const WEAK: (&str, &str) = ("STAND_IN_WEAK", "1");

fn spinning_threads(size: usize) -> Ranks {
    Ranks::new(size, Links::Shared).with(spinning)
}

#[test]
fn the_core_passes_in_weak_memory() {
    for (ranks, seed) in paths(2).into_iter().zip(["1", "2", "3"]) {
        processes(ranks, &[WEAK, ("STAND_IN_SEED", seed)], core);
    }
}

#[test]
fn every_algorithm_runs_in_one_launch_with_no_data_race() {
    alone(&[WEAK, ("STAND_IN_DEVICES", "5")], || {
        for (algorithm, seed) in algorithms().zip(0..) {
            let links = if algorithm == Some(Algorithm::Hierarchical) {
                Links::Hosts(2)
            } else {
                Links::Shared
            };
            Ranks::new(3 + seed as usize % 3, links)
                .with(spinning)
                .by(algorithm)
                .threads(|mut comm| {
                    let gpu = Gpu::of(&mut comm);
                    for collective in collectives() {
                        Case::new(collective, Kind::of::<bf16>(), Operator::Sum, 90, seed)
                            .check(&mut comm, &gpu);
                    }
                    Case::new(
                        Collective::AllReduce,
                        Kind::of::<bf16>(),
                        Operator::Sum,
                        LONG,
                        seed,
                    )
                    .check(&mut comm, &gpu);
                });
        }
        assert_eq!([counter("data_races"), counter("unfenced_reuses")], [0, 0]);
    });
}

/// Steps with more than eight sources or sinks are split.
#[test]
fn eleven_ranks_spin() {
    alone(&[("STAND_IN_DEVICES", "11")], || {
        spinning_threads(11)
            .by(Some(Algorithm::Direct))
            .threads(|mut comm| {
                let gpu = Gpu::of(&mut comm);
                for (collective, operator) in [
                    (Collective::AllReduce, Operator::Mean),
                    (Collective::AllToAll, Operator::Sum),
                ] {
                    Case::new(collective, Kind::of::<bf16>(), operator, 400, 1)
                        .check(&mut comm, &gpu);
                }
            });
    });
}

#[test]
fn a_collective_needs_only_one_resident_block() {
    processes(
        paths(3)[0],
        &[("STAND_IN_RESIDENT_BLOCKS", "1")],
        |mut comm| {
            let gpu = Gpu::of(&mut comm);
            Case::new(
                Collective::AllReduce,
                Kind::of::<f32>(),
                Operator::Sum,
                3 * LONG,
                1,
            )
            .check(&mut comm, &gpu);
            assert_eq!(counter("largest_grid"), 2);
        },
    );
}

#[test]
fn a_group_does_not_make_its_caller_wait() {
    for ranks in [paths(2)[0], paths(2)[2]] {
        ranks.processes(groups::a_long_group_returns_before_the_peer_has_called);
    }
}

#[test]
fn two_threads_can_be_made_to_spin_on_one_gpu() {
    let on_one_gpu = |_, config: &mut Config| spinning(0, config);
    alone(&[("STAND_IN_SMS", "4")], || {
        let mut comms = Ranks::new(2, Links::Shared)
            .with(on_one_gpu)
            .threads(|comm| comm);
        let gpus = Vec::from_iter(comms.iter_mut().map(Gpu::of));
        let mut buffers = [0, 1].map(|rank| gpus[rank].put(&samples::<f32>(rank, LONG, 0)));
        let launches = counted(["launches"], || {
            // Neither call waits for the other, so one thread can make them in turn.
            comms
                .iter_mut()
                .zip(&mut buffers)
                .for_each(|(comm, buffer)| comm.all_reduce(buffer, Sum).unwrap());
            comms
                .iter_mut()
                .for_each(|comm| comm.synchronize().unwrap());
        });
        assert_eq!(launches, [2]);
        assert_same(
            &gpus[1].get(&buffers[1]),
            &reduced(Operator::Sum, 2, LONG, 0),
            "the sum",
        );
    });
}

/// Sends more than the slots hold in both directions at once. Returns how many accesses the stand-in found
/// unordered. The data is not checked, since a weakened kernel may well get it wrong.
fn unordered_accesses() -> u64 {
    spinning_threads(2).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let peer = 1 - comm.rank();
        let mine = gpu.put(&samples::<u32>(comm.rank(), LONG, 0));
        let mut theirs = gpu.put(&vec![0_u32; LONG]);
        let exchange = [
            Operation::send(&mine, peer),
            Operation::receive(&mut theirs, peer),
        ];
        comm.group(exchange)
            .and_then(|()| comm.synchronize())
            .unwrap();
    });
    counter("data_races") + counter("unfenced_reuses")
}

/// The same for a group whose blocks wait for each other.
fn unordered_accesses_between_blocks() -> u64 {
    spinning_threads(2).threads(groups::dependent_sums_beside_a_receive);
    counter("data_races") + counter("unfenced_reuses")
}

/// The names are those that the kernels give their orderings.
#[test]
fn removing_or_narrowing_any_fence_acquire_or_release_is_found_out() {
    const BETWEEN_GPUS: [&str; 4] = [
        "release-payload",
        "acquire-payload",
        "release-credit",
        "acquire-credit",
    ];
    const BETWEEN_BLOCKS: [&str; 2] = ["release-job", "acquire-job"];
    alone(&[WEAK], || {
        assert_eq!(
            unordered_accesses() + unordered_accesses_between_blocks(),
            0
        );
        let known = (BETWEEN_GPUS.len() + BETWEEN_BLOCKS.len()) as u64;
        assert_eq!(
            counter("orderings"),
            known,
            "this test must know every ordering"
        );
    });
    let check = |mutation: String, unordered: fn() -> u64| {
        alone(&[WEAK, ("STAND_IN_WEAKEN", &mutation)], || {
            assert!(
                unordered() > 0 && counter("weakened") > 0,
                "{mutation} went unnoticed"
            );
        });
    };
    for name in BETWEEN_GPUS {
        check(format!("order:{name}"), unordered_accesses);
        check(format!("order:{name}:gpu"), unordered_accesses);
    }
    for name in BETWEEN_BLOCKS {
        check(format!("order:{name}"), unordered_accesses_between_blocks);
    }
}

/// Aborts the `monitors` once kernels have run so many more instructions. They stand still until then.
fn abort_after(instructions: u64, monitors: Vec<Monitor>) {
    static MONITORS: Mutex<Vec<Monitor>> = Mutex::new(Vec::new());
    extern "C" fn abort(_: *mut c_void) {
        // Each abort gives the work half a second, which it cannot use, so the seeds run side by side.
        let monitors = std::mem::take(&mut *MONITORS.lock().unwrap());
        std::thread::scope(|scope| {
            monitors
                .iter()
                .for_each(|monitor| _ = scope.spawn(|| monitor.abort()))
        });
    }
    *MONITORS.lock().unwrap() = monitors;
    // SAFETY: that is the function's type.
    let arm: extern "C" fn(u64, Option<extern "C" fn(*mut c_void)>, usize) =
        unsafe { stand_in_function("standInAfterInstructions") };
    arm(instructions, Some(abort), 0);
}

/// In each of eight schedules, 25 pairs of ranks are aborted at once, each wherever the seeded schedule has brought its blocks. The last
/// call of each rank has no partner, so no kernel ends by itself.
#[test]
fn an_abort_at_a_random_instruction_ends_every_kernel() {
    const WORLDS: usize = 25;
    let prepare = |seed: usize, command: &mut Command| {
        _ = command
            .env("STAND_IN_SEED", seed.to_string())
            .env("STAND_IN_SMS", "32")
    };
    let children = Children::start_with(8, prepare, |seed| {
        let mut worlds =
            Vec::from_iter((0..WORLDS).map(|_| spinning_threads(2).threads(|comm| comm)));
        let monitors = Vec::from_iter(
            worlds
                .iter()
                .enumerate()
                .map(|(at, comms)| comms[at % 2].monitor()),
        );
        let mut ranks = Vec::new();
        for (at, comms) in worlds.iter_mut().enumerate() {
            let count = [9, 300, 1100, 2500][hash(at, seed, 0) as usize % 4];
            for comm in comms {
                let gpu = Gpu::of(comm);
                let buffer = gpu.put(&samples::<f32>(comm.rank(), count, 0));
                gpu.0.synchronize().unwrap();
                ranks.push((comm, gpu, buffer));
            }
        }
        let [instructions] = counted(["instructions"], || {
            ranks
                .iter_mut()
                .for_each(|(comm, _, buffer)| comm.all_reduce(buffer, Sum).unwrap());
            ranks
                .iter_mut()
                .for_each(|(comm, ..)| Communicator::synchronize(comm).unwrap());
        });
        abort_after(1 + hash(0, seed, 1) % (instructions / 2), monitors);
        for (comm, _, buffer) in &mut ranks {
            let peer = 1 - comm.rank();
            let _ = comm
                .all_reduce(&mut *buffer, Sum)
                .and_then(|()| comm.receive(&mut buffer.slice_mut(..9), peer));
        }
        for (comm, gpu, _) in &mut ranks {
            gpu.0.synchronize().unwrap();
            assert!(matches!(
                Communicator::synchronize(comm),
                Err(Error::Aborted { .. })
            ));
        }
    });
    children
        .into_iter()
        .for_each(|children| children.expect_success("aborts"));
}
