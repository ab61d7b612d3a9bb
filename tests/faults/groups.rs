//! Many ranks and many groups: what they hold, and what happens when descriptors run out.

use std::fs::File;
use std::sync::atomic::AtomicBool;

use libc::{SIGKILL, SIGSTOP};
use ringfold::{Communicator, Error, Result, UniqueId};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::ending::holdings;
use crate::rig::*;

fn make_groups(rank: &mut Rank, count: usize) -> Vec<Communicator> {
    let everyone = Vec::from_iter(0..rank.size());
    Vec::from_iter((0..count).map(|_| rank.subgroup(&everyone).unwrap()))
}

#[test]
fn a_group_holds_no_thread_or_descriptor_until_it_is_used() {
    side_by_side([Via::Shared, Via::Tcp], |via| {
        let id = UniqueId::local().unwrap().to_string();
        let limited = ["sh", "-c", "ulimit -Sn 1024 && exec \"$0\""];
        let start = |rank| via.start(&limited, rank, 4, &[("RINGFOLD_ID", &id)]);
        let job = Job((0..4).map(start).collect()).joined();
        job.ask((), |rank, ()| {
            rank.barrier().unwrap();
            pause(100);
            let before = holdings(rank, ());
            let mut groups = make_groups(rank, 400);
            // The one descriptor that may be new is the parent's waker.
            let after = holdings(rank, ());
            assert!(
                after[0] <= before[0] + 1 && after[1] == before[1],
                "{before:?} became {after:?}"
            );
            rank.barrier().unwrap();
            // Used, they need more than the soft limit.
            for (salt, group) in groups.iter_mut().enumerate() {
                Call {
                    salt,
                    ..Call::new(ringfold::Collective::AllToAll, 3)
                }
                .make(group)
                .unwrap();
            }
            assert!(holdings(rank, ())[0] > 1024);
        });
    });
}

#[test]
fn dropping_fifty_groups_does_not_wait_for_a_stopped_peer() {
    within(SECOND, "dropped", || {
        let job = Job::with(Via::Tcp, 2, &[]);
        job[1].tell((), |rank, ()| std::mem::forget(make_groups(rank, 50)));
        job[0].ask(job[1].pid(), |rank, peer| {
            let groups = make_groups(rank, 50);
            // SAFETY: the test keeps its process, so the number is still that process's.
            assert_eq!(unsafe { libc::kill(peer as i32, SIGSTOP) }, 0);
            let started = now();
            drop(groups);
            rank.leave(());
            now() - started
        })
    });
}

#[test]
fn a_failure_ends_only_the_groups_that_it_concerns() {
    let job = Job::new(Via::Shared);
    let outcomes = job.tell(&[3], (), |rank, ()| {
        let mut healthy = rank.subgroup(&[0, 1, 2]).unwrap();
        let mut aborted = rank.subgroup(&[2, 1, 0]).unwrap();
        rank.send(&[0_u8], 3).unwrap();
        if rank.rank() == 1 {
            aborted.monitor().abort();
        }
        let errors = [aborted.barrier(), rank.barrier()];
        // A subgroup by name can be formed even now.
        let never = AtomicBool::new(false);
        let monitor = rank.monitor();
        let mut late = monitor
            .subgroup(&[1, 0, 2], "late", rank.config(), &never)
            .unwrap();
        (
            errors,
            [&mut healthy, &mut late].map(|it| Call::sum(100).make(it)),
        )
    });
    // Rank 3 dies once the others have formed their groups.
    job[3].ask((), |rank, ()| {
        (0..3).for_each(|peer| rank.receive(&mut [0_u8], peer).unwrap());
    });
    job[3].signal(SIGKILL);
    for ([aborted, whole], healthy) in results(outcomes).0 {
        assert_eq!(aborted, Err(Error::Aborted { rank: 1 }));
        assert!(
            matches!(whole, Err(Error::Lost { rank: 3, .. })),
            "{whole:?}"
        );
        assert_eq!(healthy, [Ok(()), Ok(())]);
    }
}

#[test]
fn ranks_that_are_not_neighbours_name_a_dead_a_late_and_a_differing_rank() {
    side_by_side([Via::Shared, Via::Tcp], |via| {
        let mut job = Job::with(via, 24, &[("RINGFOLD_ALGO", "ring")]);
        assert!(job.ask((), holdings).iter().all(|it| it[0] < 24));
        job.call(Call::sum(100));
        job.call(Call::message(100, 0, 12));
        for victim in [0, 11] {
            job.suffer(victim, Call::sum(100), || job[victim].signal(SIGKILL));
            job.0.remove(victim);
            let survivors = Vec::from_iter((0..=job.0.len()).filter(|&rank| rank != victim));
            assert_eq!(
                job.ask((), Rank::shrink_away),
                vec![Ok(survivors); job.0.len()]
            );
        }

        job.ask((), |rank, ()| rank.monitor().set_timeout(2 * SECOND));
        let (error, _) = job.suffer(7, Call::sum(100), now);
        assert_says(error, &["rank 7 has not made that call"]);
        job.ask((), Rank::shrink_away);

        let errors = job.ask((), |rank, ()| {
            let call = Call::broadcast(0, if rank.rank() == 13 { 1 } else { 0 });
            _ = rank.call(call);
            rank.call_until_failure(Call::sum(1))
        });
        errors
            .iter()
            .for_each(|it| assert_says(it, &["root 0", "root 1"]));
    });
}

#[test]
fn a_launchers_id_serves_one_join_after_another() {
    let id = UniqueId::local_reusable().unwrap().to_string();
    let start = |rank| Via::Shared.start(&[], rank, 3, &[("RINGFOLD_ID", &id)]);
    Job((0..3).map(start).collect()).ask((), |rank, ()| {
        let mut all = vec![Communicator::from_env().unwrap()];
        let before = holdings(rank, ());
        all.extend((0..5).map(|_| Communicator::from_env().unwrap()));
        assert_eq!(holdings(rank, ())[1], before[1], "threads");
        all.iter_mut().for_each(|it| Call::sum(9).make(it).unwrap());
    });
}

/// Leaves the process no descriptor, and no way to raise its limit.
fn use_up_descriptors(_: &mut Rank, (): ()) {
    let limit = Some(getrlimit(Resource::Nofile).current.unwrap().min(200));
    let current = limit;
    let maximum = limit;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    std::mem::forget(Vec::from_iter(std::iter::from_fn(|| {
        File::open("/dev/null").ok()
    })));
}

#[test]
fn running_out_of_descriptors_on_either_end_is_a_prompt_error_that_says_so() {
    let cases = [
        (Via::Shared, 0),
        (Via::Shared, 1),
        (Via::Tcp, 0),
        (Via::Tcp, 1),
    ];
    side_by_side(cases, |(via, full)| {
        within(2 * SECOND, format!("{via:?}, rank {full}"), || {
            let job = Job::with(via, 2, &[]);
            job[full].ask((), use_up_descriptors);
            let started = now();
            for error in job.ask(Call::sum(10), Rank::call_until_failure) {
                assert_says(error, &[&format!("on rank {full}"), "Too many open files"]);
            }
            now() - started
        });
    });
}

#[test]
fn a_rendezvous_that_runs_out_of_descriptors_says_so() {
    let port = ReservedPort::new();
    let limited = ["sh", "-c", "ulimit -n 24 && exec \"$0\""];
    let settings = [
        ("RINGFOLD_ADDRESS", &*port.address()),
        ("RINGFOLD_TIMEOUT", "5"),
    ];
    let start =
        |rank| Via::Shared.start(if rank == 0 { &limited } else { &[] }, rank, 12, &settings);
    let outcomes: Vec<Result<()>> = Job((0..12).map(start).collect()).ask((), Rank::join);
    assert!(outcomes.iter().all(Result::is_err));
    assert_says(outcomes[0].as_ref().unwrap_err(), &["Too many open files"]);
}
