//! A task farm: rank 0 hands out ranges to search for primes, and whichever worker answers gets the next one.
//!
//! It shows tags, receiving from any source, and messages whose length only the sender knows.

mod common;

use std::ops::Range;

use common::{Outcome, launch};
use ringfold::{Any, Communicator, Result};

const TASK: u64 = 1;
const STOP: u64 = 2;
const PRIMES: u64 = 3;

const LIMIT: u32 = 100_000;
const NUMBERS_PER_TASK: u32 = 1000;

/// Returns the primes that the workers found, and how many tasks each rank did.
fn manage(comm: &Communicator) -> Result<(Vec<u32>, Vec<usize>)> {
    let starts = (0..LIMIT).step_by(NUMBERS_PER_TASK as usize);
    let mut tasks = starts.map(|start| start..start + NUMBERS_PER_TASK);
    // Gives a worker its next task or tells it to stop, and says how many answers that adds.
    let mut assign = |worker| match tasks.next() {
        Some(task) => comm.send_value(&task, worker, TASK).map(|()| 1),
        None => comm.send_message(&[0_u8; 0], worker, STOP).map(|()| 0),
    };

    let mut unanswered = (1..comm.size()).map(&mut assign).sum::<Result<usize>>()?;
    let mut primes = Vec::new();
    let mut tasks_done = vec![0; comm.size()];
    let mut found = Vec::new();
    while unanswered > 0 {
        let worker = comm.receive_resizing(&mut found, Any, PRIMES)?.source;
        primes.extend_from_slice(&found);
        tasks_done[worker] += 1;
        unanswered = unanswered - 1 + assign(worker)?;
    }
    Ok((primes, tasks_done))
}

fn work(comm: &Communicator) -> Result<()> {
    while comm.probe(0, Any)?.tag == TASK {
        let (task, _) = comm.receive_value::<Range<u32>>(0, TASK)?;
        let is_prime =
            |&number: &u32| number > 1 && (2..=number.isqrt()).all(|it| number % it != 0);
        comm.send_message(&Vec::from_iter(task.filter(is_prime)), 0, PRIMES)?;
    }
    comm.receive_message(&mut [0_u8; 0], 0, STOP).map(drop)
}

fn main() -> Outcome {
    launch(4, |_| {
        let comm = Communicator::from_env()?;
        if !comm.is_distributed() {
            return Err("a task farm needs at least one worker".into());
        }
        if comm.rank() > 0 {
            return Ok(work(&comm)?);
        }
        let (primes, tasks_done) = manage(&comm)?;
        let sum: u64 = primes.iter().copied().map(u64::from).sum();
        assert_eq!((primes.len(), sum), (9592, 454_396_537));
        println!(
            "{} primes below {LIMIT}; the workers did {:?} tasks",
            primes.len(),
            &tasks_done[1..]
        );
        Ok(())
    })
}
