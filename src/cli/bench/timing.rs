//! The one loop that checks and times every library.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ringfold::{Algorithm, Collective, Sum};

use super::calls::buffers::{Arguments, RankBuffers};
use super::calls::case::Case;
use super::calls::data::Data;
use super::calls::gpu::{Gpu, Graph};
use super::flags::{Average, Blocking};
use super::libraries::Offer;
use super::report::Record;
use super::report::statistics::{self, median, spread};
use super::setup::Contender;
use super::worker::Worker;
use crate::cli::failure::Result;

/// How long a batch of iterations lasts, unless `-n` says how many there are.
const BATCH: Duration = Duration::from_millis(5);

/// The batches of each library, whose median counts. A noisy comparison gets more.
const BATCHES: usize = 5;
const MOST_BATCHES: usize = 15;

/// The most iterations that are chosen for a graph.
const GRAPH_ITERATIONS: usize = 200;

/// The figures of one row of the table: out of place, and then in place.
pub fn measure(worker: &mut Worker, case: &Case) -> Result<Vec<Record>> {
    let mut records = compare(worker, case, false)?;
    if case.pattern.works_in_place() {
        records.extend(compare(worker, case, true)?);
    }
    Ok(records)
}

/// A library that takes part in a comparison.
struct Entrant {
    library: usize,
    record: Record,
}

/// A figure for each library that has the call. They take turns, so that noise falls on all alike.
fn compare(worker: &mut Worker, case: &Case, in_place: bool) -> Result<Vec<Record>> {
    let options = &worker.setup.options;
    let arguments = worker
        .ranks
        .iter()
        .map(|rank| rank.arguments(case, in_place));
    let arguments = arguments.collect::<Result<Vec<_>>>()?;
    let mut entrants = choose_entrants(worker, case, &arguments, in_place)?;
    for Entrant { library, record } in &mut entrants {
        let mut trial = Trial::new(worker, *library, case, &arguments);
        record.wrong = trial.check()?;
        trial.iterate(options.warm_up)?;
        trial.finish()?;
        record.iterations = match options.iterations {
            Some(iterations) => iterations,
            None => trial.calibrate()?,
        };
    }

    // A stall during calibration gives a library short batches, in which the cost of starting weighs more.
    // So libraries of similar speed all get the same number of iterations.
    let greatest = entrants.iter().map(|it| it.record.iterations).max();
    for Entrant { record, .. } in &mut entrants {
        record.iterations = greatest.unwrap_or(1).min(4 * record.iterations);
    }

    let is_comparison = worker.setup.contenders.len() > 1;
    let (least, most) = match options.iterations {
        Some(_) if !is_comparison => (1, 1),
        None if is_comparison => (BATCHES, MOST_BATCHES),
        _ => (BATCHES, BATCHES),
    };
    for batch in 1..=most {
        for Entrant { library, record } in &mut entrants {
            let mut trial = Trial::new(worker, *library, case, &arguments);
            let calls = record.iterations * options.grouped * trial.replays().max(1);
            let seconds = trial.time(record.iterations)?;
            let seconds = worker.pool(seconds, options.average)?;
            record.batches_us.push(seconds * 1e6 / calls as f64);
        }
        // Otherwise one library would always run straight after another.
        entrants.reverse();
        // All workers have the same pooled times, so all stop after the same batch.
        let is_steady = |it: &Entrant| spread(&it.record.batches_us) < Some(statistics::STEADY);
        if batch >= least && batch % 2 == 1 && entrants.iter().all(is_steady) {
            break;
        }
    }

    entrants.sort_by_key(|entrant| entrant.library);
    let mut records = Vec::from_iter(entrants.into_iter().map(|entrant| entrant.record));
    for record in &mut records {
        record.time_us = median(&record.batches_us);
        record.spread = spread(&record.batches_us);
        let bandwidths = case.bandwidths(record.time_us * 1e-6);
        record.algbw_gbps = bandwidths.algorithm;
        record.busbw_gbps = bandwidths.bus;
    }
    statistics::add_ratios(&mut records, Contender::OTHER);
    Ok(records)
}

/// The libraries that can make the call as their names say, each with a record of what it will run.
fn choose_entrants(
    worker: &mut Worker,
    case: &Case,
    arguments: &[Arguments],
    in_place: bool,
) -> Result<Vec<Entrant>> {
    let mut entrants = Vec::new();
    let mut substitute = None;
    for (library, contender) in worker.setup.contenders.iter().enumerate() {
        let offer = worker.libraries[library].prepare(case, arguments, in_place)?;
        let mut record = Record::of(case, in_place, contender.name());
        let mut is_obeyed = true;
        match offer {
            Offer::None => continue,
            Offer::Opaque => {}
            Offer::Known { algorithm, links } => {
                let links = worker.workers.all_gather_values(&links)?;
                record.link = Some(name_links(links.into_iter().flatten().collect()));
                record.algorithm = Some(match algorithm {
                    Algorithm::Custom => contender.name().into(),
                    built_in => built_in.name().into(),
                });
                is_obeyed = !matches!(contender, &Contender::Forced(it) if it != algorithm);
            }
        }
        if is_obeyed {
            entrants.push(Entrant { library, record });
        } else if substitute.is_none() {
            record.library = Contender::AUTOMATIC.into();
            substitute = Some(Entrant { library, record });
        }
    }
    // If none of the forced algorithms exists for this call, the row shows Ringfold's own choice, once.
    let is_built_in = |it: &Entrant| {
        let contender = &worker.setup.contenders[it.library];
        matches!(contender, Contender::Automatic | Contender::Forced(_))
    };
    if !entrants.iter().any(is_built_in) {
        entrants.extend(substitute);
    }
    Ok(entrants)
}

fn name_links(links: BTreeSet<String>) -> String {
    match links.is_empty() {
        true => "none".into(),
        false => Vec::from_iter(links).join("+"),
    }
}

/// One library making one call, again and again.
struct Trial<'t, 'w> {
    worker: &'t mut Worker<'w>,
    library: usize,
    case: &'t Case,
    /// For each of the worker's ranks.
    arguments: &'t [Arguments],
}

impl<'t, 'w> Trial<'t, 'w> {
    fn new(
        worker: &'t mut Worker<'w>,
        library: usize,
        case: &'t Case,
        arguments: &'t [Arguments],
    ) -> Self {
        Self {
            worker,
            library,
            case,
            arguments,
        }
    }

    /// The wrong elements of all ranks; `None` if nothing is checked. It leaves inputs to be timed with.
    fn check(&mut self) -> Result<Option<u64>> {
        let options = &self.worker.setup.options;
        let mut wrong = 0;
        for _ in 0..options.checks.max(1) {
            // The data are new each time, so that nothing left from an earlier call can pass.
            self.worker.seed += options.grouped as u64;
            let data = Data {
                case: self.case,
                seed: self.worker.seed,
            };
            self.fill_buffers(data)?;
            // The first call is never captured, as a library may have links to make first.
            self.launch()?;
            self.finish()?;
            if options.checks == 0 || self.case.pattern.collective == Collective::Barrier {
                return Ok(None);
            }
            wrong += self.count_wrong(data)?;
            if self.replays() > 0 {
                let graphs = self.capture(1)?;
                self.fill_buffers(data)?;
                self.replay(&graphs, 1)?;
                wrong += self.count_wrong(data)?;
            }
        }
        let mut total = [wrong];
        self.worker.workers.all_reduce(&mut total, Sum)?;
        // The sum comes from the library under test, which must not be able to hide this worker's count.
        Ok(Some(total[0].max(wrong)))
    }

    fn fill_buffers(&mut self, data: Data) -> Result<()> {
        for (rank, arguments) in self.worker.ranks.iter_mut().zip(self.arguments) {
            rank.prepare(arguments, data)?;
        }
        self.barrier()
    }

    fn count_wrong(&self, data: Data) -> Result<u64> {
        let tolerance = match self.worker.libraries[self.library].rounds_means_once() {
            true => 0.0,
            false => data.tolerance(),
        };
        let mut wrong = 0;
        for (rank, arguments) in self.worker.ranks.iter().zip(self.arguments) {
            wrong += rank.count_wrong(arguments, data, tolerance)? as u64;
        }
        Ok(wrong)
    }

    /// The iterations that fill a batch.
    fn calibrate(&mut self) -> Result<usize> {
        let most = match self.replays() {
            0 => 1 << 24,
            _ => GRAPH_ITERATIONS,
        };
        let mut iterations = 1;
        loop {
            // The better of two tries counts, so that one stall is not taken for the call's cost.
            let mut seconds = self.longest_time(iterations)?;
            if seconds < 10.0 * BATCH.as_secs_f64() {
                seconds = seconds.min(self.longest_time(iterations)?);
            }
            let short_by = BATCH.as_secs_f64() / seconds;
            if short_by < 8.0 || iterations >= most {
                return Ok(((iterations as f64 * short_by).ceil() as usize).clamp(1, most));
            }
            iterations = most.min(iterations * 8);
        }
    }

    fn longest_time(&mut self, iterations: usize) -> Result<f64> {
        let seconds = self.time(iterations)?;
        self.worker.pool(seconds, Average::Greatest)
    }

    /// This worker's seconds for a batch: back-to-back launches and the final wait.
    fn time(&mut self, iterations: usize) -> Result<f64> {
        let replays = self.replays();
        let graphs = (replays > 0)
            .then(|| self.capture(iterations))
            .transpose()?;
        if let Some(graphs) = &graphs {
            // The first launch of a graph also uploads it.
            self.replay(graphs, 1)?;
        }
        // The first barrier wakes the workers that slept, so that all leave the second together.
        self.barrier()?;
        self.barrier()?;
        let start = Instant::now();
        let mut untimed = Duration::ZERO;
        match &graphs {
            Some(graphs) => self.replay(graphs, replays)?,
            None => {
                untimed = self.iterate(iterations)?;
                self.finish()?;
            }
        }
        let elapsed = start.elapsed().saturating_sub(untimed);
        Ok(elapsed.as_secs_f64().max(1e-9))
    }

    /// Returns the time that does not count.
    fn iterate(&mut self, iterations: usize) -> Result<Duration> {
        let options = &self.worker.setup.options;
        let mut untimed = Duration::ZERO;
        for _ in 0..iterations {
            if options.write_inputs {
                for (rank, arguments) in self.worker.ranks.iter_mut().zip(self.arguments) {
                    rank.write_inputs(arguments, self.case);
                }
            }
            self.launch()?;
            if options.read_outputs {
                for (rank, arguments) in self.worker.ranks.iter().zip(self.arguments) {
                    rank.read_outputs(arguments, self.case);
                }
            }
            if options.blocking != Blocking::No {
                self.finish()?;
            }
            match options.blocking {
                Blocking::No | Blocking::Wait => {}
                Blocking::Barrier => self.barrier()?,
                Blocking::UntimedBarrier => {
                    let start = Instant::now();
                    self.barrier()?;
                    untimed += start.elapsed();
                }
            }
        }
        Ok(untimed)
    }

    #[inline]
    fn launch(&mut self) -> Result<()> {
        // SAFETY: the arguments come from the worker's buffers, which outlive its libraries. On the host the
        // call is complete on return. On a GPU the buffers are used only through the calls' own streams.
        unsafe { self.worker.libraries[self.library].launch(self.case, self.arguments) }
    }

    fn finish(&mut self) -> Result<()> {
        self.worker.libraries[self.library].finish(&self.worker.ranks)
    }

    fn barrier(&mut self) -> Result<()> {
        Ok(self.worker.workers.barrier()?)
    }

    fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.worker.ranks.iter().filter_map(RankBuffers::gpu)
    }

    /// A barrier is not on a stream, so no graph can hold it.
    fn replays(&self) -> usize {
        match self.case.pattern.collective {
            Collective::Barrier => 0,
            _ => self.worker.setup.options.replays,
        }
    }

    fn capture(&mut self, iterations: usize) -> Result<Vec<Graph>> {
        self.gpus().try_for_each(Gpu::begin_capture)?;
        let launched = self.iterate(iterations);
        let graphs = self.gpus().map(Gpu::end_capture).collect();
        launched?;
        // Making a graph may wait for the device, so none is launched until all are made.
        self.barrier()?;
        graphs
    }

    fn replay(&mut self, graphs: &[Graph], times: usize) -> Result<()> {
        for _ in 0..times {
            graphs.iter().try_for_each(Graph::launch)?;
        }
        self.gpus().try_for_each(Gpu::wait)?;
        self.finish()
    }
}
