//! A rank is stopped, late, slow, or never calls.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use libc::{SIGCONT, SIGSTOP};
use ringfold::{Custom, Error, Operation};

use crate::rig::*;

/// Four ranks that have made the call `first`, and only then get `timeout`. So it does not limit their start.
fn job_after(first: Call, via: Via, algorithm: &str, timeout: Duration) -> Job {
    let job = Job::with(via, 4, &[("RINGFOLD_ALGO", algorithm)]);
    job.call(first);
    job.ask(timeout, |rank, timeout| rank.monitor().set_timeout(timeout));
    job
}

on_every_link!(a_stopped_rank_is_named_at_the_timeout);
fn a_stopped_rank_is_named_at_the_timeout(via: Via) {
    within(3 * SECOND, "named", || {
        let job = job_after(Call::sum(1000), via, "auto", 2 * SECOND);
        let stopped = job[2].tell(Call::sum(1000), Rank::call_until_failure);
        let (error, delay) = job.suffer(2, Call::sum(1000), || {
            pause(20);
            job[2].signal(SIGSTOP)
        });
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        assert_says(error, &["stopped or cut off"]);
        job[2].signal(SIGCONT);
        assert_says(stopped.get(), &["rank 2", "stopped or cut off"]);
        // It was only late, so it may go on with the others.
        assert_eq!(
            job.ask((), Rank::shrink_away),
            vec![Ok(vec![0, 1, 2, 3]); 4]
        );
        delay
    });
}

on_every_link!(ranks_that_resume_in_time_get_the_right_result);
fn ranks_that_resume_in_time_get_the_right_result(via: Via) {
    // One rank for part of the timeout, and the whole job for longer than it.
    side_by_side(
        [(&[1][..], 30 * SECOND), (&[0, 1, 2, 3], 2 * SECOND)],
        |(stopped, timeout)| {
            let job = job_after(Call::sum(1000), via, "auto", timeout);
            let calling = job.tell(&[3], Call::sum(LARGE / 4), Rank::call);
            pause(20);
            stopped
                .iter()
                .for_each(|&rank| _ = job[rank].signal(SIGSTOP));
            let last = job[3].tell(Call::sum(LARGE / 4), Rank::call);
            pause(2200);
            stopped
                .iter()
                .for_each(|&rank| _ = job[rank].signal(SIGCONT));
            assert_eq!((results(calling).0, last.get()), (vec![Ok(()); 3], Ok(())));
            job.call(Call::sum(1000));
        },
    );
}

on_every_link!(a_rank_that_never_calls_is_named_at_the_timeout);
fn a_rank_that_never_calls_is_named_at_the_timeout(via: Via) {
    side_by_side(["auto", "ring"], |algorithm| {
        within(3 * SECOND, algorithm, || {
            let job = job_after(Call::sum(7), via, algorithm, 2 * SECOND);
            let started = now();
            let (error, delay) = job.suffer(1, Call::sum(1000), || started);
            assert!(
                matches!(error, Error::Timeout { .. }) && delay >= 2 * SECOND,
                "after {delay:?}: {error}"
            );
            assert_says(
                error,
                &[
                    "rank 1 has not made that call",
                    "#0, all_reduce(7 × f32, sum)",
                ],
            );
            delay
        });
    });
}

on_every_link!(
    #[ignore = "waits for a minute"]
    a_minute_warns_of_a_stopped_or_idle_rank_and_the_job_goes_on
);
fn a_minute_warns_of_a_stopped_or_idle_rank_and_the_job_goes_on(via: Via) {
    side_by_side([true, false], |is_stopped| {
        let job = Job::new(via);
        job.call(Call::sum(7));
        is_stopped.then(|| job[1].signal(SIGSTOP));
        let started = now();
        let waiting = job.tell(&[1], Call::sum(1000), Rank::call);
        while job[3].log().is_empty() {
            assert!(now() - started < 70 * SECOND, "no warning came");
            pause(100);
        }
        println!("warned after {:.1?}: {}", now() - started, job[3].log());
        assert!(now() - started >= 60 * SECOND);
        if is_stopped {
            assert_says(job[3].log(), &["rank 1 has not answered", "stopped"]);
            pause(5000);
            job[1].signal(SIGCONT);
        } else {
            let parts = [
                "rank 1 has not made that call",
                "#0, all_reduce(7 × f32, sum)",
            ];
            assert_says(job[3].log(), &parts);
        }
        assert_eq!(job[1].ask(Call::sum(1000), Rank::call), Ok(()));
        assert_eq!(results(waiting).0, vec![Ok(()); 3]);
        assert_eq!(job[3].log().lines().count(), 1);
    });
}

/// The reducers are closures, which only the host runs.
#[test]
fn slow_progress_is_no_timeout() {
    side_by_side(
        [(Via::Shared, true), (Via::Tcp, true), (Via::Shared, false)],
        |(via, reduces)| {
            let job = Job::with(via, 4, &[("RINGFOLD_TIMEOUT", "2")]);
            let started = now();
            let outcomes = job.ask((), if reduces { reduce_slowly } else { send_slowly });
            assert_eq!(outcomes, vec![Ok(()); 4]);
            assert!(now() - started > 3 * SECOND);
        },
    );
}

/// One call in which rank 1 takes 100 ms over each 128 KiB.
fn reduce_slowly(rank: &mut Rank, (): ()) -> ringfold::Result<()> {
    let is_slow = rank.rank() == 1;
    let reduced = AtomicUsize::new(0);
    let add = Custom::commutative(move |a: u64, b| {
        if is_slow && reduced.fetch_add(1, Relaxed).is_multiple_of(3 << 14) {
            pause(100);
        }
        a + b
    });
    let mut values: Vec<u64> = (0..32 << 16).collect();
    rank.all_reduce(&mut values, add)?;
    assert!(values.iter().zip(0..).all(|(&sum, at)| sum == 4 * at));
    rank.barrier()
}

/// Rank 0 waits in one group for messages that rank 1 sends now and then, and the rest wait for both.
fn send_slowly(rank: &mut Rank, (): ()) -> ringfold::Result<()> {
    let mut received = [[0_u8]; 11];
    match rank.rank() {
        0 => {
            rank.group(
                received
                    .iter_mut()
                    .map(|buffer| Operation::receive(buffer, 1)),
            )?;
            assert_eq!(received.concat(), Vec::from_iter(0..11));
        }
        1 => (0..11)
            .inspect(|_| pause(300))
            .try_for_each(|number: u8| rank.send(&[number], 0))?,
        _ => {}
    }
    rank.barrier()
}

/// The CPU time of this process, without that of the stand-in driver's thread, which does a GPU's work.
fn host_cpu_time() -> Duration {
    let mut time = clock(libc::CLOCK_PROCESS_CPUTIME_ID);
    for thread in std::fs::read_dir("/proc/self/task").unwrap() {
        let folder = thread.unwrap().path();
        let read = |file| std::fs::read_to_string(folder.join(file));
        if read("comm").is_ok_and(|name| name == "stand-in\n") {
            let statistics = read("schedstat").unwrap();
            let nanoseconds = statistics.split(' ').next().unwrap().parse().unwrap();
            time = time.saturating_sub(Duration::from_nanos(nanoseconds));
        }
    }
    time
}

on_every_link!(waiting_for_a_late_rank_costs_little_cpu_time);
fn waiting_for_a_late_rank_costs_little_cpu_time(via: Via) {
    // A GPU rank also has a watchdog and a proxy thread, which wake on timers.
    let percent = if via.is_cuda() { 4 } else { 2 };
    within(3 * SECOND * percent / 100, "CPU time in 3 s", || {
        let job = Job::new(via);
        job.call(Call::sum(1000));
        let waiting = job.tell(&[2], (), |rank, ()| {
            let before = host_cpu_time();
            rank.call(Call::sum(1000)).unwrap();
            host_cpu_time().saturating_sub(before)
        });
        pause(3000);
        job[2].ask(Call::sum(1000), Rank::call).unwrap();
        results(waiting).0.into_iter().max().unwrap()
    });
}

/// Waits until the process has printed all of `parts`, and returns how long that took.
fn await_warning(process: &Subprocess, parts: &[&str]) -> Duration {
    let started = now();
    while !parts.iter().all(|part| process.log().contains(part)) {
        assert!(
            now() - started < 30 * SECOND,
            "no warning: {}",
            process.log()
        );
        pause(50);
    }
    now() - started
}

#[test]
fn a_rank_that_waits_for_a_refused_call_is_told_within_seconds() {
    within(8 * SECOND, "told", || {
        let job = Job::with(Via::Shared, 2, &[]);
        let waiting = job[0].tell(Call::broadcast(5, 1), Rank::call);
        assert!(job[1].ask(Call::broadcast(5, 9), Rank::call).is_err());
        let delay = await_warning(
            &job[0],
            &["rank 1 has not made that call", "was refused", "9"],
        );
        assert_eq!(job[1].ask(Call::broadcast(5, 1), Rank::call), Ok(()));
        assert_eq!(waiting.get(), Ok(()));
        delay
    });
}

#[test]
fn a_receive_that_waits_against_a_collective_is_told_within_seconds() {
    within(8 * SECOND, "told", || {
        let job = Job::with(Via::Shared, 2, &[]);
        job[0].tell(Call::sum(7), Rank::call);
        job[1].tell(Call::message(3, 0, 1), Rank::call);
        let parts = ["wait for each other", "all_reduce(7", "send_receive("];
        await_warning(&job[0], &parts) + await_warning(&job[1], &parts)
    });
}
