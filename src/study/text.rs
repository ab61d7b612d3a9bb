//! The paragraphs of an explanation.

use super::subject::{Origin, Subject};
use super::units::{counted, duration, size};
use crate::control::MAX_RANKS;
use crate::plan::cost::{self, Cost};
use crate::plan::{Flaw, Form, Order, Proof};
use crate::types::call::{Collective, Memory};

/// The most ranks that the checker is run on. Its time and memory grow with their square, or faster.
pub const MOST_CHECKED: usize = 128;
/// The most ranks whose steps are all listed, and the most chunks whose sums are written out.
const MOST_LISTED: usize = 8;
/// Where lists and lines are cut short.
const LINES: usize = 16;
const COLUMNS: usize = 100;

/// The call, and why these plans run it.
pub fn heading(subject: &Subject) -> String {
    let scenario = &subject.scenario;
    let mut text = subject.collective();
    if scenario.collective != Collective::Barrier {
        text += &format!(" of {} of {}", size(scenario.bytes), scenario.format);
    }
    if scenario.collective.reduces() {
        text += &format!(", {}", scenario.reduction.operator());
    }
    if scenario.collective.is_rooted() {
        text += &format!(", root {}", scenario.root);
    }
    let hosts = counted(scenario.topology.hosts().len(), "host");
    text += &format!(": {} on {hosts}", counted(subject.ranks(), "rank"));
    if scenario.memory == Memory::Device {
        text += ", on GPUs";
    }
    text += &match subject.origin {
        Origin::BuiltIn(selection) => format!("\n{selection}, because {}\n", selection.reason()),
        Origin::Proved(_) => format!("\n{}, a plan of your own\n", subject.name),
    };
    if subject.ranks() > MAX_RANKS {
        text += &format!("This is only a model: a communicator has {MAX_RANKS} ranks at most.\n");
    }
    text
}

/// The steps of the `only` rank, or of all ranks if they are few, or else the first steps of the root.
pub fn steps(subject: &Subject, only: Option<usize>) -> String {
    let ranks = subject.ranks();
    let mut text = how_to_read_steps(subject);
    if ranks <= MOST_LISTED {
        let mut listings = Vec::from_iter((0..ranks).map(|rank| format!("rank {rank}\n")));
        cost::schedule(&subject.plans(), |rank, step, round| {
            let when = match round {
                0 => "at the start".into(),
                _ => format!("after round {round}"),
            };
            listings[rank] += &format!("  {when:<14}  {step}\n");
        });
        return text + &only.map_or_else(|| listings.concat(), |rank| listings[rank].clone());
    }
    let rank = only.unwrap_or(subject.scenario.root);
    let plan = subject.plan(rank);
    text += &format!("rank {rank}\n");
    if only.is_some() {
        text.extend(plan.steps().iter().map(|step| format!("  {step}\n")));
    } else {
        let first = plan.steps().iter().take(LINES);
        text.extend(first.map(|step| format!("  {}\n", shortened(&step.to_string()))));
        let count = counted(plan.steps().len(), "step");
        text += &format!("This rank has {count}. To see all steps of a rank, name it (--rank).\n");
    }
    text
}

fn how_to_read_steps(subject: &Subject) -> String {
    let collective = subject.scenario.collective;
    let ranks = subject.ranks();
    let chunks = match (collective, subject.plan(0).chunks()) {
        (Collective::Barrier, _) => "A barrier's messages are empty.".into(),
        (Collective::AllToAll, _) => {
            format!("Chunk s × {ranks} + d is the part that goes from rank s to rank d.")
        }
        (_, 1) => "The whole buffer is one chunk.".into(),
        (_, chunks) => format!("The buffer is cut into {chunks} chunks."),
    };
    let verb = match collective.reduces() || collective == Collective::Barrier {
        true => "reduces what is",
        false => "takes what is",
    };
    format!(
        "{chunks}\nEach step {verb} left of its arrow, and stores or sends it as shown on the right.\n\n"
    )
}

pub fn figures(subject: &Subject, cost: &Cost) -> String {
    let scenario = &subject.scenario;
    let load = subject.load();
    let messages = counted(cost.messages, "message");
    let mut text = field(
        "rounds",
        &format!("{}, in which a rank sends up to {messages}", cost.rounds),
    );
    let sent = format!("{} by the rank that sends most", size(cost.bytes));
    text += &field("sent", &sent);
    if scenario.topology.hosts().len() > 1 {
        let bytes = size(cost.network_bytes);
        text += &field(
            "",
            &format!("{bytes} over the network by the host that sends most"),
        );
    }
    if load.widths[Form::Partial as usize] != load.widths[Form::Complete as usize] {
        text += &field(
            "",
            "Any partial sums travel as f32, and are counted at that width.",
        );
    }
    if scenario.memory == Memory::Device {
        return text
            + &field(
                "time",
                "not predicted, as the cost model describes host memory",
            );
    }
    if scenario.collective != Collective::Barrier {
        let tiles = match load.tiles {
            0 | 1 => "A chunk fits in one message, so the steps run once.".into(),
            tiles => format!(
                "Each chunk is cut into {tiles} tiles, and the steps run once for each tile."
            ),
        };
        text += &field("tiles", &tiles);
    }
    let basis = match cost.sampled {
        true => " from a sample of the ranks",
        false => "",
    };
    let time = duration(cost.seconds);
    text + &field(
        "time",
        &format!("{time}, as the cost model predicts{basis}"),
    )
}

/// The order of summation, and what the checker says if it was run.
pub fn verdict(subject: &Subject, verdict: Option<Result<&Proof, &Flaw>>) -> String {
    let proof = match verdict {
        None => {
            return field(
                "checker",
                &format!("not run on more than {MOST_CHECKED} ranks"),
            );
        }
        Some(Err(flaw)) => return field("checker", &format!("FLAW: {flaw}")),
        Some(Ok(proof)) => proof,
    };
    let mut text = String::new();
    if subject.scenario.collective.reduces() {
        text += &order(proof.order());
    }
    let placement = match proof.works_in_place() {
        true => "in place and out of place",
        false => "out of place only",
    };
    text += &field(
        "checker",
        &format!("proved that every rank gets the right result, {placement}, with no deadlock"),
    );
    if proof.needs_exact_operator() {
        let limit = "The plans take only exact operators, such as sums of integers and maxima.";
        text += &field("", limit);
    }
    text
}

fn order(order: &Order) -> String {
    let kind = match order {
        Order { flat: true, .. } => {
            "The ranks' terms are added in pairs, which is the default order."
        }
        Order {
            hosts_first: true, ..
        } => "The terms are added in pairs within each host, and then the hosts' sums in pairs.",
        _ => "This is not the default order, so a sum of floats may round differently.",
    };
    let mut text = field("order", kind);
    match order.chunks.as_slice() {
        [first, rest @ ..] if rest.iter().all(|sum| sum == first) => {
            text += &field("", &shortened(first));
        }
        sums => {
            for (chunk, sum) in sums.iter().enumerate().take(MOST_LISTED) {
                text += &field("", &shortened(&format!("chunk {chunk}: {sum}")));
            }
            if sums.len() > MOST_LISTED {
                text += &field("", "…");
            }
        }
    }
    text
}

/// A row of the comparison.
pub struct Candidate {
    pub name: String,
    /// Whether these are the plans that are being explained.
    pub is_subject: bool,
    pub cost: Cost,
}

pub fn comparison(subject: &Subject, candidates: &[Candidate]) -> String {
    let line = |mark: char, [name, rounds, messages, sent, network, time]: [&str; 6]| {
        format!("{mark} {name:<17}{rounds:>7}{messages:>10}{sent:>12}{network:>12}{time:>12}\n")
    };
    let titles = [
        "algorithm",
        "rounds",
        "messages",
        "sent",
        "network",
        "predicted",
    ];
    let mut text = line(' ', titles);
    for candidate in candidates {
        let cost = &candidate.cost;
        let time = match subject.scenario.memory {
            Memory::Host => duration(cost.seconds),
            _ => "-".into(),
        };
        let [rounds, messages] = [cost.rounds, cost.messages].map(|count| count.to_string());
        let [sent, network] = [cost.bytes, cost.network_bytes].map(size);
        let mark = if candidate.is_subject { '*' } else { ' ' };
        text += &line(
            mark,
            [&candidate.name, &rounds, &messages, &sent, &network, &time],
        );
    }
    if matches!(subject.origin, Origin::BuiltIn(_)) {
        text += "The star marks Ringfold's choice. Fixed rules make it, not these predictions, so that a sum of \
                 floats\nhas the same bits at every size.\n";
    }
    text
}

fn field(name: &str, value: &str) -> String {
    format!("{name:<9}{value}\n")
}

fn shortened(line: &str) -> String {
    match line.char_indices().nth(COLUMNS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.to_owned(),
    }
}
