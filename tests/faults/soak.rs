//! Long random runs. Each is a function of its numbers, so a failure names what to repeat.

use std::time::Duration;

use ringfold::Collective;

use crate::death::recover;
use crate::rig::*;

/// The `n`th call of a soak: any collective, mostly short, now and then longer than a tile.
fn nth_call(n: u64, size: usize) -> Call {
    let draw = |nth: u64, below: usize| random(8 * n + nth) as usize % below;
    let longest = match draw(0, 2000) {
        0 => 100_000,
        1..200 => 600,
        _ => 70,
    };
    let root = draw(1, size);
    Call {
        integers: draw(2, 2) == 0,
        max: draw(3, 2) == 0,
        root,
        to: (root + 1 + draw(4, size - 1)) % size,
        salt: n as usize,
        ..Call::new(
            Collective::ALL[draw(5, Collective::Scan as usize)],
            draw(6, longest),
        )
    }
}

/// The number in each header wraps at call 1,000, and a queue's counters every 65,536 messages.
fn soak(via: Via, calls: u64) {
    let job = Job::new(via);
    let started = now();
    job.ask(calls, |rank, calls| {
        for n in 0..calls {
            // Some delays are long enough for the others to fall asleep.
            let delay = random(n << 8 | rank.rank() as u64);
            if delay.is_multiple_of(2000) {
                std::thread::sleep(Duration::from_micros((delay >> 32) % 2500));
            }
            nth_call(n, rank.size())
                .make(rank)
                .unwrap_or_else(|error| panic!("call {n}: {error}"));
        }
    });
    println!("{calls} calls over {via:?} in {:.1?}", now() - started);
}

on_every_link!(mixed_calls_are_right_across_the_wrap);
fn mixed_calls_are_right_across_the_wrap(via: Via) {
    soak(via, 1200);
}

#[test]
#[ignore = "slow"]
fn a_million_mixed_calls_are_right() {
    soak(Via::Shared, 1_000_000);
    soak(Via::Tcp, 100_000);
}

on_every_link!(
    #[ignore = "slow"]
    random_kills_hang_nobody
);
fn random_kills_hang_nobody(via: Via) {
    let runs = if via.is_cuda() { 10 } else { 200 };
    let mut delays: Vec<_> = (0..runs)
        .map(|run| kill_at_random(via, run as u64))
        .collect();
    delays.sort();
    println!(
        "{runs} kills over {via:?}: median {:.1?}, longest {:.1?}",
        delays[runs / 2],
        delays[runs - 1]
    );
    // These runs are not repeated, so a few may meet a stall of the machine.
    assert!(delays[runs - 5] < SECOND && delays[runs - 1] < 10 * SECOND);
}

/// Kills a rank while all are joining or calling. Returns how long the last took to learn of it.
fn kill_at_random(via: Via, run: u64) -> Duration {
    let draw = |nth: u64, below: u64| random(4 * run + nth) % below;
    let size = 3 + draw(0, 3) as usize;
    let id = ringfold::UniqueId::local().unwrap().to_string();
    let settings = [("RINGFOLD_ID", &*id), ("RINGFOLD_TIMEOUT", "20")];
    let job = Job((0..size)
        .map(|rank| via.start(&[], rank, size, &settings))
        .collect());
    let victim = draw(1, size as u64) as usize;
    let work: fn(&mut Rank, u64) -> ringfold::Error = |rank, first| match rank.join(()) {
        Ok(()) => (first..)
            .find_map(|n| nth_call(n, rank.size()).make(rank).err())
            .unwrap(),
        Err(error) => error,
    };
    job[victim].tell(run << 20, work);
    let working = job.tell(&[victim], run << 20, work);
    // Until the rendezvous has introduced it, a rank has six sockets: the process's, two listeners, two in
    // reserve, and the one to the rendezvous.
    let is_introduced = || {
        let descriptors = crate::strangers::descriptors(&job[victim]);
        descriptors
            .iter()
            .filter(|it| it.contains("socket"))
            .count()
            > 6
    };
    let started = now();
    while !is_introduced() {
        assert!(
            now() - started < 60 * SECOND,
            "run {run}: the ranks did not meet"
        );
        std::thread::yield_now();
    }
    std::thread::sleep(Duration::from_micros(draw(2, 50 << draw(3, 11))));
    let struck = job[victim].signal(libc::SIGKILL);

    let (errors, ended) = results(working);
    let is_named = |error: &_| match error {
        ringfold::Error::Lost { rank, .. } => *rank == victim,
        other => other
            .to_string()
            .contains(&format!("could not connect to rank {victim} ")),
    };
    assert!(
        errors.iter().all(is_named),
        "run {run}, rank {victim}: {errors:?}"
    );
    if !results(job.tell(&[victim], (), |rank, ()| rank.comm.is_some()))
        .0
        .contains(&false)
    {
        let survivors: Vec<_> = (0..size).filter(|&rank| rank != victim).collect();
        let (lists, _) = results(job.tell(&[victim], (), |rank, ()| recover(rank)));
        assert_eq!(lists, vec![Ok(survivors); size - 1], "run {run}");
    }
    ended.saturating_sub(struck)
}
