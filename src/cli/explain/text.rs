//! The parts of what `ringfold explain` prints.

use super::plan_of;
use crate::cli::units::{counted, duration, size};
use crate::config::MAX_RANKS;
use crate::plan::Selection;
use crate::plan::cost::{self, Cost, Load};
use crate::plan::{Order, Step, check};
use crate::{Algorithm, Collective, Memory, Scenario};

/// The most ranks that the checker is run on. Its time and memory grow with their square, or faster.
const MOST_CHECKED: usize = 128;
/// The most ranks whose steps are all listed.
const MOST_LISTED: usize = 8;
/// Where lists and lines are cut short.
const LINES: usize = 16;
const COLUMNS: usize = 100;

pub fn heading(scenario: &Scenario, selection: &Selection) -> String {
    let Scenario {
        collective,
        topology,
        format,
        ..
    } = scenario;
    let mut call = collective.name().replace('_', "-");
    if *collective != Collective::Barrier {
        call += &format!(" of {} of {format}", size(scenario.bytes));
    }
    if collective.reduces() {
        call += &format!(", {}", scenario.reduction.operator());
    }
    if collective.is_rooted() {
        call += &format!(", root {}", scenario.root);
    }
    let (ranks, hosts) = (
        counted(topology.size(), "rank"),
        counted(topology.hosts().len(), "host"),
    );
    let gpus = if scenario.memory == Memory::Device {
        ", on GPUs"
    } else {
        ""
    };
    let mut text = format!(
        "{call}: {ranks} on {hosts}{gpus}\n{selection}, because {}\n",
        selection.reason()
    );
    if topology.size() > MAX_RANKS {
        text += &format!(
            "(only the model has so many ranks: a communicator has {MAX_RANKS} at most)\n"
        );
    }
    text
}

/// The steps of the `only` rank, or of all ranks if they are few, or else the first of the root's.
pub fn steps(scenario: &Scenario, selection: &Selection, only: Option<usize>) -> String {
    let ranks = scenario.topology.size();
    if ranks <= MOST_LISTED {
        let mut listings = Vec::from_iter((0..ranks).map(|rank| format!("rank {rank}\n")));
        cost::schedule(&selection.plans(), |rank, step, round| {
            listings[rank] += &format!("  after round {round:<2}  {step}\n");
        });
        return only.map_or_else(|| listings.concat(), |rank| listings[rank].clone());
    }
    let rank = only.unwrap_or(scenario.root);
    let plan = plan_of(selection, rank);
    let shown = if only.is_some() { usize::MAX } else { LINES };
    let line = |step: &Step| {
        format!(
            "  {}\n",
            if only.is_some() {
                step.to_string()
            } else {
                cut(&step.to_string())
            }
        )
    };
    let mut text =
        format!("rank {rank}\n") + &String::from_iter(plan.steps().iter().take(shown).map(line));
    if only.is_none() {
        text += &format!(
            "  ({} in all; --rank lists any rank's in full)\n",
            counted(plan.steps().len(), "step")
        );
    }
    text
}

pub fn figures(scenario: &Scenario, load: &Load, cost: &Cost) -> String {
    let mut sent = format!("{} from the busiest rank", size(cost.bytes));
    if scenario.topology.hosts().len() > 1 {
        sent += &format!(
            "; {} over the network from the busiest host",
            size(cost.network_bytes)
        );
    }
    let mut text = field(
        "rounds",
        &format!(
            "{}, with up to {} from a rank",
            cost.rounds,
            counted(cost.messages, "message")
        ),
    );
    text += &field("sent", &sent);
    if load.widths[1] != load.widths[2] {
        text += &field("", "partial folds count as f32, which they travel as");
    }
    if scenario.memory == Memory::Device {
        return text + &field("time", "not predicted: the model is of host memory");
    }
    let basis = if cost.sampled {
        " from a sample of the ranks"
    } else {
        ""
    };
    text + &field(
        "tiles",
        &format!("{} in a chunk, and the steps run for each", load.tiles),
    ) + &field(
        "time",
        &format!("{}, predicted{basis}", duration(cost.seconds)),
    )
}

/// The order of summation and what the checker says, and whether it has found no flaw.
pub fn verdict(scenario: &Scenario, selection: &Selection) -> (String, bool) {
    let Scenario {
        collective,
        root,
        topology,
        ..
    } = scenario;
    if topology.size() > MOST_CHECKED {
        return (
            field(
                "checker",
                &format!("not run on more than {MOST_CHECKED} ranks"),
            ),
            true,
        );
    }
    match check(*collective, *root, topology, selection.plans()) {
        Ok(proof) => {
            let order = if collective.reduces() {
                order(proof.order())
            } else {
                String::new()
            };
            let proved = "proved: the right result on every rank, in place too, and no deadlock";
            (order + &field("checker", proved), true)
        }
        Err(flaw) => (field("checker", &format!("FLAW: {flaw}")), false),
    }
}

fn order(order: &Order) -> String {
    let kind = match order {
        Order { flat: true, .. } => "in halves, as by default",
        Order {
            hosts_first: true, ..
        } => "in halves, each host first",
        _ => "its own, so floats may round otherwise than by default",
    };
    let sums = match order.chunks.as_slice() {
        [first, rest @ ..] if rest.iter().all(|sum| sum == first) => vec![first.clone()],
        sums => Vec::from_iter(
            sums.iter()
                .enumerate()
                .map(|(chunk, sum)| format!("chunk {chunk}: {sum}")),
        ),
    };
    let more = (sums.len() > MOST_LISTED).then_some("…");
    let lines = sums
        .iter()
        .take(MOST_LISTED)
        .map(String::as_str)
        .chain(more);
    field("order", kind) + &String::from_iter(lines.map(|line| field("", &cut(line))))
}

/// Each algorithm, whether it is the chosen one, and its cost.
pub fn comparison(scenario: &Scenario, rows: &[(Algorithm, bool, Cost)]) -> String {
    let line = |mark: char, [name, rounds, messages, sent, network, time]: [&str; 6]| {
        format!("{mark} {name:<17}{rounds:>7}{messages:>10}{sent:>12}{network:>12}{time:>12}\n")
    };
    let mut text = line(
        ' ',
        [
            "algorithm",
            "rounds",
            "messages",
            "sent",
            "network",
            "predicted",
        ],
    );
    for (algorithm, is_chosen, cost) in rows {
        let time = if scenario.memory == Memory::Host {
            duration(cost.seconds)
        } else {
            "-".into()
        };
        let [rounds, messages] = [cost.rounds, cost.messages].map(|count| count.to_string());
        let [sent, network] = [cost.bytes, cost.network_bytes].map(size);
        text += &line(
            if *is_chosen { '*' } else { ' ' },
            [algorithm.name(), &rounds, &messages, &sent, &network, &time],
        );
    }
    text + "The selector (*) follows rules, not this model, and keeps one order of summation for all sizes.\n"
}

fn field(name: &str, value: &str) -> String {
    format!("{name:<9}{value}\n")
}

fn cut(line: &str) -> String {
    line.char_indices()
        .nth(COLUMNS)
        .map_or_else(|| line.to_owned(), |(end, _)| format!("{}…", &line[..end]))
}
