//! Sends the figures where the flags say: the table's rows as they come, and then the JSON and the plot.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use super::document::{Report, noise_warning};
use super::record::{self, Record};
use super::table::{self, Table};
use super::{plot, statistics};
use crate::cli::bench::calls::case::Case;
use crate::cli::bench::flags::Options;
use crate::cli::bench::setup::{Contender, Setup};
use crate::cli::failure::{Failure, Result};
use crate::cli::output::{complain, print, save};

pub struct LiveReport<'a> {
    setup: &'a Setup,
    report: Report,
    table: Table,
    rows_done: usize,
}

impl<'a> LiveReport<'a> {
    pub fn begin(setup: &'a Setup, report: Report) -> Result<Self> {
        let live = Self {
            setup,
            table: Table::default(),
            report,
            rows_done: 0,
        };
        live.print_table(&table::preamble(&live.report))?;
        Ok(live)
    }

    pub fn show_progress(&self, case: &Case) {
        let rows = self.setup.cases.len();
        // The cursor goes back to the start, so that an error's message covers the line.
        show_on_terminal(&format!("[{}/{rows}] {case}\r", self.rows_done % rows + 1));
    }

    /// Adds a row's figures. Returns whether anyone still reads the table.
    pub fn add(&mut self, records: Vec<Record>) -> Result<bool> {
        let mut text = String::new();
        if self.rows_done.is_multiple_of(self.setup.cases.len()) {
            text += &self.table.end_section();
        }
        text += &self.table.add_row(&self.report, &records);
        if let Some(wrong) = &mut self.report.wrong {
            *wrong += records
                .iter()
                .filter_map(|record| record.wrong)
                .sum::<u64>();
        }
        // An endless run keeps only the figures that show a fault.
        let is_endless = self.setup.options.cycles == 0;
        let kept = records
            .into_iter()
            .filter(|it| !is_endless || it.wrong > Some(0));
        self.report.results.extend(kept);
        self.rows_done += 1;
        show_on_terminal("");
        self.print_table(&text)
    }

    pub fn end(mut self) -> Result<Report> {
        let ending = self.table.end_section() + &table::verdict(&self.report);
        self.print_table(&ending)?;
        let mut report = self.report;
        report.warnings.extend(noise_warning(&report.results));
        for library in record::libraries(&report.results) {
            if let Some(against) = report
                .against
                .as_mut()
                .filter(|_| library != Contender::OTHER)
            {
                let mean = statistics::mean_ratio(&report.results, library);
                against.geometric_mean.insert(library.into(), mean);
            }
            let own = report.results.iter().filter(|it| it.library == library);
            let wrong: u64 = own.filter_map(|record| record.wrong).sum();
            if wrong > 0 {
                complain(&format!("wrong results from {library}: {wrong} elements"));
            }
        }
        write_files(&report, &self.setup.options)?;
        Ok(report)
    }

    fn print_table(&self, text: &str) -> Result<bool> {
        match self.setup.options.json {
            true => Ok(true),
            false => print(text),
        }
    }
}

/// Writes what `--json`, `-J` and `--plot` ask for.
pub fn write_files(report: &Report, options: &Options) -> Result<()> {
    let json = || match serde_json::to_string_pretty(report) {
        Ok(text) => Ok(text + "\n"),
        Err(error) => Err(Failure::doing("write the JSON")(error)),
    };
    if options.json {
        print(&json()?)?;
    }
    if let Some(path) = &options.json_file {
        save(path, &json()?)?;
    }
    if let Some(path) = &options.plot {
        let picture = plot::draw(report).map_err(Failure::doing("draw the plot"))?;
        save(path, &picture)?;
    }
    Ok(())
}

/// Finds out before the run, not after it, that a file has nowhere to go.
pub fn check_files(options: &Options) -> Result<()> {
    let is_svg = |path: &Path| {
        path.extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("svg"))
    };
    if options.plot.as_deref().is_some_and(|path| !is_svg(path)) {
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
fn show_on_terminal(text: &str) {
    if io::stderr().is_terminal() {
        _ = io::stderr().write_all(format!("\x1b[K{text}").as_bytes());
    }
}
