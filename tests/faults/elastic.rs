//! Growing: replacements, newcomers, and jobs whose ranks are killed at random.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use libc::SIGKILL;
use ringfold::{Communicator, Error, Launch, Max, Result, Sum, UniqueId};

use crate::ending::holdings;
use crate::rig::*;

/// Where a job meets: at an id whose maker lives on, at one whose rendezvous has ended, or at rank 0's port.
struct Meeting {
    variable: (&'static str, String),
    _port: Option<ReservedPort>,
}

impl Meeting {
    fn nth(kind: u64) -> Self {
        let port = (kind % 3 == 2).then(ReservedPort::new);
        let variable = match (&port, kind % 3) {
            (Some(port), _) => ("RINGFOLD_ADDRESS", port.address()),
            (None, 0) => {
                let id = UniqueId::local_reusable().unwrap().to_string();
                ("RINGFOLD_ID", id)
            }
            _ => ("RINGFOLD_ID", UniqueId::local().unwrap().to_string()),
        };
        Self {
            variable,
            _port: port,
        }
    }

    fn start(&self, via: Via, rank: usize, size: usize, restarts: &str) -> Subprocess {
        let (name, value) = &self.variable;
        let settings = [
            (*name, value.as_str()),
            ("RINGFOLD_RESTARTS", restarts),
            ("RINGFOLD_TIMEOUT", "30"),
        ];
        via.start(&[], rank, size, &settings)
    }

    fn job(&self, via: Via, size: usize) -> Job {
        Job((0..size)
            .map(|rank| self.start(via, rank, size, "0"))
            .collect())
        .joined()
    }
}

fn grow(rank: &mut Rank, size: usize) -> Result<usize> {
    rank.comm = Some(rank.grow(size)?);
    Ok(rank.rank())
}

fn join_anywhere(rank: &mut Rank, (): ()) -> Result<usize> {
    let meeting = Launch::from_env()?.unwrap().meeting;
    rank.comm = Some(Communicator::join_running(
        meeting,
        None,
        &Rank::settings(),
    )?);
    Ok(rank.rank())
}

on_every_link!(a_replacement_takes_the_lost_ranks_number);
fn a_replacement_takes_the_lost_ranks_number(via: Via) {
    side_by_side([(0, 2), (1, 0), (2, 0)], |(kind, victim)| {
        let meeting = Meeting::nth(kind);
        let mut job = meeting.job(via, 3);
        job.call(Call::sum(1000));
        job.suffer(victim, Call::sum(1000), || job[victim].signal(SIGKILL));
        job.0[victim] = meeting.start(via, victim, 3, "1");
        let joining = job[victim].tell((), Rank::join);
        let (ranks, _) = results(job.tell(&[victim], 3, grow));
        assert!(
            ranks
                .into_iter()
                .eq((0..3).filter(|&it| it != victim).map(Ok))
        );
        assert_eq!(joining.get(), Ok(()));
        job.call(Call::sum(1000));
    });
}

#[test]
fn a_rank_that_died_before_it_came_is_replaced_in_the_first_join() {
    side_by_side([(0, 2), (1, 0), (2, 0), (2, 1)], |(kind, victim)| {
        let meeting = Meeting::nth(kind);
        let restarts = |rank| if rank == victim { "1" } else { "0" };
        let ranks = (0..3).map(|rank| meeting.start(Via::Shared, rank, 3, restarts(rank)));
        Job(ranks.collect()).joined().call(Call::sum(1000));
    });
}

#[test]
fn members_see_newcomers_wait_and_admit_them() {
    side_by_side([0, 1, 2], |kind| {
        let meeting = Meeting::nth(kind);
        let mut job = meeting.job(Via::Shared, 2);
        let await_count = |job: &Job, expected| {
            let is_reached = |_| {
                let counts = results(job.tell(&[2, 3, 4], (), |rank, ()| rank.newcomers())).0;
                assert_eq!(counts[0], counts[1]);
                pause(10);
                counts[0] == Ok(expected)
            };
            assert!((0..2000).any(is_reached), "never {expected} newcomers");
        };
        await_count(&job, 0);
        job.0
            .extend((0..3).map(|_| meeting.start(Via::Shared, 0, 1, "0")));
        let mut joining = job.tell(&[0, 1], (), join_anywhere);
        await_count(&job, 3);
        // One that dies while it waits is forgotten.
        joining.pop();
        job[4].signal(SIGKILL);
        await_count(&job, 2);
        assert_eq!(results(job.tell(&[2, 3, 4], 4, grow)).0, [Ok(0), Ok(1)]);
        let mut ranks = Vec::from_iter(results(joining).0.into_iter().map(Result::unwrap));
        ranks.sort();
        assert_eq!(ranks, [2, 3]);
        job.0.pop();
        job.call(Call::sum(1000));
    });
}

#[test]
fn members_may_name_a_new_meeting_and_new_ranks() {
    let job = Job::with(Via::Shared, 3, &[]);
    let id = UniqueId::local().unwrap().to_string();
    let joining = job[2].tell(id.clone(), |rank, id| {
        rank.leave(());
        let id: UniqueId = id.parse().unwrap();
        rank.comm = Some(Communicator::join_running(id, Some(0), &Rank::settings()).unwrap());
        rank.rank()
    });
    let growing = job.tell(&[2], id, |rank, id| {
        let meeting = (rank.rank() == 1).then(|| id.parse::<UniqueId>().unwrap().into());
        let new = 2 - rank.rank();
        let never = AtomicBool::new(false);
        let grown = rank.grow_or_cancel(meeting, new, 3, &Rank::settings(), &never);
        rank.comm = Some(grown.unwrap());
        rank.rank()
    });
    assert_eq!((results(growing).0, joining.get()), (vec![2, 1], 0));
    job.call(Call::sum(1000));
}

#[test]
fn a_newcomer_without_a_job_and_members_without_a_newcomer_are_told() {
    let id = UniqueId::local_reusable().unwrap().to_string();
    let settings = [("RINGFOLD_ID", &*id), ("RINGFOLD_TIMEOUT", "1")];
    let newcomer = Via::Shared.start(&[], 0, 1, &settings);
    assert_says(
        newcomer.ask((), join_anywhere).unwrap_err(),
        &["no running job"],
    );

    let job = Job::with(Via::Shared, 2, &[("RINGFOLD_TIMEOUT", "2")]);
    for outcome in job.ask(3, grow) {
        assert_says(outcome.unwrap_err(), &["rank 2 of 3 did not come"]);
    }
    job.call(Call::sum(1000));
}

on_every_link!(survivors_agree_on_the_last_step_that_all_completed);
fn survivors_agree_on_the_last_step_that_all_completed(via: Via) {
    let job = Job::new(via);
    job.suffer(0, Call::sum(10), || job[0].signal(SIGKILL));
    let agree = |rank: &mut Rank, (): ()| {
        let completed = [0, 8, 7, 8][rank.rank()];
        rank.agree_on_step(completed)
    };
    assert_eq!(results(job.tell(&[0], (), agree)).0, vec![Ok(7); 3]);
}

const WEIGHTS: usize = 500;

/// What `rank` adds to a weight. It depends on the weight, so a step that is lost or repeated shows.
fn gradient(rank: usize, step: u64, at: usize, weight: u64) -> u64 {
    random((weight ^ step << 20 ^ (at * 4 + rank) as u64) >> 1) >> 8
}

/// Trains until the file `stop` exists, whoever is killed. The last two words of the model are its step and
/// whether it is finished.
fn train(rank: &mut Rank, stop: String) -> Result<Vec<u64>> {
    if rank.comm.is_none() {
        rank.join(())?;
    }
    let mut model = vec![0_u64; WEIGHTS + 2];
    loop {
        match train_until_failure(rank, &mut model, Path::new(&stop)) {
            Ok(()) | Err(Error::Lost { .. }) => {}
            Err(error) => return Err(error),
        }
        if rank.agree_on_step(model[WEIGHTS + 1])? == 1 {
            return Ok(model);
        }
        grow(rank, 4)?;
    }
}

fn train_until_failure(comm: &mut Communicator, model: &mut Vec<u64>, stop: &Path) -> Result<()> {
    let mut furthest = [model[WEIGHTS] * 4 + comm.rank() as u64];
    comm.all_reduce(&mut furthest, Max)?;
    let mut fetched = model.clone();
    comm.broadcast(&mut fetched, furthest[0] as usize % 4)?;
    *model = fetched;
    while model[WEIGHTS + 1] == 0 {
        let own = |at| gradient(comm.rank(), model[WEIGHTS], at, model[at]);
        let mut sums = Vec::from_iter((0..WEIGHTS).map(own).chain([stop.exists().into()]));
        comm.all_reduce(&mut sums, Sum)?;
        model[..WEIGHTS].copy_from_slice(&sums[..WEIGHTS]);
        model[WEIGHTS] += 1;
        model[WEIGHTS + 1] = (sums[WEIGHTS] == 4).into();
        std::thread::sleep(Duration::from_micros(300));
    }
    Ok(())
}

/// Kills three times at random, mostly while the job is still recovering, and restarts each victim.
fn train_with_kills(via: Via, run: u64) {
    let draw = |nth: u64, below: u64| random(16 * run + nth) % below;
    let meeting = Meeting::nth(run);
    let mut job = Job((0..4)
        .map(|rank| meeting.start(via, rank, 4, "0"))
        .collect());
    let before = job.ask((), holdings);
    job = job.joined();
    let stop = std::env::temp_dir().join(format!("stop-{}-{via:?}-{run}", std::process::id()));
    let stop = stop.to_str().unwrap().to_owned();
    job.tell(&[], stop.clone(), train);
    for kill in 0..3 {
        std::thread::sleep(Duration::from_micros(draw(kill, 100 << draw(4 + kill, 10))));
        let victim = draw(8 + kill, 4) as usize;
        job[victim].signal(SIGKILL);
        job.0[victim] = meeting.start(via, victim, 4, "1");
        job[victim].tell(stop.clone(), train);
    }
    std::fs::write(&stop, "").unwrap();
    let promises = job
        .0
        .iter()
        .map(Subprocess::next_answer::<Result<Vec<u64>>>);
    let models = results(promises.collect()).0;
    std::fs::remove_file(&stop).unwrap();

    let errors = Vec::from_iter(models.iter().map(|model| model.as_ref().err()));
    assert!(errors.iter().all(Option::is_none), "run {run}: {errors:?}");
    let models = Vec::from_iter(models.into_iter().flatten());
    let steps = models[0][WEIGHTS];
    let mut expected = vec![0; WEIGHTS];
    for step in 0..steps {
        for (at, weight) in expected.iter_mut().enumerate() {
            *weight = (0..4).map(|rank| gradient(rank, step, at, *weight)).sum();
        }
    }
    expected.extend([steps, 1]);
    for model in models {
        assert!(model == expected, "run {run}");
    }
    job.ask((), Rank::leave);
    // Descriptors, threads and shared mappings. A thread that has ended may stay listed for a moment.
    let is_clean = |_| {
        let after = job.ask((), holdings);
        after.iter().all(|it| it[..3] == before[0][..3]) || (pause(10), false).1
    };
    assert!((0..200).any(is_clean), "run {run}: something has leaked");
}

#[test]
fn training_with_kills_ends_with_the_weights_of_an_undisturbed_run() {
    side_by_side([Via::Shared, Via::Tcp], |via| {
        (0..6).for_each(|run| train_with_kills(via, run));
    });
}

#[test]
#[ignore = "slow"]
fn a_thousand_kills_during_training_leave_one_job_with_the_right_weights() {
    side_by_side([Via::Shared, Via::Tcp], |via| {
        (0..200).for_each(|run| train_with_kills(via, run));
    });
}
