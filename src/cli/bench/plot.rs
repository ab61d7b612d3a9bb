//! The figures as SVG: for each series of sizes, time on the left and bandwidth on the right.

use super::report::{Figure, Report, Row};
use crate::cli::svg::{COLOURS, text};

const WIDTH: f64 = 1000.0;
const PANEL_WIDTH: f64 = 400.0;
const PANEL_HEIGHT: f64 = 260.0;
/// The height of the title and the legend.
const HEAD: f64 = 64.0;
/// The height of a pair of panels with their labels.
const BAND: f64 = 356.0;

/// Out of place and in place.
const DASHES: [&str; 2] = ["none", "5 4"];

pub fn picture(report: &Report) -> String {
    let series = Vec::from_iter(
        report
            .rows
            .chunk_by(|a, b| a.case.is_like(&b.case) && a.case.count < b.case.count),
    );
    let height = HEAD + BAND * series.len() as f64;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="DejaVu Sans, Verdana, sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="white"/>
"##
    );
    let against = report
        .against
        .as_ref()
        .map_or(String::new(), |(_, version)| format!("; nccl {version}"));
    svg += &text(
        20.0,
        26.0,
        r#"font-size="14""#,
        &format!("{}{against}", report.setting()),
    );
    svg += &legend(report);
    for (index, rows) in series.into_iter().enumerate() {
        let (top, name) = (HEAD + BAND * index as f64 + 36.0, rows[0].case.series());
        let time = |_: &Row, figure: Figure| figure.seconds * 1e6;
        svg += &panel(
            rows,
            (70.0, top),
            &format!("{name}: time (µs)"),
            Axis::logarithmic,
            time,
        );
        // One rank has no bus, and a barrier has no bytes.
        let (kind, bus) = if report.bench.ranks > 1 {
            ("bus", true)
        } else {
            ("algorithm", false)
        };
        let bandwidth = |row: &Row, figure: Figure| {
            let both = row.case.bandwidths(figure.seconds);
            if bus { both.1 } else { both.0 }
        };
        if rows.iter().any(|row| row.case.count > 0) {
            svg += &panel(
                rows,
                (560.0, top),
                &format!("{kind} bandwidth (GB/s)"),
                Axis::linear,
                bandwidth,
            );
        }
    }
    svg + "</svg>\n"
}

fn legend(report: &Report) -> String {
    let libraries = report
        .libraries
        .iter()
        .enumerate()
        .map(|(at, name)| (&name[..], colour(at), DASHES[0]));
    let placements = [
        ("out of place", "#777", DASHES[0]),
        ("in place", "#777", DASHES[1]),
    ];
    let (mut svg, mut x) = (String::new(), 20.0);
    for (name, colour, dashes) in libraries.chain(placements) {
        svg += &stroke(&[(x, 48.0), (x + 24.0, 48.0)], colour, 2.0, dashes);
        svg += &text(x + 30.0, 52.0, "", name);
        x += 50.0 + 7.0 * name.len() as f64;
    }
    svg
}

/// The range of an axis, and the values that it labels.
struct Axis {
    scale: fn(f64) -> f64,
    ends: (f64, f64),
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Whole powers of ten.
    fn logarithmic(least: f64, greatest: f64) -> Self {
        let (low, high) = (
            least.log10().floor() as i32,
            greatest.log10().floor() as i32 + 1,
        );
        let ticks = (low..=high).map(|power| {
            (
                10_f64.powi(power),
                format!("{:.*}", (-power).max(0) as usize, 10_f64.powi(power)),
            )
        });
        Self {
            scale: f64::log10,
            ends: (10_f64.powi(low), 10_f64.powi(high)),
            ticks: ticks.collect(),
        }
    }

    /// From zero, in steps of 1, 2 or 5 times a power of ten.
    fn linear(_least: f64, greatest: f64) -> Self {
        let power = (greatest / 6.0).log10().floor() as i32;
        let steps = [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power));
        let step = steps
            .into_iter()
            .find(|step| step * 6.0 >= greatest)
            .unwrap_or(10_f64.powi(power + 1));
        let (count, places) = (
            (greatest / step).ceil(),
            (-step.log10()).ceil().max(0.0) as usize,
        );
        let ticks = (0..=count as usize)
            .map(|at| at as f64 * step)
            .map(|value| (value, format!("{value:.places$}")));
        Self {
            scale: |value| value,
            ends: (0.0, count * step),
            ticks: ticks.collect(),
        }
    }

    /// Powers of two, with at most seven labels.
    fn sizes(least: usize, greatest: usize) -> Self {
        let margin = u32::from(least == greatest);
        let low = least.max(1).ilog2().saturating_sub(margin);
        let high = (greatest.next_power_of_two().ilog2() + margin).max(low + 1);
        let label = |power: u32| {
            format!(
                "{} {}",
                1 << (power % 10),
                ["B", "KiB", "MiB", "GiB", "TiB"][power as usize / 10]
            )
        };
        let powers = (low..=high).step_by((high - low).div_ceil(6) as usize);
        let value = |power: u32| f64::from(power).exp2();
        let ticks = if greatest == 0 {
            Vec::new()
        } else {
            powers.map(|power| (value(power), label(power))).collect()
        };
        Self {
            scale: |bytes| bytes.max(1.0).log2(),
            ends: (value(low), value(high)),
            ticks,
        }
    }

    /// From 0 at one end to 1 at the other.
    fn position(&self, value: f64) -> f64 {
        let (low, high) = ((self.scale)(self.ends.0), (self.scale)(self.ends.1));
        ((self.scale)(value) - low) / (high - low)
    }
}

fn panel(
    rows: &[Row],
    (left, top): (f64, f64),
    title: &str,
    axis: fn(f64, f64) -> Axis,
    value: impl Fn(&Row, Figure) -> f64,
) -> String {
    let curve = |placement: usize, library: usize| {
        let point = |row: &Row| {
            Some((
                row.case.bytes() as f64,
                value(row, row.figures[placement][library]?),
            ))
        };
        Vec::from_iter(rows.iter().filter_map(point))
    };
    let libraries = 0..rows[0].figures[0].len();
    let curves =
        Vec::from_iter(libraries.flat_map(|library| {
            [0, 1].map(|at| (colour(library), DASHES[at], curve(at, library)))
        }));
    let values = || {
        curves
            .iter()
            .flat_map(|curve| &curve.2)
            .map(|point| point.1)
    };
    let up = axis(
        values().fold(f64::MAX, f64::min),
        values().fold(1e-9, f64::max),
    );
    let across = Axis::sizes(rows[0].case.bytes(), rows[rows.len() - 1].case.bytes());
    let (right, bottom) = (left + PANEL_WIDTH, top + PANEL_HEIGHT);
    let x = |bytes| left + PANEL_WIDTH * across.position(bytes);
    let y = |value| bottom - PANEL_HEIGHT * up.position(value);

    let mut svg = text(left, top - 12.0, r#"font-weight="bold""#, title);
    for (value, label) in &up.ticks {
        svg += &stroke(
            &[(left, y(*value)), (right, y(*value))],
            "#e2e2e2",
            1.0,
            "none",
        );
        svg += &text(left - 8.0, y(*value) + 4.0, r#"text-anchor="end""#, label);
    }
    for (bytes, label) in &across.ticks {
        svg += &stroke(
            &[(x(*bytes), top), (x(*bytes), bottom)],
            "#e2e2e2",
            1.0,
            "none",
        );
        svg += &text(x(*bytes), bottom + 18.0, r#"text-anchor="middle""#, label);
    }
    svg += &stroke(
        &[(left, top), (left, bottom), (right, bottom)],
        "#777",
        1.0,
        "none",
    );
    svg += &text(
        (left + right) / 2.0,
        bottom + 38.0,
        r#"text-anchor="middle""#,
        "size",
    );
    for (colour, dashes, points) in &curves {
        let points = Vec::from_iter(points.iter().map(|&(bytes, value)| (x(bytes), y(value))));
        svg += &stroke(&points, colour, 1.8, dashes);
        let fill = if *dashes == DASHES[0] {
            colour
        } else {
            "white"
        };
        for (x, y) in points {
            svg += &format!(
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.3\" fill=\"{fill}\" stroke=\"{colour}\"/>\n"
            );
        }
    }
    svg
}

fn colour(library: usize) -> &'static str {
    COLOURS[library % COLOURS.len()]
}

fn stroke(points: &[(f64, f64)], colour: &str, width: f64, dashes: &str) -> String {
    let points = Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
    format!(
        "<polyline points=\"{points}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\" stroke-dasharray=\"{dashes}\"/>\n"
    )
}
