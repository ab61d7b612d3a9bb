//! The figures as SVG. Each series of sizes gets a band, with time on the left and bandwidth on the right.

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use ringfold::study::COLOURS;
use ringfold::study::units::size;

use super::document::Report;
use super::record::{self, Record, distinct};
use super::statistics::usual_range;
use crate::cli::output::printable;

const WIDTH: u32 = 1000;
const LINE: u32 = 18;
/// The height of a pair of charts, with their titles and axes.
const CHARTS: u32 = 340;
const FONT: (&str, u32) = ("sans-serif", 15);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub fn draw(report: &Report) -> Result<String, DrawingAreaErrorKind<std::io::Error>> {
    let rows = record::rows(&report.results);
    let is_next_size =
        |a: &&[Record], b: &&[Record]| a[0].series() == b[0].series() && a[0].count < b[0].count;
    let bands = Vec::from_iter(rows.chunk_by(is_next_size).map(|rows| rows.concat()));
    let legend_height = |band: &[Record]| LINE * (record::libraries(band).len() as u32 + 1);

    let mut head = vec![report.setting()];
    head.extend(report.machines.first().map(ToString::to_string));
    head.extend(
        report
            .against
            .iter()
            .map(|it| format!("nccl is version {}", it.version)),
    );
    head.push("Solid lines are out of place, dashed lines in place. A bar shows the spread of the batches.".into());
    head.extend(report.warnings.iter().map(|it| format!("Warning: {it}")));
    let head_height = LINE * (head.len() as u32 + 1);
    let height = head_height
        + bands
            .iter()
            .map(|it| CHARTS + legend_height(it))
            .sum::<u32>();

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        for (index, line) in head.iter().enumerate() {
            write(&page, 20, index, line)?;
        }
        let (_, mut rest) = page.split_vertically(head_height);
        for band in &bands {
            let (charts, below) = rest.split_vertically(CHARTS);
            let (legend, below) = below.split_vertically(legend_height(band));
            draw_charts(&charts, report, band)?;
            draw_legend(&legend, report, band)?;
            rest = below;
        }
        page.present()?;
    }
    Ok(svg)
}

fn write(area: &Area, x: i32, line: usize, text: &str) -> Drawn {
    let y = 8 + LINE as i32 * line as i32;
    area.draw_text(&printable(text), &FONT.into_text_style(area), (x, y))
}

/// A library has one colour in all bands.
fn colour(report: &Report, library: &str) -> RGBColor {
    let index = report.libraries.iter().position(|it| it == library);
    let [red, green, blue] = COLOURS[index.unwrap_or(report.libraries.len()) % COLOURS.len()];
    RGBColor(red, green, blue)
}

/// A line for each library, which names the algorithms and the links that it used.
fn draw_legend(area: &Area, report: &Report, band: &[Record]) -> Drawn {
    for (index, library) in record::libraries(band).into_iter().enumerate() {
        let own = Vec::from_iter(band.iter().filter(|record| record.library == library));
        let stretches = Vec::from_iter(own.chunk_by(|a, b| a.algorithm == b.algorithm));
        let mut algorithms = Vec::new();
        for (index, stretch) in stretches.iter().enumerate() {
            algorithms.extend(stretch[0].algorithm.as_ref().map(|algorithm| match index {
                0 => algorithm.clone(),
                _ => format!("{algorithm} from {}", size(stretch[0].bytes)),
            }));
        }
        let mut label = library.to_owned();
        if !algorithms.is_empty() && algorithms != [library] {
            label += &format!(": {}", algorithms.join(", "));
        }
        let links = distinct(own.iter().filter_map(|record| record.link.as_deref()));
        if !links.is_empty() {
            label += &format!("; link {}", links.join(" or "));
        }
        let y = 13 + LINE as i32 * index as i32;
        let style = colour(report, library).stroke_width(2);
        area.draw(&PathElement::new([(70, y), (94, y)], style))?;
        write(area, 102, index, &label)?;
    }
    Ok(())
}

fn draw_charts(area: &Area, report: &Report, band: &[Record]) -> Drawn {
    let (left, right) = area.split_horizontally(WIDTH / 2);
    let times = band.iter().map(|record| record.time_us);
    let least = times.clone().fold(f64::MAX, f64::min);
    let greatest = times.fold(0.0, f64::max);
    let decades = 10_f64.powf(least.log10().floor())..10_f64.powf(greatest.log10().floor() + 1.0);
    let time = Chart {
        report,
        band,
        title: format!("{}: time (µs)", band[0].series()),
        value: |_, time| time,
    };
    time.draw(&left, decades.log_scale())?;

    // A barrier has no bytes, and one rank has no bus.
    if band.iter().all(|record| record.count == 0) {
        return Ok(());
    }
    let bandwidth = Chart {
        title: "bus bandwidth (GB/s)".into(),
        value: |record, time| record.busbw_gbps * record.time_us / time,
        ..time
    };
    let bandwidth = match report.ranks {
        1 => Chart {
            title: "algorithm bandwidth (GB/s)".into(),
            value: |record, time| record.algbw_gbps * record.time_us / time,
            ..bandwidth
        },
        _ => bandwidth,
    };
    let values = band.iter().map(|it| (bandwidth.value)(it, it.time_us));
    bandwidth.draw(&right, 0.0..1.1 * values.fold(1e-6, f64::max))
}

struct Chart<'a> {
    report: &'a Report,
    band: &'a [Record],
    title: String,
    /// What is plotted for a record, had its call taken this many microseconds.
    value: fn(&Record, f64) -> f64,
}

impl Chart<'_> {
    fn draw<Y>(&self, area: &Area, y_range: Y) -> Drawn
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        // The horizontal axis holds the size's binary logarithm.
        let x = |record: &Record| (record.bytes.max(1) as f64).log2();
        let first = x(&self.band[0]).floor();
        let last = x(&self.band[self.band.len() - 1]).ceil();
        let mut chart = ChartBuilder::on(area)
            .caption(printable(&self.title), (FONT.0, 16, FontStyle::Bold))
            .margin(10)
            .margin_right(30)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(first - 0.5..last + 0.5, y_range)?;
        let size_label = |power: &f64| match power.fract() == 0.0 {
            true => size(power.exp2() as usize),
            false => String::new(),
        };
        let trimmed = |value: &f64| {
            let digits = format!("{value:.4}");
            digits
                .trim_end_matches('0')
                .trim_end_matches('.')
                .to_owned()
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(226, 226, 226))
            .label_style(FONT)
            .x_labels(8)
            .x_desc("size")
            .x_label_formatter(&size_label)
            .y_label_formatter(&trimmed)
            .draw()?;

        for library in record::libraries(self.band) {
            let colour = colour(self.report, library);
            for in_place in [false, true] {
                let is_on_curve = |it: &&Record| it.library == library && it.in_place == in_place;
                let records = self.band.iter().filter(is_on_curve);
                let point = |record, time| (x(record), (self.value)(record, time));
                let points = Vec::from_iter(records.clone().map(|it| point(it, it.time_us)));
                let line = colour.stroke_width(2);
                let dot = match in_place {
                    true => {
                        chart.draw_series(DashedLineSeries::new(points.clone(), 5, 4, line))?;
                        colour.stroke_width(1)
                    }
                    false => {
                        chart.draw_series(LineSeries::new(points.clone(), line))?;
                        colour.filled()
                    }
                };
                chart.draw_series(points.into_iter().map(|at| Circle::new(at, 3, dot)))?;
                chart.draw_series(records.filter_map(|record| {
                    let ends = usual_range(&record.batches_us)?.map(|time| point(record, time));
                    Some(PathElement::new(ends, colour.mix(0.6).stroke_width(2)))
                }))?;
            }
        }
        Ok(())
    }
}
