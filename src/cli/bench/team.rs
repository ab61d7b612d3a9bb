//! One thread's part: it joins every library with its ranks, then checks and times each case in step
//! with the other threads.

use std::time::{Duration, Instant};

use super::case::Case;
use super::data::Data;
use super::gpu::Graph;
use super::library::{Library, Ringfold};
use super::nccl::{self, Nccl};
use super::options::{Average, Blocking, Link};
use super::report::{Figure, Row};
use super::seat::{Seat, Work};
use super::{Bench, Failure, Result};
use crate::{Collective, Communicator, Launch, Max, Sum, UniqueId};

/// How long a batch of iterations lasts, unless `-n` says how many there are.
const BATCH: Duration = Duration::from_millis(5);

/// The batches of each library, whose median counts.
const ROUNDS: usize = 5;

/// The most iterations that are chosen for a graph.
const GRAPH_ITERATIONS: usize = 200;

pub struct Team<'a> {
    bench: &'a Bench,
    /// Every thread of every process, on the host: for barriers, and to pool the figures.
    threads: Communicator,
    libraries: Vec<Box<dyn Library>>,
    seats: Vec<Seat>,
    seed: u64,
}

impl<'a> Team<'a> {
    pub fn join(bench: &'a Bench, launch: &Launch, thread: usize) -> Result<Self> {
        let mut config = bench.config.clone();
        (config.algorithm, config.shared_memory, config.host_id) = (None, true, None);
        let index = launch.rank * bench.threads + thread;
        let mut threads = Communicator::join(
            launch.meeting.clone(),
            index,
            launch.size * bench.threads,
            &config,
        )?;

        let bytes = bench.cases.iter().map(Case::bytes).max().unwrap_or(0);
        let seat = |seat| {
            let local = (launch.local_rank * bench.threads + thread) * bench.seats + seat;
            let device = bench.gpus.map(|gpus| local % gpus);
            Seat::new(
                index * bench.seats + seat,
                device,
                bytes,
                bench.options.grouped,
                bench.options.unalign,
            )
        };
        let seats = (0..bench.seats).map(seat).collect::<Result<Vec<_>>>()?;

        let is_local = threads.members().iter().all(|member| member.host == 0);
        let mut libraries = Vec::<Box<dyn Library>>::new();
        for &algorithm in &bench.algorithms {
            let mut config = bench.config.clone();
            config.algorithm = algorithm;
            let new_id = || {
                if is_local {
                    UniqueId::local()
                } else {
                    UniqueId::with_config(&config)
                }
            };
            let id = share(&mut threads, || Ok(new_id()?.to_bytes()))?;
            let ours = Ringfold::join(UniqueId::from_bytes(id), &seats, bench.ranks, &config)?;
            if bench.options.link == Link::Shm && ours.hosts() > 1 {
                return Err(Failure::new(
                    "--link shm: these ranks do not all share memory",
                ));
            }
            libraries.push(Box::new(ours));
        }
        if let Some(api) = bench.against {
            let id = share(&mut threads, || Ok(api.new_id()?.0))?;
            let theirs = Nccl::join(api, nccl::Id(id), &seats, bench.ranks);
            libraries.push(Box::new(
                theirs.map_err(|failure| bench.explain_refusal(failure))?,
            ));
        }
        Ok(Self {
            bench,
            threads,
            libraries,
            seats,
            seed: 0,
        })
    }

    pub fn is_first(&self) -> bool {
        self.threads.rank() == 0
    }

    pub fn hosts(&self) -> usize {
        self.threads
            .members()
            .iter()
            .map(|member| member.host + 1)
            .max()
            .unwrap_or(1)
    }

    pub fn gpu_name(&self) -> Result<Option<String>> {
        self.seats[0].gpu().map(|gpu| gpu.name()).transpose()
    }

    /// Whether any thread says yes.
    pub fn any(&mut self, yes: bool) -> Result<bool> {
        let mut yes = [yes];
        self.threads.all_reduce(&mut yes, Max)?;
        Ok(yes[0])
    }

    pub fn leave(mut self) -> Result<()> {
        self.threads.barrier()?;
        self.libraries.into_iter().try_for_each(Library::close)?;
        Ok(self.threads.barrier()?)
    }

    pub fn measure(&mut self, case: &Case) -> Result<Row> {
        Ok(Row {
            case: *case,
            figures: [self.compare(case, false)?, self.compare(case, true)?],
        })
    }

    /// A figure for each library that has the call. They take turns, so that noise falls on all alike.
    fn compare(&mut self, case: &Case, in_place: bool) -> Result<Vec<Option<Figure>>> {
        let (options, count) = (&self.bench.options, self.libraries.len());
        let work = self
            .seats
            .iter()
            .map(|seat| seat.work(case, in_place))
            .collect::<Result<Vec<_>>>()?;
        let mut entries = Vec::new();
        for library in 0..count {
            if self.libraries[library].offers(case, in_place)
                && (case.pattern.works_in_place() || !in_place)
            {
                let trial = Trial {
                    library,
                    case,
                    work: &work,
                };
                let wrong = self.check(trial)?;
                self.iterate(trial, options.warm_up)?;
                self.finish(trial)?;
                let iterations = options
                    .iterations
                    .map_or_else(|| self.calibrate(trial), Ok)?;
                entries.push((trial, wrong, iterations, Vec::new()));
            }
        }
        for _ in 0..if options.iterations.is_some() && count == 1 {
            1
        } else {
            ROUNDS
        } {
            for (trial, _, iterations, times) in &mut entries {
                let seconds = self.time(*trial, *iterations)?;
                times.push(self.pool(seconds, options.average)?);
            }
            entries.reverse();
        }
        let mut figures = vec![None; count];
        for (trial, wrong, iterations, mut times) in entries {
            times.sort_by(f64::total_cmp);
            let calls =
                iterations as f64 * options.grouped as f64 * self.replays(case).max(1) as f64;
            figures[trial.library] = Some(Figure {
                seconds: times[times.len() / 2] / calls,
                iterations,
                wrong,
            });
        }
        Ok(figures)
    }

    /// The wrong elements of all ranks; `None` if nothing is checked. It leaves inputs to be timed with.
    fn check(&mut self, trial: Trial) -> Result<Option<u64>> {
        let (checks, mut wrong) = (self.bench.options.checks, 0);
        for _ in 0..checks.max(1) {
            // New data each time, so that nothing left from an earlier call can pass.
            self.seed += self.bench.options.grouped as u64;
            let data = Data {
                case: trial.case,
                seed: self.seed,
            };
            self.seats
                .iter_mut()
                .zip(trial.work)
                .try_for_each(|(seat, work)| seat.prepare(work, data))?;
            self.threads.barrier()?;
            // Eager in any case: a library may have links to make before it can be captured.
            self.launch(trial)?;
            self.finish(trial)?;
            if checks == 0 || trial.case.pattern.collective == Collective::Barrier {
                return Ok(None);
            }
            wrong += self.wrong(trial, data)?;
            if self.replays(trial.case) > 0 {
                let graphs = self.capture(|team| team.launch(trial))?;
                self.seats
                    .iter_mut()
                    .zip(trial.work)
                    .try_for_each(|(seat, work)| seat.prepare(work, data))?;
                self.threads.barrier()?;
                self.replay(trial, &graphs, 1)?;
                wrong += self.wrong(trial, data)?;
            }
        }
        let mut total = [wrong];
        self.threads.all_reduce(&mut total, Sum)?;
        // The sum comes from the library under test, which must not be able to hide this thread's count.
        Ok(Some(total[0].max(wrong)))
    }

    fn wrong(&self, trial: Trial, data: Data) -> Result<u64> {
        let slack = if self.libraries[trial.library].is_exact() {
            0.0
        } else {
            data.slack()
        };
        self.seats
            .iter()
            .zip(trial.work)
            .map(|(seat, work)| Ok(seat.wrong(work, data, slack)? as u64))
            .sum()
    }

    /// The iterations that fill a batch.
    fn calibrate(&mut self, trial: Trial) -> Result<usize> {
        let most = if self.replays(trial.case) > 0 {
            GRAPH_ITERATIONS
        } else {
            1 << 24
        };
        let mut iterations = 1;
        loop {
            // The better of two, lest one stall be taken for the call's cost.
            let first = self.time(trial, iterations)?;
            let mut seconds = self.pool(first, Average::Greatest)?;
            if seconds < 10.0 * BATCH.as_secs_f64() {
                let second = self.time(trial, iterations)?;
                seconds = seconds.min(self.pool(second, Average::Greatest)?);
            }
            let short_by = BATCH.as_secs_f64() / seconds;
            if short_by < 8.0 || iterations >= most {
                return Ok(((iterations as f64 * short_by).ceil() as usize).clamp(1, most));
            }
            iterations = most.min(iterations * 8);
        }
    }

    /// This thread's seconds for a batch: back-to-back launches and the final wait.
    fn time(&mut self, trial: Trial, iterations: usize) -> Result<f64> {
        let replays = self.replays(trial.case);
        let graphs = (replays > 0)
            .then(|| self.capture(|team| team.iterate(trial, iterations)))
            .transpose()?;
        if let Some(graphs) = &graphs {
            // The first launch of a graph also uploads it.
            self.replay(trial, graphs, 1)?;
        }
        // The first barrier wakes the threads that slept; they leave the second together.
        self.threads.barrier()?;
        self.threads.barrier()?;
        let (start, mut untimed) = (Instant::now(), Duration::ZERO);
        match &graphs {
            Some(graphs) => self.replay(trial, graphs, replays)?,
            None => {
                untimed = self.iterate(trial, iterations)?;
                self.finish(trial)?;
            }
        }
        Ok(start
            .elapsed()
            .saturating_sub(untimed)
            .as_secs_f64()
            .max(1e-9))
    }

    /// Returns the time that does not count.
    fn iterate(&mut self, trial: Trial, iterations: usize) -> Result<Duration> {
        let (options, mut untimed) = (&self.bench.options, Duration::ZERO);
        for _ in 0..iterations {
            if options.write_inputs {
                self.seats
                    .iter_mut()
                    .zip(trial.work)
                    .for_each(|(seat, work)| seat.write_inputs(work, trial.case));
            }
            self.launch(trial)?;
            if options.read_outputs {
                self.seats
                    .iter()
                    .zip(trial.work)
                    .for_each(|(seat, work)| seat.read_outputs(work, trial.case));
            }
            match options.blocking {
                Blocking::No => {}
                Blocking::Wait => self.finish(trial)?,
                Blocking::Barrier => self
                    .finish(trial)
                    .and_then(|()| Ok(self.threads.barrier()?))?,
                Blocking::UntimedBarrier => {
                    self.finish(trial)?;
                    let start = Instant::now();
                    self.threads.barrier()?;
                    untimed += start.elapsed();
                }
            }
        }
        Ok(untimed)
    }

    #[inline]
    fn launch(&mut self, trial: Trial) -> Result<()> {
        // SAFETY: the work is that of `self.seats`, which outlive the libraries. On the host the call is
        // complete on return, and on a GPU the seats use their memory only through the calls' own streams.
        unsafe { self.libraries[trial.library].launch(trial.case, trial.work) }
    }

    fn finish(&mut self, trial: Trial) -> Result<()> {
        self.libraries[trial.library].finish(&self.seats)
    }

    /// A barrier is not on a stream, so no graph can hold it.
    fn replays(&self, case: &Case) -> usize {
        if case.pattern.collective == Collective::Barrier {
            0
        } else {
            self.bench.options.replays
        }
    }

    fn capture<T>(&mut self, calls: impl FnOnce(&mut Self) -> Result<T>) -> Result<Vec<Graph>> {
        self.seats
            .iter()
            .filter_map(Seat::gpu)
            .try_for_each(|gpu| gpu.begin_capture())?;
        let outcome = calls(self);
        let graphs = self
            .seats
            .iter()
            .filter_map(Seat::gpu)
            .map(|gpu| gpu.end_capture())
            .collect();
        outcome?;
        // Making a graph may wait for the device, so none is launched until all are made.
        self.threads.barrier()?;
        graphs
    }

    fn replay(&mut self, trial: Trial, graphs: &[Graph], times: usize) -> Result<()> {
        (0..times).try_for_each(|_| graphs.iter().try_for_each(Graph::launch))?;
        self.seats
            .iter()
            .filter_map(Seat::gpu)
            .try_for_each(|gpu| gpu.wait())?;
        self.finish(trial)
    }

    /// One time out of all the threads'.
    fn pool(&mut self, seconds: f64, average: Average) -> Result<f64> {
        let mut all = vec![0.0; self.threads.size()];
        self.threads.all_gather((&[seconds], &mut all))?;
        Ok(match average {
            Average::First => all[0],
            Average::Mean => all.iter().sum::<f64>() / all.len() as f64,
            Average::Least => all.into_iter().fold(f64::INFINITY, f64::min),
            Average::Greatest => all.into_iter().fold(0.0, f64::max),
        })
    }
}

/// One library's go at a case.
#[derive(Clone, Copy)]
struct Trial<'a> {
    library: usize,
    case: &'a Case,
    work: &'a [Work],
}

/// An id that the first thread makes.
fn share(
    threads: &mut Communicator,
    make: impl FnOnce() -> Result<[u8; 128]>,
) -> Result<[u8; 128]> {
    let mut id = if threads.rank() == 0 {
        make()?
    } else {
        [0; 128]
    };
    threads.broadcast(&mut id, 0)?;
    Ok(id)
}
