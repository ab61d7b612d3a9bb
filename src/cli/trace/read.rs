//! Reads one rank's timeline. Times are in microseconds, on the clock of that rank's host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use ringfold::raw::timeline::ALL_RANKS_NEEDED;
use serde_json::Value;

#[derive(Default)]
pub struct RankFile {
    pub path: PathBuf,
    pub rank: usize,
    pub host: String,
    pub calls: usize,
    /// The time of its first call.
    pub start: Option<f64>,
    /// The collectives that no rank can finish before all have begun them, by sequence number.
    pub collectives: BTreeMap<u64, Collective>,
    /// The first events of the collectives that the rank never left.
    pub unfinished: Vec<Value>,
}

pub struct Collective {
    /// When the rank left its previous collective.
    pub previous_end: f64,
    pub begin: f64,
    pub end: Option<f64>,
}

impl RankFile {
    pub fn read(path: &Path, rank: usize) -> io::Result<Self> {
        let mut file = Self {
            path: path.into(),
            rank,
            ..Self::default()
        };
        let mut previous_end = f64::MIN;
        for_each_event(path, |event| {
            let time = event["ts"].as_f64();
            file.start = file.start.or(time);
            file.calls += usize::from(event["ph"] == "B" || event["ph"] == "b");
            match (event["ph"].as_str(), time) {
                (Some("M"), _) if event["name"] == "thread_name" => {
                    file.host = event["args"]["host"].as_str().unwrap_or_default().into();
                }
                (Some("B"), Some(begin)) => {
                    // The collectives of a group begin together, so only the first counts.
                    if let Some(sequence) = sequence_if_all_needed(&event)
                        && file.unfinished.is_empty()
                    {
                        let collective = Collective {
                            previous_end,
                            begin,
                            end: None,
                        };
                        file.collectives.insert(sequence, collective);
                    }
                    file.unfinished.push(event);
                }
                (Some("E"), Some(end)) => {
                    let sequence = file
                        .unfinished
                        .pop()
                        .as_ref()
                        .and_then(sequence_if_all_needed);
                    if let Some(collective) = sequence.and_then(|it| file.collectives.get_mut(&it))
                    {
                        collective.end = Some(end);
                    }
                    previous_end = end;
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(file)
    }
}

/// The sequence number, if the event begins a collective that needs all ranks.
pub fn sequence_if_all_needed(event: &Value) -> Option<u64> {
    let sequence = event["args"]["sequence"].as_u64();
    sequence.filter(|_| event["cat"] == ALL_RANKS_NEEDED)
}

/// A last line that is cut short, as by a full disk, is left out.
pub fn for_each_event(
    path: &Path,
    mut on_event: impl FnMut(Value) -> io::Result<()>,
) -> io::Result<()> {
    let mut lines = (1..)
        .zip(BufReader::new(File::open(path)?).split(b'\n'))
        .peekable();
    while let Some((number, line)) = lines.next() {
        let line = line?;
        let text = String::from_utf8_lossy(&line);
        match serde_json::from_str::<Value>(text.trim_start_matches(['[', ','])) {
            Ok(event) if event.is_object() => on_event(event)?,
            _ if lines.peek().is_none() && number > 1 => {}
            _ => return Err(io::Error::other(format!("line {number} is not an event"))),
        }
    }
    Ok(())
}
