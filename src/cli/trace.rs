//! `ringfold trace`: merges the ranks' timelines into one, and marks who came late.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Failure, Result, duration, print};
use crate::timeline::{MEETING, SUFFIX};

/// A rank is late if it comes this many microseconds after the one before it.
const LATE: f64 = 100.0;

#[derive(clap::Args)]
pub struct Options {
    /// What RINGFOLD_TRACE named, with the files of all hosts in it
    directory: PathBuf,
}

pub fn main(Options { directory }: &Options) -> Result<u8> {
    let reading = format!("read {}", directory.display());
    let mut communicators = BTreeMap::<String, Vec<Rank>>::new();
    for entry in std::fs::read_dir(directory).map_err(Failure::doing(&reading))? {
        let path = entry.map_err(Failure::doing(&reading))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some((communicator, rank)) = name
            .strip_suffix(SUFFIX)
            .and_then(|it| it.split_once("-rank-"))
        else {
            continue;
        };
        let Ok(rank) = rank.parse() else { continue };
        let rank =
            Rank::read(&path, rank).map_err(Failure::doing(&format!("read {}", path.display())))?;
        communicators
            .entry(communicator.to_owned())
            .or_default()
            .push(rank);
    }
    if communicators.is_empty() {
        return Err(Failure::new(format!(
            "{} holds no timeline; run the job with RINGFOLD_TRACE set to it",
            directory.display()
        )));
    }

    let mut report = String::new();
    for (name, ranks) in &mut communicators {
        ranks.sort_by_key(|rank| rank.rank);
        align_clocks(ranks);
        find_delays(ranks);
        report += &format!("communicator {name}\n{}\n", summary(ranks));
    }
    let merged = directory.join("merged.json");
    let ranks = Vec::from_iter(communicators.into_values().flatten());
    merge(&ranks, &merged).map_err(Failure::doing(&format!("write {}", merged.display())))?;
    print(&format!("{report}Open {} in Perfetto.\n", merged.display()))?;
    Ok(0)
}

/// What one rank's file says. Times are in microseconds.
#[derive(Default)]
struct Rank {
    path: PathBuf,
    rank: usize,
    /// The event that names its track.
    track: Value,
    calls: usize,
    first: Option<f64>,
    /// When it began and ended each collective that needs all ranks, by sequence number.
    meetings: BTreeMap<u64, Meeting>,
    /// The collectives that it never left.
    open: Vec<Value>,
    /// How far its host's clock is ahead of the first rank's.
    skew: f64,
    /// Where all other ranks waited for it: the sequence number, from when, and until when.
    delays: Vec<(u64, f64, f64)>,
}

struct Meeting {
    /// When it left its previous collective.
    free: f64,
    begin: f64,
    end: Option<f64>,
}

impl Rank {
    fn read(path: &Path, rank: usize) -> io::Result<Self> {
        let (mut this, mut free) = (
            Self {
                path: path.into(),
                rank,
                ..Self::default()
            },
            f64::MIN,
        );
        for_each_event(path, |event| {
            let time = event["ts"].as_f64();
            this.first = this.first.or(time);
            this.calls += usize::from(event["ph"] == "B" || event["ph"] == "b");
            match (event["ph"].as_str(), time) {
                (Some("M"), _) if event["name"] == "thread_name" => this.track = event,
                (Some("B"), Some(begin)) => {
                    // A group's later collectives begin with its first, which speaks for them.
                    if let Some(sequence) = meeting(&event).filter(|_| this.open.is_empty()) {
                        this.meetings.insert(
                            sequence,
                            Meeting {
                                free,
                                begin,
                                end: None,
                            },
                        );
                    }
                    this.open.push(event);
                }
                (Some("E"), Some(end)) => {
                    let sequence = this.open.pop().as_ref().and_then(meeting);
                    sequence
                        .and_then(|it| this.meetings.get_mut(&it))
                        .into_iter()
                        .for_each(|it| it.end = Some(end));
                    free = end;
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(this)
    }

    fn host(&self) -> String {
        self.track["args"]["host"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }
}

fn meeting(event: &Value) -> Option<u64> {
    event["args"]["sequence"]
        .as_u64()
        .filter(|_| event["cat"] == MEETING)
}

/// A last line that is cut short, as by a full disk, is left out.
fn for_each_event(path: &Path, mut visit: impl FnMut(Value) -> io::Result<()>) -> io::Result<()> {
    let mut lines = BufReader::new(File::open(path)?)
        .lines()
        .enumerate()
        .peekable();
    while let Some((index, line)) = lines.next() {
        match serde_json::from_str::<Value>(line?.trim_start_matches(['[', ','])) {
            Ok(event) if event.is_object() => visit(event)?,
            _ if lines.peek().is_none() && index > 0 => {}
            _ => {
                return Err(io::Error::other(format!(
                    "line {} is not an event",
                    index + 1
                )));
            }
        }
    }
    Ok(())
}

/// Hosts' clocks differ, but ranks leave a meeting at nearly the same moment.
fn align_clocks(ranks: &mut [Rank]) {
    let mut skews = HashMap::from([(ranks[0].host(), 0.0)]);
    for at in 0..ranks.len() {
        ranks[at].skew = *skews.entry(ranks[at].host()).or_insert_with(|| {
            let lead = |(sequence, ours): (&u64, &Meeting)| {
                Some(ours.end? - ranks[0].meetings.get(sequence)?.end?)
            };
            let mut leads = Vec::from_iter(ranks[at].meetings.iter().filter_map(lead));
            leads.sort_by(f64::total_cmp);
            leads.get(leads.len() / 2).copied().unwrap_or(0.0)
        });
    }
}

fn find_delays(ranks: &mut [Rank]) {
    for sequence in Vec::from_iter(ranks[0].meetings.keys().copied()) {
        let arrival = |(at, rank): (usize, &Rank)| {
            Some((rank.meetings.get(&sequence)?.begin - rank.skew, at))
        };
        let Some(mut arrivals) = ranks
            .iter()
            .enumerate()
            .map(arrival)
            .collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
        if let [.., (others, _), (until, last)] = arrivals[..] {
            let last = &mut ranks[last];
            let from = others.max(last.meetings[&sequence].free - last.skew);
            last.delays
                .extend((until - from >= LATE).then_some((sequence, from, until)));
        }
    }
}

fn summary(ranks: &[Rank]) -> String {
    let mut text = format!(
        "{:>6}{:>10}{:>12}{:>20}\n",
        "rank", "calls", "came late", "held the others up"
    );
    let total = |rank: &Rank| {
        rank.delays
            .iter()
            .fold(0.0, |sum, (_, from, until)| sum + (until - from) * 1e-6)
    };
    let all: f64 = ranks.iter().map(total).sum();
    for rank in ranks {
        let mark = if total(rank) > all * 0.75 {
            "  ← the late one"
        } else {
            ""
        };
        let (calls, late, held) = (rank.calls, rank.delays.len(), duration(total(rank)));
        text += &format!("{:>6}{calls:>10}{late:>12}{held:>20}{mark}\n", rank.rank);
    }
    for (rank, call) in ranks
        .iter()
        .filter_map(|rank| Some((rank.rank, &rank.open.first()?["args"])))
    {
        let what = call["call"].as_str().unwrap_or_default();
        text += &format!(
            "rank {rank} has not returned from #{}, {what}\n",
            call["sequence"]
        );
    }
    text
}

/// Writes all events, with times from the first of them, and a slice for each delay.
fn merge(ranks: &[Rank], path: &Path) -> io::Result<()> {
    let origin = ranks
        .iter()
        .filter_map(|rank| Some(rank.first? - rank.skew))
        .fold(f64::MAX, f64::min);
    let (mut file, mut separator) = (BufWriter::new(File::create(path)?), "");
    file.write_all(b"[")?;
    let mut write =
        |event: Value| writeln!(file, "{}{event}", std::mem::replace(&mut separator, ","));
    for rank in ranks {
        let mut delays = rank.delays.iter().peekable();
        for_each_event(&rank.path, |mut event| {
            if let Some((sequence, from, until)) =
                delays.next_if(|delay| Some(delay.0) == meeting(&event))
            {
                let (pid, tid, args) = (
                    &event["pid"],
                    &event["tid"],
                    json!({ "sequence": sequence }),
                );
                write(
                    json!({ "ph": "B", "cat": "late", "name": "LATE", "ts": from - origin, "pid": pid, "tid": tid, "args": args }),
                )?;
                write(json!({ "ph": "E", "ts": until - origin, "pid": pid, "tid": tid }))?;
            }
            if let Some(time) = event["ts"].as_f64() {
                event["ts"] = json!(time - rank.skew - origin);
            }
            write(event)
        })?;
    }
    file.write_all(b"]\n")?;
    file.flush()
}
