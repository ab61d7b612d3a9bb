//! Draws plans as SVG, with a column for each rank, a row for each round, and a numbered box for each chunk.

mod history;
mod layout;
pub mod svg;

use history::{History, Moment};
use layout::{LEFT, Layout, TOP};
use svg::{Canvas, Point, Rectangle, colour};

use super::subject::Subject;
use crate::types::call::Collective;
use crate::types::error::{Error, Result};

const MOST_RANKS: usize = 16;
const MOST_BOXES: usize = 64;

/// The colour of a message with several chunks.
const GREY: &str = "#555";
const CENTRED: &str = "text-anchor=\"middle\"";

pub fn draw(subject: &Subject) -> Result<String> {
    let ranks = subject.ranks();
    if ranks > MOST_RANKS {
        let limit = format!("a picture shows {MOST_RANKS} ranks at most");
        return Err(Error::Invalid(limit));
    }
    let plans = subject.plans();
    let collective = subject.scenario.collective;
    let chunks = plans[0].chunks();
    if chunks > MOST_BOXES && collective != Collective::AllToAll {
        let limit = format!("a picture shows {MOST_BOXES} chunks at most");
        return Err(Error::Invalid(limit));
    }

    // An all-to-all has a chunk for each pair of ranks, so a cell shows only the chunks that are at its rank.
    let history = History::of(&plans);
    let chunks_in = |rank, round| match collective {
        Collective::AllToAll => history.not_passed_on(Moment { rank, round }),
        _ => Vec::from_iter(0..chunks),
    };
    let column = |rank| Vec::from_iter((0..=history.rounds).map(|round| chunks_in(rank, round)));
    let cells = Vec::from_iter((0..ranks).map(column));
    let boxes = cells.iter().flatten().map(Vec::len).max().unwrap_or(1);
    let box_width = match collective {
        Collective::AllToAll => 32.0,
        _ => 20.0,
    };
    let picture = Picture {
        subject,
        reduces: collective.reduces() || collective == Collective::Barrier,
        layout: Layout::new(ranks, history.rounds, boxes, box_width),
        history,
        cells,
    };

    let mut canvas = Canvas::default();
    picture.draw_frame(&mut canvas);
    if collective == Collective::AllReduce {
        picture.draw_phases(&mut canvas, chunks);
    }
    picture.draw_messages(&mut canvas);
    picture.draw_cells(&mut canvas);
    let height = picture.draw_legend(&mut canvas);
    Ok(canvas.into_document(picture.layout.width, height))
}

struct Picture<'a> {
    subject: &'a Subject<'a>,
    reduces: bool,
    layout: Layout,
    history: History,
    /// For each rank and round, the chunks that its boxes stand for.
    cells: Vec<Vec<Vec<usize>>>,
}

/// How a chunk's box looks.
struct BoxStyle {
    colour: String,
    label: String,
    /// The share of the box that is tinted.
    share: f64,
    is_in_output: bool,
    has_just_arrived: bool,
}

impl Picture<'_> {
    fn is_all_to_all(&self) -> bool {
        self.subject.scenario.collective == Collective::AllToAll
    }

    fn bottom(&self) -> f64 {
        self.layout.bottom_of(self.history.rounds) + 12.0
    }

    /// In an all-to-all, a chunk has the colour of its destination.
    fn colour_of(&self, chunk: usize) -> String {
        match self.is_all_to_all() {
            true => colour(chunk % self.subject.ranks()),
            false => colour(chunk),
        }
    }

    /// The title, the hosts, and the names of the ranks and rounds.
    fn draw_frame(&self, canvas: &mut Canvas) {
        let layout = &self.layout;
        let title = format!("{} by {}", self.subject.collective(), self.subject.name);
        let bold = "font-size=\"16\" font-weight=\"bold\"";
        canvas.text(Point { x: 12.0, y: 26.0 }, bold, &title);
        for (host, members) in self.subject.scenario.topology.hosts().iter().enumerate() {
            for neighbours in members.chunk_by(|a, b| a + 1 == *b) {
                let area = Rectangle {
                    x: layout.middle_of(neighbours[0]) - layout.column_width / 2.0 + 2.0,
                    y: 42.0,
                    width: neighbours.len() as f64 * layout.column_width - 4.0,
                    height: self.bottom() - 42.0,
                };
                canvas.rectangle(area, "rx=\"6\" fill=\"#f3f4f6\"");
                let x = area.x + 6.0;
                canvas.text(
                    Point { x, y: 58.0 },
                    "fill=\"#666\"",
                    &format!("host {host}"),
                );
            }
        }
        for rank in 0..self.subject.ranks() {
            let x = layout.middle_of(rank);
            canvas.text(Point { x, y: TOP - 10.0 }, CENTRED, &format!("rank {rank}"));
        }
        let x = LEFT - 6.0;
        let right_aligned = "text-anchor=\"end\"";
        canvas.text(Point { x, y: TOP + 14.0 }, right_aligned, "start");
        for round in 1..=self.history.rounds {
            let y = layout.middle_of_gap(round) + 4.0;
            canvas.text(Point { x, y }, right_aligned, &format!("round {round}"));
        }
    }

    /// A labelled bracket in the left margin for each half of an all-reduce.
    fn draw_phases(&self, canvas: &mut Canvas, chunks: usize) {
        let phases = self.history.phases(chunks);
        let overlap = matches!(&phases[..], [a, b] if a.rounds.end() >= b.rounds.start());
        for (index, phase) in phases.iter().enumerate() {
            let x = if overlap {
                18.0 + 22.0 * index as f64
            } else {
                32.0
            };
            let top = self.layout.bottom_of(phase.rounds.start() - 1) + 3.0;
            let bottom = self.layout.bottom_of(*phase.rounds.end()) - 3.0;
            let bracket = format!("M{:.1} {top:.1}h-5V{bottom:.1}h5", x + 5.0);
            canvas.path(&bracket, "fill=\"none\" stroke=\"#222\"");
            let middle = Point {
                x: x - 6.0,
                y: (top + bottom) / 2.0,
            };
            let upright = format!(
                "{CENTRED} transform=\"rotate(-90 {:.1} {:.1})\"",
                middle.x, middle.y
            );
            canvas.text(middle, &upright, phase.name);
        }
    }

    fn draw_messages(&self, canvas: &mut Canvas) {
        for message in &self.history.messages {
            let indices = |cell: Moment| {
                let shown = self.cells[cell.rank][cell.round].iter().enumerate();
                let carried = shown.filter(|(_, chunk)| message.chunks.contains(chunk));
                Vec::from_iter(carried.map(|(index, _)| index))
            };
            let from = self.layout.below(message.from, &indices(message.from));
            let to = self.layout.above(message.to, &indices(message.to));
            let colour = match message.chunks[..] {
                [chunk] => self.colour_of(chunk),
                _ => GREY.into(),
            };
            canvas.arrow(&from, &to, &colour, self.reduces && message.is_complete);
        }
    }

    fn draw_cells(&self, canvas: &mut Canvas) {
        for (rank, column) in self.cells.iter().enumerate() {
            for (round, chunks) in column.iter().enumerate() {
                let cell = Moment { rank, round };
                let arrivals = self.history.arrivals(cell);
                // Boxes with thick outlines are drawn last, so that their neighbours do not cover those.
                let mut boxes = Vec::from_iter(chunks.iter().copied().enumerate());
                boxes.sort_by_key(|(_, chunk)| arrivals.contains(chunk));
                for (index, chunk) in boxes {
                    let look = self.look(cell, chunk, arrivals.contains(&chunk));
                    draw_box(canvas, self.layout.area(cell, index), &look);
                }
            }
        }
    }

    fn look(&self, cell: Moment, chunk: usize, has_just_arrived: bool) -> BoxStyle {
        let ranks = self.subject.ranks();
        let content = self.history.content(cell, chunk);
        let whole = if self.reduces { ranks } else { 1 };
        BoxStyle {
            colour: self.colour_of(chunk),
            label: match self.is_all_to_all() {
                true => format!("{}→{}", chunk / ranks, chunk % ranks),
                false => chunk.to_string(),
            },
            share: content.terms as f64 / whole as f64,
            is_in_output: content.is_in_output,
            has_just_arrived,
        }
    }

    /// Returns the height of the picture.
    fn draw_legend(&self, canvas: &mut Canvas) -> f64 {
        let (label, held, done) = match (self.is_all_to_all(), self.reduces) {
            (true, _) => (
                "0→1",
                "The part that goes from rank 0 to rank 1, at the rank that holds it now",
                "The part has reached the output of its destination",
            ),
            (false, true) => (
                "0",
                "Chunk 0, as full as the share of the ranks' inputs that it has been reduced from",
                "The chunk's result is in this rank's output",
            ),
            (false, false) => (
                "0",
                "The rank has chunk 0 to send or to pass on; an empty box is a chunk that it lacks",
                "The chunk is in this rank's output",
            ),
        };
        let sample = |is_in_output, has_just_arrived| BoxStyle {
            colour: colour(usize::from(self.is_all_to_all())),
            label: label.into(),
            share: if self.reduces { 0.5 } else { 1.0 },
            is_in_output,
            has_just_arrived,
        };
        let boxes = [
            (sample(false, false), held),
            (sample(true, false), done),
            (
                sample(false, true),
                "A thick outline marks what the rank received in this round",
            ),
        ];
        let mut y = self.bottom() + 12.0;
        for (look, meaning) in boxes {
            let area = self.layout.area(Moment { rank: 0, round: 0 }, 0);
            let x = 30.0 - area.width / 2.0;
            draw_box(canvas, Rectangle { x, y, ..area }, &look);
            y = end_legend_row(canvas, y, meaning);
        }

        let messages = &self.history.messages;
        let any_result = self.reduces && messages.iter().any(|it| it.is_complete);
        let plain = match self.reduces {
            true => "A message with an input or a partial result",
            false => "A message",
        };
        let mut arrows = Vec::new();
        let any_single = messages.iter().any(|it| it.chunks.len() == 1);
        let usual = if any_single {
            sample(false, false).colour
        } else {
            GREY.into()
        };
        arrows.extend((any_single || self.reduces).then(|| (usual.clone(), false, plain)));
        arrows.extend(any_result.then_some((usual, true, "A message with a finished result")));
        if messages.iter().any(|it| it.chunks.len() > 1) {
            arrows.push((
                GREY.into(),
                false,
                "A grey arrow is one message that carries several chunks",
            ));
        }
        for (colour, is_dashed, meaning) in arrows {
            let tip = Point {
                x: 30.0,
                y: y + 21.0,
            };
            canvas.arrow(&[Point { x: 30.0, y }], &[tip], &colour, is_dashed);
            y = end_legend_row(canvas, y, meaning);
        }
        y + 6.0
    }
}

/// Writes what the symbol at height `y` means, and returns the height of the next row.
fn end_legend_row(canvas: &mut Canvas, y: f64, meaning: &str) -> f64 {
    let baseline = y + 14.0;
    canvas.text(
        Point {
            x: 54.0,
            y: baseline,
        },
        "",
        meaning,
    );
    y + 26.0
}

fn draw_box(canvas: &mut Canvas, area: Rectangle, look: &BoxStyle) {
    let colour = &look.colour;
    let outline = match look.has_just_arrived {
        true => "stroke=\"#000\" stroke-width=\"2\"",
        false => "stroke=\"#999\"",
    };
    let fill = if look.is_in_output { colour } else { "#fff" };
    canvas.rectangle(area, &format!("fill=\"{fill}\" {outline}"));
    if !look.is_in_output && look.share > 0.0 {
        let height = area.height * look.share.min(1.0);
        let y = area.y + area.height - height;
        let tint = format!("fill=\"{colour}\" fill-opacity=\"0.4\"");
        canvas.rectangle(Rectangle { y, height, ..area }, &tint);
    }
    let ink = match (look.is_in_output, look.share > 0.0) {
        (true, _) => "fill=\"#fff\" font-weight=\"bold\"",
        (false, true) => "fill=\"#222\"",
        (false, false) => "fill=\"#aaa\"",
    };
    let x = area.x + area.width / 2.0;
    let mut write = |below_top: f64, size: usize, words: &str| {
        let y = area.y + below_top;
        canvas.text(
            Point { x, y },
            &format!("{CENTRED} font-size=\"{size}\" {ink}"),
            words,
        );
    };
    match look.label.split_once('→') {
        // A narrow box has the source above the destination.
        Some((source, destination)) if area.width < 30.0 => {
            write(9.0, 9, source);
            write(18.0, 9, destination);
        }
        _ => write(14.0, if area.width < 20.0 { 10 } else { 11 }, &look.label),
    }
}
