//! What the program around a communicator may do: take signals, and fork.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ringfold::{Error, UniqueId};

use crate::rig::*;

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` while every thread of the process gets a signal each millisecond, without `SA_RESTART`.
fn in_a_storm(work: impl FnOnce()) {
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: all zeros is a valid action with no flags, and the handler only counts.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: count as extern "C" fn(i32) as usize,
            ..std::mem::zeroed()
        };
        assert_eq!(
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()),
            0
        );
    }
    static CALM: AtomicBool = AtomicBool::new(false);
    let storm = std::thread::spawn(|| {
        let own = rustix::thread::gettid().as_raw_nonzero().get();
        while !CALM.load(Relaxed) {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let threads =
                threads.map(|entry| entry.file_name().to_str().unwrap().parse::<i32>().unwrap());
            for thread in threads.filter(|&thread| thread != own) {
                // SAFETY: the signal has a handler, and can reach only this process's threads.
                unsafe {
                    libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGUSR1)
                };
            }
            std::thread::sleep(SECOND / 1200);
        }
    });
    work();
    CALM.store(true, Relaxed);
    storm.join().unwrap();
}

on_every_link!(a_storm_of_signals_causes_no_error);
fn a_storm_of_signals_causes_no_error(via: Via) {
    let id = UniqueId::local().unwrap().to_string();
    let job = Job((0..4)
        .map(|rank| via.start(&[], rank, 4, &[("RINGFOLD_ID", &id)]))
        .collect());
    let signals = job.ask((), |rank, ()| {
        in_a_storm(|| {
            rank.join(()).unwrap();
            for (round, count) in [1, 1000, LARGE / 8].repeat(8).into_iter().enumerate() {
                // The others fall asleep meanwhile.
                pause(if round % 4 == rank.rank() { 20 } else { 0 });
                rank.call(Call::sum(count)).unwrap();
            }
            rank.shrink_away(()).unwrap();
            rank.call(Call::sum(1000)).unwrap();
            rank.leave(());
        });
        SIGNALS.load(Relaxed)
    });
    assert!(signals.iter().all(|&count| count > 50), "{signals:?}");
}

on_every_link!(writing_to_a_dead_peer_raises_no_sigpipe);
fn writing_to_a_dead_peer_raises_no_sigpipe(via: Via) {
    let job = Job::with(via, 2, &[]);
    // SAFETY: this only sets the default disposition.
    let is_default = job[0].ask((), |_, ()| unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL) == libc::SIG_DFL
    });
    assert!(is_default, "something ignored SIGPIPE");
    job.call(Call::message(1000, 0, 1));
    // A rank that leaves is no failure, so the sender goes on writing.
    job[1].ask((), Rank::leave);
    assert_says(
        job[0].ask(Call::message(1000, 0, 1), Rank::call_until_failure),
        &["rank 1 is lost"],
    );
}

on_every_link!(a_forked_child_can_drop_the_communicator_but_not_use_it);
fn a_forked_child_can_drop_the_communicator_but_not_use_it(via: Via) {
    let job = Job::new(via);
    job.call(Call::sum(1000));
    let statuses = job.ask((), |rank, ()| {
        let child = rank.fork(|rank| {
            rank.monitor().abort();
            let sum = rank.all_reduce(&mut [1.0_f32; 1000], ringfold::Sum);
            let outcomes = [
                sum,
                rank.barrier(),
                rank.synchronize(),
                rank.shrink(&[]).map(drop),
            ];
            rank.leave(());
            outcomes
                .iter()
                .all(|it| matches!(it, Err(Error::Invalid(why)) if why.contains("forked")))
        });
        let mut status = -1;
        // SAFETY: `status` is writable.
        unsafe { libc::waitpid(child, &mut status, 0) };
        status
    });
    assert_eq!(statuses, [0; 4]);
    job.call(Call::sum(1000));
    job.call(Call::message(1000, 3, 1));
    assert!(job.0.iter().all(|rank| rank.log().is_empty()));
}
