//! One row of the table: a call, what each rank puts in and must get out, and nccl-tests' formulas for it.

use std::fmt;

use super::options::{Choice, Options, all_operators, all_types};
use crate::Collective::{self, *};
use crate::Operator;
use crate::cli::{Failure, Result};
use crate::raw::Format;

/// A collective, with even parts or uneven ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub collective: Collective,
    pub uneven: bool,
}

impl Pattern {
    pub fn all() -> Vec<Self> {
        let with = |uneven| {
            Collective::ALL
                .iter()
                .filter(|collective| !collective.is_scan())
                .map(move |&collective| Self { collective, uneven })
        };
        with(false)
            .chain(with(true).filter(|pattern| pattern.has_parts()))
            .collect()
    }

    /// Whether a buffer has a part for each rank.
    fn has_parts(self) -> bool {
        matches!(
            self.collective,
            ReduceScatter | AllGather | AllToAll | Gather | Scatter
        )
    }

    pub fn works_in_place(self) -> bool {
        !matches!(
            (self.collective, self.uneven),
            (Barrier | SendReceive, _) | (AllToAll, true)
        )
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.collective,
            if self.uneven { "_uneven" } else { "" }
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub pattern: Pattern,
    pub format: Format,
    pub operator: Option<Operator>,
    pub root: Option<usize>,
    pub ranks: usize,
    /// Elements in the buffer or, where it has a part for each rank, in the mean part.
    pub count: usize,
}

/// Consecutive elements of one rank's input, or of the reduction of all inputs.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// `None` for the reduction.
    pub rank: Option<usize>,
    pub start: usize,
    pub len: usize,
}

/// One rank's side of a case, in elements.
pub struct Role {
    pub rank: usize,
    pub input_len: usize,
    /// What the output must hold.
    pub output: Vec<Span>,
    pub output_len: usize,
    /// Where the input and the output start within one buffer, in place.
    pub in_place: (usize, usize),
    /// The lengths of the parts; in an all-to-all, of those sent.
    pub parts: Vec<usize>,
    /// In an all-to-all, the lengths of the parts received.
    pub received: Vec<usize>,
}

impl Case {
    /// The rows that the options ask for, in order.
    pub fn list(options: &Options, ranks: usize) -> Result<Vec<Self>> {
        let (sizes, roots) = (options.sizes()?, Choice::expand(&[options.root], 0..ranks));
        if let Some(root) = roots.iter().find(|&&root| root >= ranks) {
            return Err(Failure::usage(format!(
                "-r: there is no rank {root} among {ranks} ranks"
            )));
        }
        let formats = Vec::from_iter(
            Choice::expand(&options.types, all_types())
                .into_iter()
                .filter_map(Format::of),
        );
        let operators = Choice::expand(&options.operators, all_operators());
        let mut cases = Vec::new();
        for pattern in Choice::expand(&options.collectives, Pattern::all()) {
            let collective = pattern.collective;
            let mut series = Vec::new();
            for &format in if collective == Barrier {
                &formats[..1]
            } else {
                &formats
            } {
                for operator in each_if(collective.reduces(), &operators) {
                    let roots = each_if(collective.is_rooted(), &roots).into_iter();
                    series.extend(roots.map(|root| Self {
                        pattern,
                        format,
                        operator,
                        root,
                        ranks,
                        count: 0,
                    }));
                }
            }
            // `-d all -o all` means the pairs that exist. If none does, the first says why.
            if !series.iter().any(|case| case.check().is_ok()) {
                series[0]
                    .check()
                    .map_err(|error| Failure::usage(error.to_string()))?;
            }
            series.retain(|case| case.check().is_ok());
            if cases.len() + series.len() * sizes.len() > 1_000_000 {
                return Err(Failure::usage("that is over a million rows; ask for fewer"));
            }
            let before = cases.len();
            cases.extend(
                series
                    .iter()
                    .flat_map(|case| sizes.iter().filter_map(|&bytes| case.sized(bytes))),
            );
            if cases.len() == before {
                return Err(Failure::usage(format!(
                    "every size is too small for {pattern} on {ranks} ranks; raise -e"
                )));
            }
        }
        cases.dedup();
        Ok(cases)
    }

    fn check(&self) -> crate::Result<()> {
        super::data::reduction(self, 0)?.map_or(Ok(()), |reduction| reduction.check(self.format))
    }

    /// The same call with about this many bytes; `None` if they round down to nothing.
    fn sized(self, bytes: usize) -> Option<Self> {
        if self.pattern.collective == Barrier {
            return Some(self);
        }
        let part = if self.pattern.has_parts() {
            bytes / self.ranks / 16 * 16
        } else {
            bytes
        };
        Some(Self {
            count: part / self.format.size(),
            ..self
        })
        .filter(|case| case.count > 0 || bytes == 0)
    }

    /// Whether the two differ at most in size.
    pub fn is_like(&self, other: &Self) -> bool {
        *self
            == Self {
                count: self.count,
                ..*other
            }
    }

    /// The size of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.count
            * self.format.size()
            * if self.pattern.has_parts() {
                self.ranks
            } else {
                1
            }
    }

    /// `algbw` and `busbw`, in GB/s.
    pub fn bandwidths(&self, seconds: f64) -> (f64, f64) {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        let factor = match self.pattern.collective {
            AllReduce => 2.0 * others,
            _ if self.pattern.has_parts() => others,
            _ => 1.0,
        };
        let bandwidth = self.bytes() as f64 / seconds / 1e9;
        (bandwidth, bandwidth * factor)
    }

    pub fn next(&self, rank: usize) -> usize {
        (rank + 1) % self.ranks
    }

    pub fn previous(&self, rank: usize) -> usize {
        (rank + self.ranks - 1) % self.ranks
    }

    /// Uneven parts are half and one and a half times the mean, by turns.
    fn part(&self, index: usize) -> usize {
        match (self.pattern.uneven, index % 2) {
            (true, 0) if index + 1 < self.ranks => self.count - self.count / 2,
            (true, 1) => self.count + self.count / 2,
            _ => self.count,
        }
    }

    pub fn role(&self, rank: usize) -> Role {
        let (count, ranks, total) = (self.count, self.ranks, self.count * self.ranks);
        let is_root = self.root.is_none_or(|root| root == rank);
        let at_root = |len| if is_root { len } else { 0 };
        let whole = |rank, len| {
            vec![Span {
                rank,
                start: 0,
                len,
            }]
        };
        let exchanged = |from: usize, to: usize| self.part((to + ranks - from) % ranks);
        let mut parts = Vec::from_iter((0..ranks).map(|index| self.part(index)));
        let (start, len) = (parts[..rank].iter().sum(), parts[rank]);
        let (input_len, output, in_place) = match self.pattern.collective {
            AllReduce | Reduce | Scan | ExclusiveScan => {
                (count, whole(None, at_root(count)), (0, 0))
            }
            Broadcast => (at_root(count), whole(self.root, count), (0, 0)),
            SendReceive => (count, whole(Some(self.previous(rank)), count), (0, 0)),
            ReduceScatter | Scatter => (
                at_root(total),
                vec![Span {
                    rank: self.root,
                    start,
                    len,
                }],
                (0, start),
            ),
            AllGather | Gather => (
                len,
                (0..at_root(ranks))
                    .flat_map(|from| whole(Some(from), parts[from]))
                    .collect(),
                (start, 0),
            ),
            AllToAll => {
                parts = (0..ranks).map(|to| exchanged(rank, to)).collect();
                let start = |from| (0..rank).map(|to| exchanged(from, to)).sum();
                let span = |from| Span {
                    rank: Some(from),
                    start: start(from),
                    len: exchanged(from, rank),
                };
                (total, (0..ranks).map(span).collect(), (0, 0))
            }
            Barrier => (0, Vec::new(), (0, 0)),
        };
        let received = Vec::from_iter(output.iter().map(|span| span.len));
        Role {
            rank,
            input_len,
            output_len: received.iter().sum(),
            output,
            in_place,
            parts,
            received,
        }
    }

    /// What it has besides its size, such as `reduce f32 sum root 0`.
    pub fn series(&self) -> String {
        if self.pattern.collective == Barrier {
            return self.pattern.to_string();
        }
        let operator = self
            .operator
            .map_or(String::new(), |operator| format!(" {operator}"));
        let root = self
            .root
            .map_or(String::new(), |root| format!(" root {root}"));
        format!("{} {}{operator}{root}", self.pattern, self.format)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} bytes", self.series(), self.bytes())
    }
}

fn each_if<T: Copy>(applies: bool, values: &[T]) -> Vec<Option<T>> {
    if applies {
        values.iter().copied().map(Some).collect()
    } else {
        vec![None]
    }
}
