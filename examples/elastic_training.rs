//! Training that outlives its ranks.
//!
//! Four processes fit a linear model. This program kills three of them, rank 0 among them, and starts a
//! replacement for each. A replacement fetches the model from a survivor. At the end the weights are compared,
//! bit for bit, with those of a run in which nothing was killed.
//!
//!     cargo run --release --example elastic_training
//!
//! It also runs under the launcher, whose ranks you can kill yourself:
//!
//!     ringfold run -n 4 --max-restarts 10 -- target/release/examples/elastic_training

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use ringfold::{Communicator, Error, Launch, Max, Mean, UniqueId};

const RANKS: usize = 4;
const STEPS: u64 = 300;
const FEATURES: usize = 64;

/// All that a replacement needs. The batches follow from the rank and the step.
struct Model {
    step: u64,
    weights: Vec<f32>,
}

/// Trains until every surviving rank has the last step. This loop is all that recovery takes.
fn train_elastically(mut comm: Communicator, model: &mut Model) -> ringfold::Result<()> {
    loop {
        match catch_up(&mut comm, model).and_then(|()| train(&mut comm, model)) {
            Ok(()) => {}
            Err(lost @ Error::Lost { .. }) => eprintln!("rank {}: {lost}", comm.rank()),
            Err(other) => return Err(other),
        }
        if comm.agree_on_step(model.step)? == STEPS {
            return Ok(());
        }
        comm = comm.grow(comm.size())?; // Waits for replacements, which take the lost ranks' numbers.
    }
}

/// Gives every rank the model of the rank that has got furthest. A replacement starts at step 0.
fn catch_up(comm: &mut Communicator, model: &mut Model) -> ringfold::Result<()> {
    comm.newcomers()?; // From now on a replacement waits for the job, however long a step takes.
    let size = comm.size() as u64;
    let mut furthest = [model.step * size + comm.rank() as u64];
    comm.all_reduce(&mut furthest, Max)?;
    // A call that fails leaves its output undefined, so the model changes only once the call has succeeded.
    let mut weights = model.weights.clone();
    comm.broadcast(&mut weights, (furthest[0] % size) as usize)?;
    model.weights = weights;
    model.step = furthest[0] / size;
    Ok(())
}

fn train(comm: &mut Communicator, model: &mut Model) -> ringfold::Result<()> {
    while model.step < STEPS {
        let mut gradient = gradient(model, comm.rank());
        comm.all_reduce(&mut gradient, Mean)?;
        for (weight, slope) in model.weights.iter_mut().zip(gradient) {
            *weight -= 0.02 * slope;
        }
        model.step += 1;
        println!("step {}", model.step);
        std::thread::sleep(Duration::from_millis(3)); // A real model would take longer.
    }
    Ok(())
}

/// The gradient of the squared error on one example, which depends only on the rank and the step.
fn gradient(model: &Model, rank: usize) -> Vec<f32> {
    let seed = (model.step as usize * RANKS + rank) * FEATURES;
    let feature = |at: usize| ((seed + at) as f32 * 12.9898).sin();
    let miss = |(at, weight): (usize, &f32)| feature(at) * (weight - at as f32 / 10.0);
    let miss: f32 = model.weights.iter().enumerate().map(miss).sum();
    (0..FEATURES).map(|at| miss * feature(at)).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if Launch::from_env()?.is_some() {
        let mut model = Model {
            step: 0,
            weights: vec![0.0; FEATURES],
        };
        train_elastically(Communicator::from_env()?, &mut model)?;
        let bits = model
            .weights
            .iter()
            .map(|it| format!("{:08x}", it.to_bits()));
        println!("weights {}", String::from_iter(bits));
        return Ok(());
    }
    let undisturbed = run_job(&[])?;
    let disturbed = run_job(&[(40, 2), (110, 0), (180, 3)])?;
    if disturbed
        .iter()
        .chain(&undisturbed)
        .any(|it| *it != undisturbed[0])
    {
        return Err("the weights differ".into());
    }
    println!("After three kills, all {RANKS} ranks have the very weights of an undisturbed run.");
    Ok(())
}

/// Runs a job as a launcher would. Each of `kills` is a step, and the rank to kill and restart once it is
/// reached. Returns the final weights of each rank.
fn run_job(mut kills: &[(u64, usize)]) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    let id = UniqueId::local()?;
    let (sender, lines) = channel();
    let start = |rank, restarts| start_rank(id, rank, restarts, sender.clone());
    let mut ranks = (0..RANKS)
        .map(|rank| start(rank, 0))
        .collect::<Result<Vec<_>, _>>()?;
    let mut weights = Vec::new();
    while weights.len() < RANKS {
        let line: String = lines.recv_timeout(Duration::from_secs(60))?;
        if let Some(bits) = line.strip_prefix("weights ") {
            weights.push(bits.to_owned());
        } else if let [(step, rank), later @ ..] = kills
            && line == format!("step {step}")
        {
            println!("Killing rank {rank} at step {step}.");
            ranks[*rank].kill()?;
            ranks[*rank].wait()?;
            ranks[*rank] = start(*rank, 1)?;
            kills = later;
        }
    }
    for rank in &mut ranks {
        rank.wait()?;
    }
    Ok(weights)
}

/// Starts this program as one rank, and passes on the lines that it prints.
fn start_rank(
    id: UniqueId,
    rank: usize,
    restarts: u32,
    lines: Sender<String>,
) -> std::io::Result<Child> {
    let mut child = Command::new(std::env::current_exe()?)
        .env("RINGFOLD_ID", id.to_string())
        .env("RINGFOLD_RANK", rank.to_string())
        .env("RINGFOLD_SIZE", RANKS.to_string())
        .env("RINGFOLD_RESTARTS", restarts.to_string())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(child.stdout.take().expect("it is piped"));
    std::thread::spawn(move || {
        output
            .lines()
            .map_while(Result::ok)
            .try_for_each(|it| lines.send(it))
    });
    Ok(child)
}
