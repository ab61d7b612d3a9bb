//! One figure.

use serde::{Deserialize, Serialize};

use crate::cli::bench::calls::case::Case;

/// What one library made of one call. Reports of version 0.1 lack the fields that have defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// Such as `all_reduce` or `all_gather_uneven`.
    pub collective: String,
    /// The size of the larger buffer.
    pub bytes: usize,
    /// The elements in the buffer or, where it has a part for each rank, in the mean part.
    pub count: usize,
    /// The type of the elements.
    #[serde(rename = "type")]
    pub element_type: String,
    /// The operator, if the collective reduces.
    pub operator: Option<String>,
    /// The root, if the collective has one.
    pub root: Option<usize>,
    /// Whether the input and the output were one buffer.
    pub in_place: bool,
    /// The column: `ringfold` for its own choice, a forced algorithm, the name of some plans, or `nccl`.
    pub library: String,
    /// The algorithm that ran. Another library does not tell.
    #[serde(default)]
    pub algorithm: Option<String>,
    /// The kinds of link that carried the data, joined by `+`. Another library does not tell.
    #[serde(default)]
    pub link: Option<String>,
    /// The iterations in each batch.
    pub iterations: usize,
    /// The median of `batches_us`.
    pub time_us: f64,
    /// The microseconds of one call, for each batch in the order in which they ran.
    #[serde(default)]
    pub batches_us: Vec<f64>,
    /// The range of the batches without their slowest fifth, as a share of the median.
    #[serde(default)]
    pub spread: Option<f64>,
    /// nccl-tests' algorithm bandwidth, in 10⁹ bytes a second.
    pub algbw_gbps: f64,
    /// nccl-tests' bus bandwidth.
    pub busbw_gbps: f64,
    /// The other library's time over this one.
    pub ratio: Option<f64>,
    /// Whether the spread swamps the difference from the other library, or else from the first column.
    #[serde(default)]
    pub noisy: bool,
    /// The wrong elements on all ranks, if any were checked.
    pub wrong: Option<u64>,
}

impl Record {
    /// A record with no measurements yet.
    pub(in crate::cli::bench) fn of(case: &Case, in_place: bool, library: &str) -> Self {
        Self {
            collective: case.pattern.to_string(),
            bytes: case.bytes(),
            count: case.count,
            element_type: case.format.to_string(),
            operator: case.operator.map(|operator| operator.to_string()),
            root: case.root,
            in_place,
            library: library.into(),
            ..Self::default()
        }
    }

    pub(super) fn is_barrier(&self) -> bool {
        self.collective == ringfold::Collective::Barrier.name()
    }

    /// What the call has besides its size, such as `reduce f32 sum root 0`.
    pub(super) fn series(&self) -> String {
        let mut words = vec![self.collective.clone()];
        words.extend((!self.is_barrier()).then(|| self.element_type.clone()));
        words.extend(self.operator.clone());
        words.extend(self.root.map(|root| format!("root {root}")));
        words.join(" ")
    }
}

/// Cuts records into the table's rows, each of which has all figures of one call.
pub fn rows(mut records: &[Record]) -> Vec<&[Record]> {
    let mut rows = Vec::new();
    while let Some(first) = records.first() {
        // With `-N` the same call can come twice in a row. Then a library and placement come again.
        let starts_a_row = |&index: &usize| {
            let record = &records[index];
            let is_same_cell =
                |it: &Record| it.library == record.library && it.in_place == record.in_place;
            record.bytes != first.bytes
                || record.series() != first.series()
                || records[..index].iter().any(is_same_cell)
        };
        let len = (1..records.len())
            .find(starts_a_row)
            .unwrap_or(records.len());
        rows.push(&records[..len]);
        records = &records[len..];
    }
    rows
}

/// The libraries that have a figure among these, in order of appearance.
pub fn libraries(records: &[Record]) -> Vec<&str> {
    distinct(records.iter().map(|record| record.library.as_str()))
}

pub fn distinct<'a>(words: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut distinct = Vec::new();
    for word in words {
        if !distinct.contains(&word) {
            distinct.push(word);
        }
    }
    distinct
}
