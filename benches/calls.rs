//! Times what `ringfold bench` does not, with two ranks as threads: `cargo bench --bench calls`.

mod timing;

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use ringfold::{Communicator, Config, Custom, Result, Sum, UniqueId};

const LONG: usize = 16 << 20;

/// The median of five batches, in microseconds for one call. The ranks start each batch together.
fn time(start: &Barrier, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let [seconds] = timing::median_seconds(5, |_, began| {
        start.wait();
        *began = Instant::now();
        (0..calls).try_for_each(|_| call())
    })?;
    Ok(seconds * 1e6 / f64::from(calls))
}

fn rank(mut comm: Communicator, start: &Barrier) -> Result<Vec<(&'static str, f64)>> {
    let input = vec![1.0_f32; LONG];
    let mut output = vec![0.0_f32; LONG];
    let mut word = [0.0_f32; 2];
    let me = comm.rank();
    let add = Custom::commutative(|a: f32, b: f32| a + b);
    // What a rank cannot avoid: it reads as many bytes as its input has, and writes its output.
    let plain = |output: &mut [f32]| {
        output
            .iter_mut()
            .zip(black_box(&input))
            .for_each(|(to, from)| *to = from + 1.0)
    };
    let figures = vec![
        (
            "64 MiB, a plain loop over the same bytes",
            time(start, 4, || {
                plain(&mut output);
                Ok(())
            })?,
        ),
        (
            "64 MiB, all-reduce",
            time(start, 4, || comm.all_reduce((&input, &mut output), Sum))?,
        ),
        (
            "64 MiB, with a custom reducer",
            time(start, 4, || comm.all_reduce((&input, &mut output), &add))?,
        ),
        (
            "8 B, all-reduce",
            time(start, 50_000, || comm.all_reduce(&mut word, Sum))?,
        ),
        (
            "8 B, with a custom reducer",
            time(start, 50_000, || comm.all_reduce(&mut word, &add))?,
        ),
        (
            "8 B, started and waited for",
            time(start, 1000, || {
                comm.start(move |comm| comm.all_reduce(&mut word, Sum))
                    .wait()
            })?,
        ),
        (
            "8 B, there and back",
            time(start, 50_000, || match me {
                0 => comm
                    .send(&word, 1)
                    .and_then(|()| comm.receive(&mut word, 1)),
                _ => comm
                    .receive(&mut word, 0)
                    .and_then(|()| comm.send(&word, 0)),
            })?,
        ),
        ("barrier", time(start, 50_000, || comm.barrier())?),
        (
            "split, a first barrier, and drop",
            time(start, 20, || {
                comm.split(Some(0), 0)?
                    .map_or(Ok(()), |mut half| half.barrier())
            })?,
        ),
    ];
    assert!(output.iter().all(|&sum| sum == 2.0));
    Ok(figures)
}

fn main() -> Result<()> {
    let id = UniqueId::local()?;
    let start = Barrier::new(2);
    let join = |me| rank(Communicator::join(id, me, 2, &Config::from_env()?)?, &start);
    let figures = std::thread::scope(|scope| {
        scope.spawn(|| join(1).expect("rank 1 failed"));
        join(0)
    })?;
    figures
        .iter()
        .for_each(|(what, micros)| println!("{what:<44}{micros:>12.2} µs"));
    Ok(())
}
