//! The values that flags take, and how they are parsed.

use std::fmt;

use clap::ValueEnum;
use ringfold::Collective::{self, *};
use ringfold::raw::ElementType;
use ringfold::{Algorithm, Operator};

/// A collective, with even parts or uneven ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub collective: Collective,
    pub uneven: bool,
}

impl Pattern {
    /// The collectives that the benchmark has inputs and a reference for.
    pub const COLLECTIVES: [Collective; 12] = [
        AllReduce,
        ReduceScatter,
        AllGather,
        Broadcast,
        Reduce,
        AllToAll,
        Gather,
        Scatter,
        Barrier,
        SendReceive,
        Scan,
        ExclusiveScan,
    ];

    pub fn even(collective: Collective) -> Self {
        Self {
            collective,
            uneven: false,
        }
    }

    pub fn all() -> Vec<Self> {
        let even = Self::COLLECTIVES.map(Self::even);
        let with_parts = even.into_iter().filter(|it| it.collective.has_parts());
        let uneven = with_parts.map(|pattern| Self {
            uneven: true,
            ..pattern
        });
        even.into_iter().chain(uneven).collect()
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

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum MemoryKind {
    #[value(alias = "cpu")]
    Host,
    #[value(aliases = ["gpu", "device"])]
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Link {
    Auto,
    #[value(aliases = ["shared", "pinned"])]
    Shm,
    #[value(alias = "socket")]
    Tcp,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Average {
    #[value(name = "0")]
    First,
    #[value(name = "1", aliases = ["mean", "avg"])]
    Mean,
    #[value(name = "2", alias = "min")]
    Least,
    #[value(name = "3", alias = "max")]
    Greatest,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Blocking {
    #[value(name = "0")]
    No,
    #[value(name = "1")]
    Barrier,
    #[value(name = "2")]
    Wait,
    #[value(name = "3")]
    UntimedBarrier,
}

/// An algorithm, or `None` to select for each call.
pub type Forced = Option<Algorithm>;

/// One value, or all of them.
#[derive(Clone, Copy)]
pub enum Choice<T> {
    All,
    One(T),
}

impl<T: Copy + PartialEq> Choice<T> {
    /// The values chosen, each once.
    pub fn expand(choices: &[Self], all: impl IntoIterator<Item = T>) -> Vec<T> {
        let all = Vec::from_iter(all);
        let mut chosen = Vec::new();
        for choice in choices {
            let values = if let Self::One(value) = choice {
                std::slice::from_ref(value)
            } else {
                &all
            };
            for value in values {
                if !chosen.contains(value) {
                    chosen.push(*value);
                }
            }
        }
        chosen
    }
}

/// The name under which a flag takes this value.
pub fn name_of(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map_or_else(String::new, |value| value.get_name().into())
}

pub fn word<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        format!(
            "choose from {}",
            Vec::from_iter(T::value_variants().iter().map(name_of)).join(", ")
        )
    })
}

/// Parses `all`, or else the text in lower case without its separators.
fn choice<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Choice<T>, String> {
    match text
        .trim()
        .to_lowercase()
        .replace(['-', '_', ' '], "")
        .as_str()
    {
        "all" => Ok(Choice::All),
        plain => parse(plain).map(Choice::One),
    }
}

/// Finds a value by its own name or by another.
fn named<T: Copy + std::fmt::Display>(
    plain: &str,
    all: &[T],
    others: &[(&str, &str)],
) -> Result<T, String> {
    let plain = others
        .iter()
        .find(|other| other.0 == plain)
        .map_or(plain, |other| other.1);
    let names = Vec::from_iter(all.iter().map(T::to_string));
    let found = names.iter().position(|name| name.replace('_', "") == plain);
    found
        .map(|at| all[at])
        .ok_or_else(|| format!("choose from {}, all", names.join(", ")))
}

pub fn patterns(text: &str) -> Result<Choice<Pattern>, String> {
    let others = [
        ("sendrecv", "sendreceive"),
        ("bcast", "broadcast"),
        ("allgatherv", "allgatheruneven"),
        ("reducescatterv", "reducescatteruneven"),
        ("alltoallv", "alltoalluneven"),
        ("gatherv", "gatheruneven"),
        ("scatterv", "scatteruneven"),
    ];
    choice(text, |plain| named(plain, &Pattern::all(), &others))
}

pub fn all_types() -> Vec<ElementType> {
    ElementType::ALL
        .iter()
        .copied()
        .filter(|&kind| kind != ElementType::Opaque)
        .collect()
}

pub fn types(text: &str) -> Result<Choice<ElementType>, String> {
    let others = [
        ("half", "f16"),
        ("float", "f32"),
        ("double", "f64"),
        ("int", "i32"),
    ];
    choice(text, |plain| match plain {
        "float" | "int" => named(plain, &all_types(), &others),
        _ => named(
            &plain
                .replace("uint", "u")
                .replace("int", "i")
                .replace("float", "f")
                .replace("fp", "f"),
            &all_types(),
            &others,
        ),
    })
}

pub fn all_operators() -> Vec<Operator> {
    Operator::ALL
        .iter()
        .copied()
        .filter(|&operator| operator != Operator::Custom)
        .collect()
}

pub fn operators(text: &str) -> Result<Choice<Operator>, String> {
    let others = [
        ("prod", "product"),
        ("avg", "mean"),
        ("average", "mean"),
        ("mulsum", "premulsum"),
    ];
    choice(text, |plain| named(plain, &all_operators(), &others))
}

pub fn root(text: &str) -> Result<Choice<usize>, String> {
    match text.trim() {
        "-1" => Ok(Choice::All),
        text => choice(text, |_| {
            text.parse().map_err(|_| "expected a rank, or all".into())
        }),
    }
}

pub fn algorithm(text: &str) -> ringfold::Result<Forced> {
    let mut config = ringfold::Config::default();
    config.set("algo", text).map(|()| config.algorithm)
}
