//! The table. For one library its columns are those of nccl-tests; for several, their times side by side.
//! Every other line starts with `#`.

use super::case::Pattern;
use super::options::{Average, Blocking, name_of};
use super::report::{Report, Row, mean_ratio};
use crate::Collective;

const ABSENT: &str = "N/A";

/// The name, unit and width of a column.
type Column = (String, &'static str, usize);

pub fn preamble(report: &Report) -> String {
    let options = &report.bench.options;
    let mut lines = vec![format!(
        "Ringfold {}: {}",
        env!("CARGO_PKG_VERSION"),
        report.setting()
    )];
    let mut notes = Vec::new();
    let mut note = |applies: bool, text: String| notes.extend(applies.then_some(text));
    note(
        report.libraries.len() == 1 && report.bench.algorithms[0].is_some(),
        format!("algorithm {}", report.libraries[0]),
    );
    note(
        options.iterations.is_some(),
        format!("{} iterations", options.iterations.unwrap_or(0)),
    );
    note(
        options.grouped > 1,
        format!("{} calls to a group", options.grouped),
    );
    note(
        options.replays > 0,
        format!("{} graph replays", options.replays),
    );
    note(
        options.blocking != Blocking::No,
        format!("-z {}", name_of(&options.blocking)),
    );
    note(
        options.average != Average::Mean,
        format!("-a {}", name_of(&options.average)),
    );
    note(options.unalign > 0, format!("-u {}", options.unalign));
    note(
        options.write_inputs,
        "times include writing the inputs".into(),
    );
    note(
        options.read_outputs,
        "times include reading the outputs".into(),
    );
    note(
        cfg!(debug_assertions),
        "a debug build, so the times mean little".into(),
    );
    lines.extend((!notes.is_empty()).then(|| notes.join("; ")));
    if let Some((path, version)) = &report.against {
        lines.push(format!(
            "nccl is {path:?}, version {version}; a ratio is its time over ours"
        ));
    }
    lines.iter().map(|line| format!("# {line}\n")).collect()
}

fn call_columns() -> Vec<Column> {
    let columns = [
        ("size", "(B)", 12),
        ("count", "(elements)", 12),
        ("type", "", 7),
        ("redop", "", 10),
        ("root", "", 5),
    ];
    columns
        .map(|(name, unit, width)| (name.into(), unit, width))
        .into()
}

/// The columns that stand once out of place and once in place.
fn figure_columns(report: &Report) -> Vec<Column> {
    let column =
        |name: &str, unit, width: usize| (name.to_owned(), unit, width.max(name.len() + 2));
    let mut columns = Vec::new();
    if report.libraries.len() == 1 {
        columns.extend([
            column("time", "(us)", 10),
            column("algbw", "(GB/s)", 8),
            column("busbw", "(GB/s)", 8),
        ]);
    } else {
        columns.extend(report.libraries.iter().map(|name| column(name, "(us)", 10)));
        columns.extend(
            report
                .compared()
                .map(|library| column(&report.libraries[library], "(ratio)", 8)),
        );
    }
    columns.push(column("#wrong", "", 7));
    columns
}

fn line(report: &Report, start: char, cells: impl IntoIterator<Item = String>) -> String {
    let columns = [
        call_columns(),
        figure_columns(report),
        figure_columns(report),
    ]
    .concat();
    let cell = |(cell, column): (String, Column)| format!(" {cell:>width$}", width = column.2 - 1);
    format!(
        "{start}{}",
        String::from_iter(cells.into_iter().zip(columns).map(cell))
    )
    .trim_end()
    .to_owned()
        + "\n"
}

pub fn heading(report: &Report, pattern: Pattern) -> String {
    let width = |columns: Vec<Column>| columns.iter().map(|column| column.2).sum::<usize>();
    let (left, each) = (width(call_columns()), width(figure_columns(report)));
    let title = format!(
        "# {:left$}{:^each$}{:^each$}",
        pattern.to_string(),
        "out-of-place",
        "in-place"
    );
    let columns = [
        call_columns(),
        figure_columns(report),
        figure_columns(report),
    ]
    .concat();
    let names = line(report, '#', columns.iter().map(|column| column.0.clone()));
    format!(
        "#\n{}\n{names}{}",
        title.trim_end(),
        line(report, '#', columns.iter().map(|column| column.1.into()))
    )
}

pub fn row(report: &Report, row: &Row) -> String {
    let case = &row.case;
    let mut cells = vec![
        case.bytes().to_string(),
        case.count.to_string(),
        if case.pattern.collective == Collective::Barrier {
            "none".into()
        } else {
            case.format.to_string()
        },
        case.operator
            .map_or("none".into(), |operator| operator.to_string()),
        case.root.map_or("-1".into(), |root| root.to_string()),
    ];
    let two_places =
        |value: Option<f64>| value.map_or(ABSENT.into(), |value| format!("{value:.2}"));
    for (placement, figures) in row.figures.iter().enumerate() {
        cells.extend(
            figures
                .iter()
                .map(|figure| figure.map_or(ABSENT.into(), |figure| microseconds(figure.seconds))),
        );
        if let [figure] = figures[..] {
            let bandwidths = figure.map(|figure| case.bandwidths(figure.seconds));
            cells.extend(
                [bandwidths.map(|both| both.0), bandwidths.map(|both| both.1)].map(two_places),
            );
        }
        cells.extend(
            report
                .compared()
                .map(|library| two_places(row.ratio(placement, library))),
        );
        let wrong = figures
            .iter()
            .flatten()
            .filter_map(|figure| figure.wrong)
            .reduce(|a, b| a + b);
        cells.push(wrong.map_or(ABSENT.into(), |wrong| wrong.to_string()));
    }
    line(report, ' ', cells)
}

/// What follows the rows of one collective.
pub fn summary(report: &Report, rows: &[Row]) -> String {
    let mut text = String::new();
    if report.libraries.len() == 1 && rows.iter().any(|row| row.case.count > 0) {
        let bus = |row: &Row| {
            Vec::from_iter(
                row.figures
                    .concat()
                    .into_iter()
                    .flatten()
                    .map(|figure| row.case.bandwidths(figure.seconds).1),
            )
        };
        let all = Vec::from_iter(rows.iter().flat_map(bus));
        text += &format!(
            "# Avg bus bandwidth    : {:.4}\n",
            all.iter().sum::<f64>() / all.len() as f64
        );
    }
    for (library, mean) in report
        .compared()
        .filter_map(|library| Some((library, mean_ratio(rows, library)?)))
    {
        text += &format!(
            "# Geometric mean of nccl / {}: {mean:.2}\n",
            report.libraries[library]
        );
    }
    text
}

pub fn verdict(report: &Report) -> String {
    match report.wrong.iter().sum::<u64>() {
        _ if report.bench.options.checks == 0 => "# Out of bounds values : not checked\n".into(),
        0 => "# Out of bounds values : 0 OK\n".into(),
        wrong => format!("# Out of bounds values : {wrong} FAILED\n"),
    }
}

/// With at least three significant digits, down to 0.1 µs.
fn microseconds(seconds: f64) -> String {
    let time = seconds * 1e6;
    format!(
        "{time:.*}",
        [1.0, 100.0, 10_000.0]
            .iter()
            .filter(|&&bound| time < bound)
            .count()
    )
}
