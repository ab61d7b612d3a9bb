//! The table. For one library its columns start with those of nccl-tests; for several, their times stand side
//! by side. Every line that is not a row starts with `#`.

use super::document::{Report, noise_warning};
use super::record::{self, Record, distinct};
use super::statistics::mean_ratio;
use crate::cli::bench::setup::Contender;
use crate::cli::output::printable;

const ABSENT: &str = "N/A";

/// The table of a finished run.
pub fn whole(report: &Report) -> String {
    let mut table = Table::default();
    let mut text = preamble(report);
    for row in record::rows(&report.results) {
        text += &table.add_row(report, row);
    }
    text + &table.end_section() + &verdict(report)
}

/// Text in a report may come from a file or from another host.
fn comment(text: &str) -> String {
    format!("# {}\n", printable(text))
}

pub fn preamble(report: &Report) -> String {
    let mut lines = vec![format!("Ringfold {}: {}", report.version, report.setting())];
    lines.extend(report.machines.iter().take(4).map(ToString::to_string));
    let timing = &report.timing;
    let notes = [
        timing.iterations.map(|count| format!("{count} iterations")),
        (timing.grouped > 1).then(|| format!("{} calls to a group", timing.grouped)),
        (timing.graph_replays > 0).then(|| format!("{} graph replays", timing.graph_replays)),
        (timing.blocking != "0").then(|| format!("-z {}", timing.blocking)),
        (timing.average != "1").then(|| format!("-a {}", timing.average)),
        (timing.unalign > 0).then(|| format!("-u {}", timing.unalign)),
        (timing.write_inputs).then(|| "times include writing the inputs".into()),
        (timing.read_outputs).then(|| "times include reading the outputs".into()),
        (timing.debug_build).then(|| "a debug build, so the times mean little".into()),
    ];
    let notes = Vec::from_iter(notes.into_iter().flatten());
    lines.extend((!notes.is_empty()).then(|| notes.join("; ")));
    if let Some(against) = &report.against {
        lines.push(format!(
            "nccl is {:?}, version {}; a ratio is its time over ours",
            against.path, against.version
        ));
        lines.push(match against.same_entry {
            true => "both are called through NCCL's C functions".into(),
            false => "Ringfold is called from Rust, which spares it the checks of a C call".into(),
        });
    }
    lines.iter().map(|line| comment(line)).collect()
}

pub fn verdict(report: &Report) -> String {
    comment(&match report.wrong {
        None => "Out of bounds values : not checked".into(),
        Some(0) => "Out of bounds values : 0 OK".into(),
        Some(wrong) => format!("Out of bounds values : {wrong} FAILED"),
    })
}

/// Formats rows as they come. A section is the rows under one heading.
#[derive(Default)]
pub struct Table {
    libraries: Vec<String>,
    section: Vec<Record>,
}

impl Table {
    /// The row, after a new heading if its collective or its libraries are not those of the row before.
    pub fn add_row(&mut self, report: &Report, row: &[Record]) -> String {
        let mut libraries = Vec::from_iter(record::libraries(row).into_iter().map(String::from));
        if report.against.is_some() {
            libraries.retain(|library| library != Contender::OTHER);
            libraries.push(Contender::OTHER.into());
        }
        let cells = cells(&libraries, row);
        let mut text = String::new();
        let is_same_collective = |first: &Record| first.collective == row[0].collective;
        if libraries != self.libraries || !self.section.first().is_some_and(is_same_collective) {
            text += &self.end_section();
            text += &heading(report, &libraries, row, &cells);
            self.libraries = libraries;
        }
        self.section.extend_from_slice(row);
        text + &line(' ', &cells, |cell| &cell.text)
    }

    /// The lines that follow a section's rows.
    pub fn end_section(&mut self) -> String {
        let records = std::mem::take(&mut self.section);
        let mut text = String::new();
        if self.libraries.len() == 1 && records.iter().any(|record| record.count > 0) {
            let sum: f64 = records.iter().map(|record| record.busbw_gbps).sum();
            let mean = sum / records.len() as f64;
            text += &comment(&format!("Avg bus bandwidth    : {mean:.4}"));
        }
        for library in &self.libraries {
            if let Some(mean) = mean_ratio(&records, library) {
                text += &comment(&format!("Geometric mean of nccl / {library}: {mean:.2}"));
            }
        }
        if let Some(warning) = noise_warning(&records) {
            text += &comment(&format!("WARNING (the rows marked !): {warning}"));
        }
        text
    }
}

/// A cell of a row, with the heading of its column.
struct Cell {
    name: String,
    unit: &'static str,
    width: usize,
    /// Whether it belongs to the figures in place or out of place, if to either.
    in_place: Option<bool>,
    text: String,
}

fn cell(name: &str, unit: &'static str, width: usize, text: Option<impl ToString>) -> Cell {
    Cell {
        name: name.into(),
        unit,
        width: width.max(name.chars().count() + 2),
        in_place: None,
        text: text.map_or(ABSENT.into(), |text| text.to_string()),
    }
}

fn cells(libraries: &[String], row: &[Record]) -> Vec<Cell> {
    let call = &row[0];
    let element_type = if call.is_barrier() {
        "none"
    } else {
        &call.element_type
    };
    let mut cells = vec![
        cell("size", "(B)", 12, Some(call.bytes)),
        cell("count", "(elements)", 12, Some(call.count)),
        cell("type", "", 7, Some(element_type)),
        cell("redop", "", 10, call.operator.as_deref().or(Some("none"))),
        cell(
            "root",
            "",
            5,
            Some(call.root.map_or(-1, |root| root as i64)),
        ),
    ];
    for in_place in [false, true] {
        let records = Vec::from_iter(row.iter().filter(|record| record.in_place == in_place));
        let in_place = Some(in_place);
        let figures = figure_cells(libraries, &records).into_iter();
        cells.extend(figures.map(|cell| Cell { in_place, ..cell }));
    }

    let spread = row
        .iter()
        .filter_map(|record| record.spread)
        .reduce(f64::max);
    let mark = if row.iter().any(|record| record.noisy) {
        "!"
    } else {
        ""
    };
    let spread = spread.map(|spread| format!("{:.0}{mark}", 100.0 * spread));
    cells.push(cell("spread", "(%)", 8, spread));
    let joined = |words: Vec<&str>| (!words.is_empty()).then(|| words.join("/"));
    let links = distinct(row.iter().filter_map(|record| record.link.as_deref()));
    let link = joined(links);
    let width = link.as_ref().map_or(0, String::len) + 2;
    cells.push(cell("link", "", width.max(8), link));
    // Among several columns, every other one is named after its algorithm.
    let is_alone = libraries.len() == 1;
    if is_alone
        || libraries
            .iter()
            .any(|library| library == Contender::AUTOMATIC)
    {
        let chosen = row
            .iter()
            .filter(|it| is_alone || it.library == Contender::AUTOMATIC);
        let algorithms = distinct(chosen.filter_map(|record| record.algorithm.as_deref()));
        let whose = if is_alone { "" } else { "(ringfold)" };
        cells.push(cell("algorithm", whose, 18, joined(algorithms)));
    }
    cells
}

/// The cells that stand once out of place and once in place.
fn figure_cells(libraries: &[String], records: &[&Record]) -> Vec<Cell> {
    let of = |library: &String| records.iter().find(|record| record.library == *library);
    let time = |library| of(library).map(|record| microseconds(record.time_us));
    let two_places = |value: Option<f64>| value.map(|value| format!("{value:.2}"));
    let mut cells = Vec::new();
    if let [only] = libraries {
        cells.push(cell("time", "(us)", 10, time(only)));
        cells.push(cell(
            "algbw",
            "(GB/s)",
            8,
            two_places(of(only).map(|it| it.algbw_gbps)),
        ));
        cells.push(cell(
            "busbw",
            "(GB/s)",
            8,
            two_places(of(only).map(|it| it.busbw_gbps)),
        ));
    } else {
        cells.extend(
            libraries
                .iter()
                .map(|library| cell(library, "(us)", 10, time(library))),
        );
    }
    if let [ours @ .., last] = libraries
        && last == Contender::OTHER
    {
        let ratio = |library| two_places(of(library).and_then(|record| record.ratio));
        cells.extend(
            ours.iter()
                .map(|library| cell(library, "(ratio)", 8, ratio(library))),
        );
    }
    let wrong = records.iter().filter_map(|record| record.wrong);
    cells.push(cell("#wrong", "", 7, wrong.reduce(u64::saturating_add)));
    cells
}

fn heading(report: &Report, libraries: &[String], row: &[Record], cells: &[Cell]) -> String {
    let collective = &row[0].collective;
    let mut text = "#\n".to_owned();
    let is_left_out = |name: &&String| !libraries.contains(name);
    for name in report.libraries.iter().filter(is_left_out) {
        text += &comment(&format!(
            "{name} is left out: it cannot run this {collective} on these hosts"
        ));
    }
    let width =
        |cells: &mut dyn Iterator<Item = &Cell>| cells.map(|cell| cell.width).sum::<usize>();
    let left = width(&mut cells.iter().take_while(|cell| cell.in_place.is_none()));
    let each = width(&mut cells.iter().filter(|cell| cell.in_place == Some(true)));
    let title = format!(
        "{collective:left$}{:^each$}{:^each$}",
        "out-of-place", "in-place"
    );
    text + &comment(title.trim_end())
        + &line('#', cells, |cell| &cell.name)
        + &line('#', cells, |cell| cell.unit)
}

fn line(start: char, cells: &[Cell], text_of: fn(&Cell) -> &str) -> String {
    let mut line = start.to_string();
    for cell in cells {
        line += &format!(" {:>1$}", printable(text_of(cell)), cell.width - 1);
    }
    line.trim_end().to_owned() + "\n"
}

/// With at least three significant digits, down to 0.1 µs.
fn microseconds(time: f64) -> String {
    let decimals = [1.0, 100.0, 10_000.0]
        .iter()
        .filter(|&&bound| time < bound)
        .count();
    format!("{time:.decimals$}")
}
