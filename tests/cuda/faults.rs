//! Every fault ends in an error that names the rank and the cause, and the stream drains.

use std::time::{Duration, Instant};

use ringfold::{Communicator, Config, Error, Max, Operator, Result, Sum};

use crate::common::ranks::{Children, Links, Ranks, TIME_LIMIT};
use crate::common::reference::{assert_same, reduced, samples};
use crate::support::{Gpu, LONG, assert_says, calls_in_flight, paths, spread};

/// The outcome of a call once it has run. Whatever it is, it must be the same wherever the user asks.
#[track_caller]
fn outcome(comm: &mut Communicator, gpu: &Gpu, called: Result<()>) -> Result<()> {
    gpu.0.synchronize().unwrap();
    let seen = comm.monitor().check();
    let outcome = called.and(comm.synchronize());
    if outcome.is_err() {
        assert_eq!(seen, outcome);
        assert_eq!(comm.all_reduce(&mut gpu.put(&[0_u8]), Sum), outcome);
    }
    outcome
}

pub fn rank_1_differs(mut comm: Communicator, how: usize) {
    let gpu = Gpu::of(&mut comm);
    let start = Instant::now();
    let input = gpu.put(&[1.0_f32; 64]);
    let mut output = gpu.put(&[7.0_f32; 64]);
    let (called, words) = match (comm.rank() == 1, how) {
        (true, 0) => (comm.all_reduce((&input, &mut output), Max), "max"),
        (true, 1) => (
            comm.all_reduce((&input.slice(1..), &mut output.slice_mut(1..)), Sum),
            "63 × f32",
        ),
        (true, 2) => (comm.broadcast(&mut output, 0), "broadcast"),
        (true, _) => (comm.all_reduce(&mut [1.0_f32; 64], Sum), "on the GPU"),
        (false, _) => (
            comm.all_reduce((&input, &mut output), Sum),
            ["max", "63 × f32", "broadcast", "on the GPU"][how],
        ),
    };
    assert_says(
        outcome(&mut comm, &gpu, called),
        &["call #0", "rank 1 called", "64 × f32, sum", words],
    );
    assert_eq!(gpu.get(&output), [7.0; 64], "a payload was used");
    assert!(start.elapsed() < Duration::from_secs(5));
}

#[test]
fn ranks_that_differ_are_shown_both_calls() {
    for (ranks, how) in paths(2).into_iter().cycle().skip(2).zip(0..4) {
        ranks.processes(|comm| rank_1_differs(comm, how));
    }
    for (ranks, how) in paths(3).into_iter().cycle().zip(0..4) {
        ranks.threads(|comm| rank_1_differs(comm, how));
    }
}

/// The next call has the same signature, so only its number shows that it is not the awaited one.
#[test]
fn a_call_of_no_elements_is_not_mistaken_for_the_next() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&[1_u8; 8]);
        let first = comm.all_reduce(&mut values.slice_mut(..8 * comm.rank()), Sum);
        let called = first.and_then(|()| comm.all_reduce(&mut values, Sum));
        assert_says(
            outcome(&mut comm, &gpu, called),
            &["call #0", "0 × u8", "8 × u8"],
        );
    });
}

#[test]
fn a_receive_of_another_length_is_an_error() {
    paths(2)[2].threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&vec![1_u32; LONG * 2 + comm.rank()]);
        let called = if comm.rank() == 0 {
            comm.send(&values, 1)
        } else {
            comm.receive(&mut values, 0)
        };
        assert_says(
            outcome(&mut comm, &gpu, called),
            &["rank 0 sent", "rank 1 received", "send_receive"],
        );
    });
}

#[test]
fn a_killed_rank_is_named_by_all_the_others() {
    for ranks in paths(3) {
        let children = Children::start(3, |rank| {
            let mut comm = Communicator::from_launcher(&ranks.config(rank)).unwrap();
            let gpu = Gpu::of(&mut comm);
            let mut values = gpu.put(&vec![1.0_f32; 3 * LONG]);
            comm.all_reduce(&mut values.slice_mut(..4), Sum)
                .and_then(|()| comm.synchronize())
                .unwrap();
            if rank == 1 {
                std::thread::sleep(Duration::from_millis(200));
                // SAFETY: it takes no pointer.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            let start = Instant::now();
            let called = comm.all_reduce(&mut values, Sum);
            assert!(matches!(
                outcome(&mut comm, &gpu, called),
                Err(Error::Lost { rank: 1, .. })
            ));
            drop(comm);
            assert!(start.elapsed() < Duration::from_secs(5));
        });
        children.into_iter().for_each(|mut children| {
            _ = [0, 2].map(|rank| children.expect_success_of(rank, "a kill"))
        });
    }
}

fn rank_1_leaves(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    if comm.rank() == 0 {
        let called = comm.receive(&mut gpu.put(&[0_u8; 4]), 1);
        assert_says(
            outcome(&mut comm, &gpu, called),
            &["rank 1 is lost", "left"],
        );
    }
}

#[test]
fn a_rank_that_leaves_without_calling_is_named() {
    paths(2)[0].processes(rank_1_leaves);
    paths(2)[2].processes(rank_1_leaves);
    paths(2)[0].threads(rank_1_leaves);
}

/// Stays alive without a call until the communicator fails.
fn await_failure(comm: &Communicator) -> Result<()> {
    let start = Instant::now();
    loop {
        comm.monitor().check()?;
        assert!(
            start.elapsed() < TIME_LIMIT,
            "the communicator did not fail"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn impatient(rank: usize, config: &mut Config) {
    spread(rank, config);
    config.timeout = Duration::from_secs(2);
}

#[test]
fn a_rank_that_never_calls_is_named_at_the_timeout() {
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        let called = if comm.rank() == 0 {
            comm.all_gather(&mut gpu.put(&[1_u8; 4]))
        } else {
            await_failure(&comm)
        };
        assert_says(
            outcome(&mut comm, &gpu, called),
            &["timed out waiting for rank 1", "all_gather"],
        );
    };
    Ranks::new(2, Links::Shared).with(impatient).processes(body);
    Ranks::new(2, Links::Shared).with(impatient).threads(body);
}

pub fn rank_0_is_aborted(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let mut values = gpu.put(&vec![1_u32; LONG]);
    let monitor = comm.monitor();
    let start = Instant::now();
    let called = std::thread::scope(|scope| {
        if comm.rank() != 0 {
            return await_failure(&comm);
        }
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            monitor.abort();
        });
        comm.broadcast(&mut values, 1)
            .and_then(|()| comm.synchronize())
    });
    assert_eq!(
        outcome(&mut comm, &gpu, called),
        Err(Error::Aborted { rank: 0 })
    );
    assert!(start.elapsed() < Duration::from_secs(5));
}

#[test]
fn an_abort_releases_a_waiting_stream() {
    paths(2)[2].processes(rank_0_is_aborted);
    paths(2)[0].threads(rank_0_is_aborted);
}

/// Rank 1 is late, so rank 0's work is still queued when it aborts.
#[test]
fn an_abort_lets_healthy_work_finish() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let mut values = gpu.put(&samples::<f32>(comm.rank(), 100, 0));
        comm.all_reduce(&mut gpu.put(&[0.0_f32]), Sum)
            .and_then(|()| comm.synchronize())
            .unwrap();
        std::thread::sleep(Duration::from_millis(50) * comm.rank() as u32);
        comm.all_reduce(&mut values, Sum).unwrap();
        if comm.rank() == 0 {
            comm.monitor().abort();
        }
        assert_same(
            &gpu.get(&values),
            &reduced(Operator::Sum, 2, 100, 0),
            "the sum",
        );
    });
}

#[test]
fn a_drop_delivers_what_was_enqueued() {
    for ranks in paths(2) {
        ranks.processes(|mut comm| {
            let gpu = Gpu::of(&mut comm);
            let [mut long, mut short] =
                [LONG, 9].map(|count| gpu.put(&samples::<u32>(comm.rank(), count, 0)));
            if comm.rank() == 0 {
                comm.broadcast(&mut long, 0)
                    .and_then(|()| comm.send(&short, 1))
                    .unwrap();
                return drop(comm);
            }
            std::thread::sleep(Duration::from_millis(50));
            comm.broadcast(&mut long, 0)
                .and_then(|()| comm.synchronize())
                .unwrap();
            std::thread::sleep(Duration::from_millis(150));
            comm.receive(&mut short, 0)
                .and_then(|()| comm.synchronize())
                .unwrap();
            assert_same(&gpu.get(&long), &samples(0, LONG, 0), "the long one");
            assert_same(&gpu.get(&short), &samples(0, 9, 0), "the short one");
        });
    }
}

#[test]
fn a_stopped_rank_is_named() {
    let ranks = Ranks::new(2, Links::Shared).with(impatient);
    let children = Children::start(2, |rank| {
        let mut comm = Communicator::from_launcher(&ranks.config(rank)).unwrap();
        let gpu = Gpu::of(&mut comm);
        if rank == 1 {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGSTOP) };
        }
        let called = comm.all_gather(&mut gpu.put(&[1_u8; 4]));
        let error = outcome(&mut comm, &gpu, called).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Lost { rank: 1, .. } | Error::Timeout { rank: 1, .. }
            ),
            "{error}"
        );
    });
    children
        .into_iter()
        .for_each(|mut children| _ = children.expect_success_of(0, "a stop"));
}

/// A thread is held back in the call, and a process in `synchronize`.
#[test]
fn a_blocked_caller_can_be_interrupted() {
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        comm.interrupt_when(|| true);
        let called = match comm.rank() {
            0 => comm
                .receive(&mut gpu.put(&[0_u8; 4]), 1)
                .and_then(|()| comm.synchronize()),
            _ => await_failure(&comm),
        };
        assert_eq!(called, Err(Error::Aborted { rank: 0 }));
    };
    paths(2)[0].processes(body);
    paths(2)[0].threads(body);
}

#[test]
fn survivors_shrink_and_split_and_go_on() {
    paths(4)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        if comm.rank() == 0 {
            return;
        }
        let called = comm.all_reduce(&mut gpu.put(&[1.0_f32; 4]), Sum);
        assert_says(outcome(&mut comm, &gpu, called), &["rank 0 is lost"]);
        let (mut rest, _) = comm.shrink(&[]).unwrap();
        let mut part = rest.split(Some(rest.rank() % 2), 0).unwrap().unwrap();
        assert_eq!((rest.size(), part.size()), (3, 2 - rest.rank() % 2));
        calls_in_flight(&mut rest, &gpu);
        calls_in_flight(&mut part, &gpu);
    });
}
