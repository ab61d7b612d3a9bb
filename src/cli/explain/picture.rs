//! Plans as SVG: a column for each rank, a row for each round, and a box for each chunk.
//!
//! A box is as full as the share of the ranks' terms that it holds, so a reduction can be watched growing.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use crate::cli::svg::{COLOURS, text};
use crate::plan::{Place, Plan, cost};
use crate::{Collective, Scenario};

const BOX: f64 = 20.0;
const ROW: f64 = 68.0;
const LEFT: f64 = 84.0;
const TOP: f64 = 92.0;
/// The least width of a picture, which its legend needs.
const NARROWEST: f64 = 620.0;

/// A chunk at a rank after a round.
#[derive(Clone, Copy)]
struct Spot {
    rank: usize,
    round: usize,
    chunk: usize,
}

/// What happens to one tile.
struct Story {
    /// For each rank and chunk, the terms that it holds from each round on.
    terms: Vec<BTreeMap<usize, BTreeMap<usize, usize>>>,
    /// From where to where, and whether it is complete.
    messages: Vec<(Spot, Spot, bool)>,
    rounds: usize,
}

impl Story {
    fn of(plans: &[Plan], whole: usize) -> Self {
        let mut story = Self {
            terms: vec![BTreeMap::new(); plans.len()],
            messages: Vec::new(),
            rounds: 0,
        };
        let mut queues = HashMap::<(usize, usize), VecDeque<(Spot, usize)>>::new();
        let mut stored = HashMap::<(usize, usize, Place), usize>::new();
        cost::schedule(plans, |rank, step, round| {
            for &chunk in step.chunks() {
                let here = Spot { rank, round, chunk };
                let history = story.terms[rank].entry(chunk).or_default();
                let mut terms = 0;
                for source in &step.sources {
                    terms += match source.place {
                        Place::Input => {
                            history.entry(0).or_insert(1);
                            1
                        }
                        Place::Peer(peer) => {
                            let sent = queues.get_mut(&(peer, rank)).and_then(VecDeque::pop_front);
                            let (there, terms) =
                                sent.expect("a message is sent before it is received");
                            story.messages.push((there, here, terms == whole));
                            terms
                        }
                        place => stored[&(rank, chunk, place)],
                    };
                }
                history
                    .entry(round)
                    .and_modify(|held| *held = terms.max(*held))
                    .or_insert(terms);
                for &sink in &step.sinks {
                    match sink {
                        Place::Peer(peer) => queues
                            .entry((rank, peer))
                            .or_default()
                            .push_back((here, terms)),
                        place => _ = stored.insert((rank, chunk, place), terms),
                    }
                }
                story.rounds = story.rounds.max(round);
            }
        });
        story
    }

    fn terms(&self, Spot { rank, round, chunk }: Spot) -> usize {
        let history = self.terms[rank].get(&chunk);
        history
            .and_then(|history| history.range(..=round).map(|(_, &terms)| terms).max())
            .unwrap_or(0)
    }
}

pub fn draw(title: &str, scenario: &Scenario, plans: &[Plan]) -> String {
    let (ranks, chunks) = (plans.len(), plans[0].chunks());
    let folds = scenario.collective.reduces() || scenario.collective == Collective::Barrier;
    let whole = if folds { ranks } else { 1 };
    let story = Story::of(plans, whole);

    // All-to-all has a chunk for each pair. A rank shows only its own, in the colour of their destination.
    let shown = Vec::from_iter(
        story
            .terms
            .iter()
            .map(|touched| match chunks > ranks.max(2) {
                true => BTreeSet::from_iter(touched.keys().copied()),
                false => BTreeSet::from_iter(0..chunks),
            }),
    );
    let colour = |chunk: usize| COLOURS[chunk % ranks.max(2) % COLOURS.len()];
    let strip = shown[0].len() as f64 * BOX;
    let column = (strip + 36.0).max((NARROWEST - LEFT - 12.0) / ranks as f64);
    let middle = |rank: usize| LEFT + (rank as f64 + 0.5) * column;
    let corner = |Spot { rank, round, chunk }| {
        (
            middle(rank) - strip / 2.0 + shown[rank].range(..chunk).count() as f64 * BOX,
            TOP + round as f64 * ROW,
        )
    };
    let (width, bottom) = (
        LEFT + ranks as f64 * column + 12.0,
        TOP + story.rounds as f64 * ROW + BOX + 12.0,
    );

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} \
         {height:.0}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n",
        height = bottom + 48.0
    );
    svg += &text(12.0, 26.0, "font-size=\"16\" font-weight=\"bold\"", title);
    for (host, members) in scenario.topology.hosts().iter().enumerate() {
        let (x, across) = (
            middle(members[0]) - column / 2.0 + 4.0,
            members.len() as f64 * column - 8.0,
        );
        svg += &rectangle(x, 42.0, across, bottom - 42.0, "rx=\"6\" fill=\"#f3f4f6\"");
        svg += &text(x + 6.0, 58.0, "fill=\"#666\"", &format!("host {host}"));
    }
    for rank in 0..ranks {
        svg += &text(
            middle(rank),
            TOP - 10.0,
            "text-anchor=\"middle\"",
            &format!("rank {rank}"),
        );
    }
    for round in 1..=story.rounds {
        svg += &text(
            12.0,
            TOP + (round as f64 - 0.5) * ROW + 14.0,
            "",
            &format!("round {round}"),
        );
    }
    for &(from, to, is_complete) in &story.messages {
        let ((x0, y0), (x1, y1)) = (corner(from), corner(to));
        svg += &arrow(
            (x0 + BOX / 2.0, y0 + BOX),
            (x1 + BOX / 2.0, y1),
            colour(from.chunk),
            folds && is_complete,
        );
    }
    for (rank, chunks) in shown.iter().enumerate() {
        for spot in (0..=story.rounds)
            .flat_map(|round| chunks.iter().map(move |&chunk| Spot { rank, round, chunk }))
        {
            let ((x, y), full) = (corner(spot), BOX * story.terms(spot) as f64 / whole as f64);
            svg += &rectangle(x, y, BOX, BOX, "fill=\"#fff\"");
            svg += &rectangle(
                x,
                y + BOX - full,
                BOX,
                full,
                &format!("fill=\"{}\"", colour(spot.chunk)),
            );
            svg += &rectangle(x, y, BOX, BOX, "fill=\"none\" stroke=\"#555\"");
        }
    }
    let legend = match folds {
        true => [
            "A box is a chunk, as full as the share of the ranks' terms that have been folded into it.",
            "Solid arrows carry terms and partial folds; dashed ones carry results.",
        ],
        false => [
            "A box is a chunk, filled once the rank has it.",
            "An arrow is a message.",
        ],
    };
    for (line, words) in legend.into_iter().enumerate() {
        svg += &text(
            12.0,
            bottom + 20.0 + 17.0 * line as f64,
            "fill=\"#666\"",
            words,
        );
    }
    svg + "</svg>\n"
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, attributes: &str) -> String {
    format!(
        "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" {attributes}/>\n"
    )
}

/// It leaves downwards and arrives downwards, so that it keeps clear of the rows of boxes.
fn arrow((x0, y0): (f64, f64), (x1, y1): (f64, f64), colour: &str, is_dashed: bool) -> String {
    let (neck, dashes) = (
        y1 - 7.0,
        if is_dashed {
            " stroke-dasharray=\"5 3\""
        } else {
            ""
        },
    );
    let (leaving, arriving) = (y0 + 26.0, neck - 26.0);
    format!(
        "<path d=\"M{x0:.1} {y0:.1}C{x0:.1} {leaving:.1} {x1:.1} {arriving:.1} {x1:.1} {neck:.1}\" fill=\"none\" \
         stroke=\"{colour}\" stroke-width=\"1.6\"{dashes}/>\n\
         <path d=\"M{x1:.1} {y1:.1}l-4 -7h8z\" fill=\"{colour}\"/>\n"
    )
}
