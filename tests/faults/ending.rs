//! Aborting and dropping, and what they leave behind.

use std::time::Duration;

use libc::{SIGKILL, SIGSTOP};
use ringfold::{Communicator, Error, UniqueId};

use crate::rig::*;

on_every_link!(an_abort_from_another_thread_ends_every_call);
fn an_abort_from_another_thread_ends_every_call(via: Via) {
    within(SECOND, "returned", || {
        // Rank 3 never calls, so the others are asleep.
        let job = Job::new(via);
        job.call(Call::sum(1000));
        let waiting = job.tell(&[1, 3], Call::sum(1000), Rank::call_until_failure);
        let aborting = job[1].tell((), |rank, ()| {
            let monitor = rank.monitor();
            let other = std::thread::spawn(move || {
                pause(100);
                (now(), monitor.abort()).0
            });
            (
                rank.call_until_failure(Call::sum(1000)),
                other.join().unwrap(),
            )
        });
        let (((error, struck), returned), (mut errors, ended)) =
            (aborting.timed(), results(waiting));
        errors.extend([error, job[3].ask(Call::sum(1000), Rank::call_until_failure)]);
        assert_eq!(errors, vec![Error::Aborted { rank: 1 }; 4]);
        // Peers behind TCP give their own GPUs half a second too, after the aborting rank has given its.
        let grace = if via == Via::CudaTcp {
            SECOND / 2
        } else {
            Duration::ZERO
        };
        (ended - grace).max(returned) - struck
    });
}

on_every_link!(abort_and_drop_return_though_the_peers_are_dead_or_stopped);
fn abort_and_drop_return_though_the_peers_are_dead_or_stopped(via: Via) {
    side_by_side(
        [(SIGKILL, false), (SIGSTOP, false), (SIGSTOP, true)],
        |(signal, aborts)| {
            within(SECOND, format!("signal {signal}, abort: {aborts}"), || {
                let job = Job::new(via);
                job.call(Call::sum(1000));
                (1..4).for_each(|rank| _ = job[rank].signal(signal));
                job[0].ask(aborts, |rank, aborts| {
                    let started = now();
                    aborts.then(|| rank.monitor().abort());
                    rank.leave(());
                    now() - started
                })
            });
        },
    );
}

on_every_link!(a_drop_still_delivers_what_was_sent);
fn a_drop_still_delivers_what_was_sent(via: Via) {
    // The long message is more than a TCP receiver takes unasked, so part of it is still with its sender.
    let long = Call::message(if via == Via::Tcp { 50_000 } else { 10_000 }, 0, 1);
    side_by_side([false, true], |leaves_one_unread| {
        let job = Job::with(via, 2, &[]);
        job.call(Call::message(1, 0, 1));
        if leaves_one_unread {
            job[1].ask(Call::message(100, 1, 0), Rank::call).unwrap();
        }
        job[0].ask(long, Rank::call).unwrap();
        job[0].ask(Call::broadcast(1000, 0), Rank::call).unwrap();
        job[0].ask((), Rank::leave);
        job[0].signal(SIGKILL);
        pause(100);
        assert_eq!(job[1].ask(long, Rank::call), Ok(()));
        assert_eq!(job[1].ask(Call::broadcast(1000, 0), Rank::call), Ok(()));
        assert_says(
            job[1].ask(Call::sum(1), Rank::call_until_failure),
            &["rank 0 is lost: it left"],
        );
    });
}

/// Descriptors, threads, shared mappings, and all mappings.
pub fn holdings(_: &mut Rank, (): ()) -> [usize; 4] {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps
        .lines()
        .filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        shared.count(),
        maps.lines().count(),
    ]
}

/// Joins, calls and drops. Of every five cycles one is aborted, one mismatched and one fails to join.
fn cycle(rank: &mut Rank, (number, id, place): (usize, String, usize)) {
    let mut config = Rank::settings();
    let kind = number % 5;
    config.pack_threshold += usize::from(kind == 0) * place;
    match Communicator::join(id.parse::<UniqueId>().unwrap(), place, 3, &config) {
        Ok(comm) => rank.comm = Some(comm),
        Err(error) => return assert!(kind < 2, "{error}"),
    }
    if kind == 1 && place == 2 {
        rank.monitor().abort();
    }
    let outcome = rank.call(Call::sum(if kind == 2 { 300 + place } else { 300 }));
    assert_eq!(outcome.is_ok(), kind > 2, "cycle {number}: {outcome:?}");
    rank.leave(());
}

fn run_cycles(via: Via, cycles: usize) {
    let job = Job((0..3).map(|rank| via.start(&[], rank, 3, &[])).collect());
    let run = |cycles: usize| {
        for number in 0..cycles {
            let id = job[number % 3].ask((), |_, ()| UniqueId::local().unwrap().to_string());
            results(
                (0..3)
                    .map(|rank| job[rank].tell((number, id.clone(), rank), cycle))
                    .collect(),
            );
        }
        // The thread of an id's maker ends by itself, soon after the last rank has gone.
        pause(700);
        job.ask((), holdings)
    };
    // The first cycles fill the C library's caches of stacks and arenas. Those may still grow a little.
    let before = run(15);
    let started = now();
    let mut after = run(cycles);
    let allowed = [0, 0, 0, 12];
    while (0..3).any(|rank| (0..4).any(|at| after[rank][at] > before[rank][at] + allowed[at])) {
        assert!(
            now() - started < Duration::from_secs(30 + cycles as u64 / 10),
            "{before:?} became {after:?}"
        );
        after = run(0);
    }
    println!(
        "{cycles} cycles over {via:?} in {:.1?}: {before:?} became {after:?}",
        now() - started
    );
}

on_every_link!(cycles_leave_nothing_behind);
fn cycles_leave_nothing_behind(via: Via) {
    run_cycles(via, if via.is_cuda() { 10 } else { 60 });
}

#[test]
#[ignore = "slow"]
fn a_thousand_cycles_leave_nothing_behind() {
    side_by_side([Via::Shared, Via::Tcp], |via| run_cycles(via, 1000));
}

on_every_link!(what_a_rank_sent_before_it_exited_can_be_read);
fn what_a_rank_sent_before_it_exited_can_be_read(via: Via) {
    side_by_side([false, true], |runs_handlers| {
        read_after_exit(via, runs_handlers);
    });
}

/// Rank 0 ends by `process::exit` if it `runs_handlers`. Otherwise it ends by `_exit`, as a forked worker does.
fn read_after_exit(via: Via, runs_handlers: bool) {
    let job = Job::with(via, 3, &[]);
    let broadcast = Call::broadcast(1000, 0);
    job[0]
        .ask(broadcast, Rank::call)
        .unwrap_or_else(|it| panic!("{it}"));
    job[0].tell::<bool, ()>(runs_handlers, |_, runs_handlers| match runs_handlers {
        true => std::process::exit(0),
        // SAFETY: exiting is always sound.
        false => unsafe { libc::_exit(0) },
    });
    pause(500);
    assert_eq!(
        results(job.tell(&[0], broadcast, Rank::call)).0,
        [Ok(()), Ok(())]
    );
    for error in results(job.tell(&[0], Call::sum(1), Rank::call_until_failure)).0 {
        assert_says(error, &["rank 0 is lost", "without a goodbye"]);
    }
}

#[test]
fn a_long_message_arrives_though_its_receiver_first_sends_to_the_closed_rank() {
    side_by_side([(2, 1), (24, 12)], |(size, receiver)| {
        let job = Job::with(Via::Tcp, size, &[]);
        let long = Call::message(50_000, 0, receiver);
        job[0].ask(long, Rank::call).unwrap();
        job[0].ask((), Rank::leave);
        pause(1000);
        let calls = [Call::message(1, receiver, 0), long];
        let [sent, received] = calls.map(|it| job[receiver].ask(it, Rank::call));
        assert_says(sent.unwrap_err(), &["rank 0 is lost: it left"]);
        assert_eq!(received, Ok(()));
    });
}
