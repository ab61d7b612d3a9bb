//! `ringfold trace`: merges the ranks' timelines into one, and marks who came late.

mod lateness;
mod read;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ringfold::raw::timeline::FILE_SUFFIX;
use ringfold::study::units::duration;
use serde_json::{Value, json};

use lateness::Rank;
use read::{RankFile, for_each_event, sequence_if_all_needed};

use super::failure::{Failure, Result};
use super::output::{print, printable};

#[derive(clap::Args)]
pub struct Options {
    /// What RINGFOLD_TRACE named, with the files of all hosts in it
    directory: PathBuf,
}

pub fn main(Options { directory }: &Options) -> Result<u8> {
    let mut report = String::new();
    let mut all_ranks = Vec::new();
    for (communicator, files) in read_directory(directory)? {
        let ranks = lateness::analyse(files);
        report += &format!(
            "communicator {}\n{}\n",
            printable(&communicator),
            summary(&ranks)
        );
        all_ranks.extend(ranks);
    }
    if all_ranks.is_empty() {
        return Err(Failure::new(format!(
            "{} holds no timeline; run the job with RINGFOLD_TRACE set to it",
            directory.display()
        )));
    }
    let merged = directory.join("merged.json");
    merge(&all_ranks, &merged).map_err(Failure::doing(&format!("write {}", merged.display())))?;
    print(&format!("{report}Open {} in Perfetto.\n", merged.display()))?;
    Ok(0)
}

/// The files of each communicator.
fn read_directory(directory: &Path) -> Result<BTreeMap<String, Vec<RankFile>>> {
    let reading = |path: &Path| format!("read {}", path.display());
    let mut communicators = BTreeMap::<String, Vec<RankFile>>::new();
    for entry in std::fs::read_dir(directory).map_err(Failure::doing(&reading(directory)))? {
        let path = entry.map_err(Failure::doing(&reading(directory)))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(FILE_SUFFIX);
        if let Some((communicator, rank)) = stem.and_then(|stem| stem.split_once("-rank-"))
            && let Ok(rank) = rank.parse()
        {
            let file = RankFile::read(&path, rank).map_err(Failure::doing(&reading(&path)))?;
            communicators
                .entry(communicator.into())
                .or_default()
                .push(file);
        }
    }
    Ok(communicators)
}

fn summary(ranks: &[Rank]) -> String {
    let mut text = format!(
        "{:>6}{:>10}{:>12}{:>20}\n",
        "rank", "calls", "came late", "held the others up"
    );
    let all: f64 = ranks.iter().map(Rank::seconds_late).sum();
    for rank in ranks {
        let seconds = rank.seconds_late();
        let mark = if seconds > all * 0.75 {
            "  ← the late one"
        } else {
            ""
        };
        text += &format!(
            "{:>6}{:>10}{:>12}{:>20}{mark}\n",
            rank.file.rank,
            rank.file.calls,
            rank.delays.len(),
            duration(seconds)
        );
    }
    for Rank { file, .. } in ranks {
        if let Some(event) = file.unfinished.first() {
            let call = printable(event["args"]["call"].as_str().unwrap_or_default());
            let sequence = &event["args"]["sequence"];
            text += &format!(
                "rank {} has not returned from #{sequence}, {call}\n",
                file.rank
            );
        }
    }
    text
}

/// Writes all events, with times from the first of them, and a slice for each delay.
fn merge(ranks: &[Rank], path: &Path) -> io::Result<()> {
    let starts = ranks
        .iter()
        .filter_map(|rank| Some(rank.file.start? - rank.clock_offset));
    let origin = starts.fold(f64::MAX, f64::min);
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(b"[")?;
    let mut separator = "";
    let mut write = |event: Value| {
        let written = writeln!(file, "{separator}{event}");
        separator = ",";
        written
    };
    for rank in ranks {
        let mut delays = rank.delays.iter().peekable();
        for_each_event(&rank.file.path, |mut event| {
            let sequence = sequence_if_all_needed(&event);
            if let Some(delay) = delays.next_if(|delay| Some(delay.sequence) == sequence) {
                write(json!({
                    "ph": "B", "cat": "late", "name": "LATE", "ts": delay.from - origin,
                    "pid": event["pid"], "tid": event["tid"], "args": { "sequence": sequence },
                }))?;
                write(json!({
                    "ph": "E", "ts": delay.until - origin, "pid": event["pid"], "tid": event["tid"],
                }))?;
            }
            if let Some(time) = event["ts"].as_f64() {
                event["ts"] = json!(time - rank.clock_offset - origin);
            }
            write(event)
        })?;
    }
    file.write_all(b"]\n")?;
    file.flush()
}
