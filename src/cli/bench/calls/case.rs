//! One row of the table: a call, what each rank puts in and must get out, and nccl-tests' formulas for it.

use std::fmt;

use ringfold::Collective::*;
use ringfold::Operator;
use ringfold::raw::{ElementType, Factor, Format, Reduction};

use self::Origin::*;
use crate::cli::bench::flags::{Choice, Options, Pattern, all_operators, all_types};
use crate::cli::failure::{Failure, Result};

/// The most rows of a table.
const MOST_CASES: usize = 1_000_000;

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

/// Consecutive elements of one rank's input, or of a reduction of inputs.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub origin: Origin,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    InputOf(usize),
    /// The reduction of the inputs of this many ranks, from rank 0 up.
    ReductionOf(usize),
}

/// One rank's side of a case, in elements.
pub struct Role {
    pub rank: usize,
    pub input_len: usize,
    /// What the output must hold.
    pub output: Vec<Span>,
    pub output_len: usize,
    /// Where the input and the output start within their one buffer, in place.
    pub input_start: usize,
    pub output_start: usize,
    /// The lengths of the parts; in an all-to-all, of those sent.
    pub parts: Vec<usize>,
    /// In an all-to-all, the lengths of the parts received.
    pub received: Vec<usize>,
}

/// nccl-tests' `algbw` and `busbw`, in GB/s.
pub struct Bandwidths {
    pub algorithm: f64,
    pub bus: f64,
}

impl Case {
    /// The rows that the options ask for, in order.
    pub fn list(options: &Options, ranks: usize) -> Result<Vec<Self>> {
        let sizes = options.sizes()?;
        let mut unsized_cases = Vec::new();
        for pattern in options.patterns() {
            unsized_cases.extend(Self::variants(pattern, options, ranks)?);
        }
        // `all` means the combinations that exist. If none does, the first says why.
        if !unsized_cases.iter().any(|case| case.check().is_ok()) {
            unsized_cases[0].check().map_err(Failure::usage)?;
        }
        unsized_cases.retain(|case| case.check().is_ok());
        if unsized_cases.len() * sizes.len() > MOST_CASES {
            return Err(Failure::usage("that is over a million rows; ask for fewer"));
        }
        let mut cases = Vec::new();
        for of_one_pattern in unsized_cases.chunk_by(|a, b| a.pattern == b.pattern) {
            let before = cases.len();
            for case in of_one_pattern {
                cases.extend(sizes.iter().filter_map(|&bytes| case.sized(bytes)));
            }
            if cases.len() == before {
                let pattern = of_one_pattern[0].pattern;
                return Err(Failure::usage(format!(
                    "every size is too small for {pattern} on {ranks} ranks; raise -e"
                )));
            }
        }
        cases.dedup();
        Ok(cases)
    }

    /// A case of no elements for each type, operator and root.
    fn variants(pattern: Pattern, options: &Options, ranks: usize) -> Result<Vec<Self>> {
        let collective = pattern.collective;
        if !Pattern::COLLECTIVES.contains(&collective) {
            return Err(Failure::usage(format!("the benchmark has no {collective}")));
        }
        let roots = Choice::expand(&[options.root], 0..ranks);
        if let Some(root) = roots.iter().find(|&&root| root >= ranks) {
            return Err(Failure::usage(format!(
                "-r: there is no rank {root} among {ranks} ranks"
            )));
        }
        let mut types = Choice::expand(&options.types, all_types());
        if collective == Barrier {
            types.truncate(1);
        }
        let operators = Choice::expand(&options.operators, all_operators());
        let mut cases = Vec::new();
        for format in types.into_iter().filter_map(Format::of) {
            for operator in each_if(collective.reduces(), &operators) {
                for root in each_if(collective.is_rooted(), &roots) {
                    cases.push(Self {
                        pattern,
                        format,
                        operator,
                        root,
                        ranks,
                        count: 0,
                    });
                }
            }
        }
        Ok(cases)
    }

    /// Refuses an operator that is not defined on the type.
    pub fn check(&self) -> ringfold::Result<()> {
        let reduction = match self.operator {
            None => return Ok(()),
            Some(Operator::Mean) if self.pattern.collective.is_scan() => {
                return Err(ringfold::Error::Invalid("a scan has no mean".into()));
            }
            // The factor's value does not matter here.
            Some(Operator::PreMulSum) => {
                let zero = vec![0; self.format.size()];
                Reduction::PreMulSum(Factor::from_bytes(self.format, &zero)?)
            }
            Some(operator) => Reduction::Builtin(operator),
        };
        reduction.check(self.format)
    }

    pub fn is_float(&self) -> bool {
        use ElementType::*;
        matches!(self.format.kind(), F8E4M3 | F8E5M2 | F16 | Bf16 | F32 | F64)
    }

    /// Whether its arithmetic can round, so that the order of the operands matters.
    pub fn rounds(&self) -> bool {
        use Operator::*;
        self.is_float() && matches!(self.operator, Some(Sum | Product | Mean | PreMulSum))
    }

    /// The same call with about this many bytes; `None` if they round down to nothing.
    fn sized(self, bytes: usize) -> Option<Self> {
        let part = match self.pattern.collective {
            Barrier => return Some(self),
            collective if collective.has_parts() => bytes / self.ranks / 16 * 16,
            _ => bytes,
        };
        let count = part / self.format.size();
        (count > 0 || bytes == 0).then_some(Self { count, ..self })
    }

    /// The size of the larger buffer.
    pub fn bytes(&self) -> usize {
        let parts = if self.pattern.collective.has_parts() {
            self.ranks
        } else {
            1
        };
        parts * self.count * self.format.size()
    }

    pub fn bandwidths(&self, seconds: f64) -> Bandwidths {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        let factor = match self.pattern.collective {
            AllReduce => 2.0 * others,
            collective if collective.has_parts() => others,
            _ => 1.0,
        };
        let algorithm = self.bytes() as f64 / seconds / 1e9;
        Bandwidths {
            algorithm,
            bus: algorithm * factor,
        }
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

    /// In an all-to-all, the length of the part that goes from one rank to another.
    fn exchanged(&self, from: usize, to: usize) -> usize {
        self.part((to + self.ranks - from) % self.ranks)
    }

    pub fn role(&self, rank: usize) -> Role {
        let Self { count, ranks, .. } = *self;
        let collective = self.pattern.collective;
        let is_root = self.root.is_none_or(|root| root == rank);
        let at_root = |len| if is_root { len } else { 0 };
        let parts = Vec::from_iter((0..ranks).map(|index| match collective {
            AllToAll => self.exchanged(rank, index),
            _ => self.part(index),
        }));
        let own_start = parts[..rank].iter().sum();

        let input_len = match collective {
            Barrier => 0,
            Broadcast => at_root(count),
            ReduceScatter | Scatter | AllToAll => at_root(count * ranks),
            AllGather | Gather => parts[rank],
            _ => count,
        };
        let span = |origin, start, len| Span { origin, start, len };
        let total = ReductionOf(ranks);
        let roots = InputOf(self.root.unwrap_or(0));
        let output = match collective {
            AllReduce | Reduce => vec![span(total, 0, at_root(count))],
            Scan => vec![span(ReductionOf(rank + 1), 0, count)],
            ExclusiveScan if rank > 0 => vec![span(ReductionOf(rank), 0, count)],
            Broadcast => vec![span(roots, 0, count)],
            SendReceive => vec![span(InputOf(self.previous(rank)), 0, count)],
            ReduceScatter => vec![span(total, own_start, parts[rank])],
            Scatter => vec![span(roots, own_start, parts[rank])],
            AllGather | Gather => {
                Vec::from_iter((0..at_root(ranks)).map(|from| span(InputOf(from), 0, parts[from])))
            }
            AllToAll => Vec::from_iter((0..ranks).map(|from| {
                let start = (0..rank).map(|to| self.exchanged(from, to)).sum();
                span(InputOf(from), start, self.exchanged(from, rank))
            })),
            _ => Vec::new(),
        };
        let received = Vec::from_iter(output.iter().map(|span| span.len));
        Role {
            rank,
            input_len,
            output_len: match collective {
                // Rank 0 passes an output too, which gets no result.
                ExclusiveScan => count,
                _ => received.iter().sum(),
            },
            output,
            input_start: if matches!(collective, AllGather | Gather) {
                own_start
            } else {
                0
            },
            output_start: if matches!(collective, ReduceScatter | Scatter) {
                own_start
            } else {
                0
            },
            parts,
            received,
        }
    }
}

/// Such as `reduce f32 sum root 0, 1024 bytes`.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.pattern)?;
        if self.pattern.collective == Barrier {
            return Ok(());
        }
        write!(f, " {}", self.format)?;
        if let Some(operator) = self.operator {
            write!(f, " {operator}")?;
        }
        if let Some(root) = self.root {
            write!(f, " root {root}")?;
        }
        write!(f, ", {} bytes", self.bytes())
    }
}

fn each_if<T: Copy>(applies: bool, values: &[T]) -> Vec<Option<T>> {
    if applies {
        values.iter().copied().map(Some).collect()
    } else {
        vec![None]
    }
}
