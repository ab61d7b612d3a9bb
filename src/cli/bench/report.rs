//! The figures of a run, and where they go: the table as they come, then JSON and the plot.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use super::case::Case;
use super::options::{Link, Options, name_of};
use super::{Bench, json, plot, table};
use crate::cli::{Failure, Result, complain, print, save};

/// What one library made of one call.
#[derive(Clone, Copy)]
pub struct Figure {
    pub seconds: f64,
    /// In each timed batch.
    pub iterations: usize,
    /// The wrong elements on all ranks, if any were checked.
    pub wrong: Option<u64>,
}

pub struct Row {
    pub case: Case,
    /// Out of place and in place; within each, by library.
    pub figures: [Vec<Option<Figure>>; 2],
}

impl Row {
    pub fn wrong(&self) -> u64 {
        (0..self.figures[0].len())
            .map(|library| self.wrong_in(library))
            .sum()
    }

    fn wrong_in(&self, library: usize) -> u64 {
        self.figures
            .iter()
            .filter_map(|figures| figures[library]?.wrong)
            .sum()
    }

    /// How many times as long the last library took as this one.
    pub fn ratio(&self, placement: usize, library: usize) -> Option<f64> {
        let figures = &self.figures[placement];
        Some((*figures.last()?)?.seconds / figures[library]?.seconds)
    }
}

/// The geometric mean of a library's ratios, in both placements.
pub fn mean_ratio(rows: &[Row], library: usize) -> Option<f64> {
    let ratios = Vec::from_iter(
        rows.iter()
            .flat_map(|row| [0, 1].map(|at| row.ratio(at, library)))
            .flatten(),
    );
    (!ratios.is_empty())
        .then(|| (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp())
}

pub struct Report<'a> {
    pub bench: &'a Bench,
    pub hosts: usize,
    pub gpu: Option<String>,
    /// A column's name for each library.
    pub libraries: Vec<String>,
    /// The path and version of the other library.
    pub against: Option<(String, String)>,
    pub rows: Vec<Row>,
    /// The first row under the table's latest heading.
    section: usize,
    /// The rows so far, counting those that an endless run has let go.
    done: usize,
    /// The wrong elements of each library.
    pub wrong: Vec<u64>,
}

impl<'a> Report<'a> {
    pub fn begin(bench: &'a Bench, hosts: usize, gpu: Option<String>) -> Result<Self> {
        check_files(&bench.options)?;
        let ours = bench
            .algorithms
            .iter()
            .map(|forced| forced.map_or("ringfold", |algorithm| algorithm.name()));
        let libraries = Vec::from_iter(ours.chain(bench.against.map(|_| "nccl")).map(String::from));
        let against = match (&bench.options.against, bench.against) {
            (Some(path), Some(api)) => Some((path.display().to_string(), api.version()?)),
            _ => None,
        };
        let wrong = vec![0; libraries.len()];
        let report = Self {
            bench,
            hosts,
            gpu,
            libraries,
            against,
            rows: Vec::new(),
            section: 0,
            done: 0,
            wrong,
        };
        report.print_table(&table::preamble(&report))?;
        Ok(report)
    }

    pub fn link(&self) -> String {
        name_of(if self.bench.config.shared_memory {
            &self.bench.options.link
        } else {
            &Link::Tcp
        })
    }

    /// The ranks, the memory and the link, in a line.
    pub fn setting(&self) -> String {
        let Bench {
            ranks,
            threads,
            seats,
            ..
        } = *self.bench;
        let counted = |count: usize, one: &str, many: &str| {
            format!("{count} {}", if count == 1 { one } else { many })
        };
        let mut layout = counted(self.bench.processes(), "process", "processes");
        if threads * seats > 1 {
            layout += &format!(
                " x {} x {}",
                counted(threads, "thread", "threads"),
                counted(seats, "rank", "ranks")
            );
        }
        let memory = match self.gpu.as_ref().zip(self.bench.gpus) {
            Some((name, gpus)) => format!("CUDA memory ({} x {name})", gpus.min(ranks)),
            None => "host memory".into(),
        };
        let (ranks, hosts) = (
            counted(ranks, "rank", "ranks"),
            counted(self.hosts, "host", "hosts"),
        );
        format!(
            "{ranks} ({layout}) on {hosts}, {memory}, link {}",
            self.link()
        )
    }

    /// The libraries whose ratios to the other library are shown.
    pub fn compared(&self) -> std::ops::Range<usize> {
        0..if self.against.is_some() {
            self.libraries.len() - 1
        } else {
            0
        }
    }

    pub fn show_progress(&self, case: &Case) {
        let rows = self.bench.cases.len();
        // The cursor goes back to the start, so that an error's message covers the line.
        on_terminal(&format!("[{}/{rows}] {case}\r", self.done % rows + 1));
    }

    /// Returns whether anyone still reads the table.
    pub fn add(&mut self, row: Row) -> Result<bool> {
        let mut text = String::new();
        if self.done.is_multiple_of(self.bench.cases.len())
            || self
                .rows
                .last()
                .is_some_and(|last| last.case.pattern != row.case.pattern)
        {
            text = table::summary(self, &self.rows[self.section..])
                + &table::heading(self, row.case.pattern);
            if self.bench.options.cycles == 0 {
                self.rows.clear();
            }
            self.section = self.rows.len();
        }
        text += &table::row(self, &row);
        self.wrong
            .iter_mut()
            .enumerate()
            .for_each(|(library, wrong)| *wrong += row.wrong_in(library));
        self.rows.push(row);
        self.done += 1;
        on_terminal("");
        self.print_table(&text)
    }

    pub fn end(self) -> Result<()> {
        let options = &self.bench.options;
        self.print_table(
            &(table::summary(&self, &self.rows[self.section..]) + &table::verdict(&self)),
        )?;
        if options.json {
            print(&json::document(&self))?;
        }
        options
            .json_file
            .iter()
            .try_for_each(|path| save(path, &json::document(&self)))?;
        options
            .plot
            .iter()
            .try_for_each(|path| save(path, &plot::picture(&self)))?;
        for (name, wrong) in self
            .libraries
            .iter()
            .zip(&self.wrong)
            .filter(|(_, wrong)| **wrong > 0)
        {
            complain(&format!("wrong results from {name}: {wrong} elements"));
        }
        Ok(())
    }

    fn print_table(&self, text: &str) -> Result<bool> {
        if self.bench.options.json {
            Ok(true)
        } else {
            print(text)
        }
    }
}

/// Finds out before the run, not after it, that a file has nowhere to go.
pub fn check_files(options: &Options) -> Result<()> {
    if options.plot.as_ref().is_some_and(|path| {
        !path
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("svg"))
    }) {
        return Err(Failure::usage(
            "--plot draws SVG, so the file's name must end in .svg",
        ));
    }
    for path in options.plot.iter().chain(&options.json_file) {
        if path.is_dir() || !Path::new(".").join(path).parent().is_some_and(Path::is_dir) {
            return Err(Failure::usage(format!(
                "{} is not a file in a directory that exists",
                path.display()
            )));
        }
    }
    Ok(())
}

/// Replaces the line of progress.
fn on_terminal(text: &str) {
    if io::stderr().is_terminal() {
        _ = io::stderr().write_all(format!("\x1b[K{text}").as_bytes());
    }
}
