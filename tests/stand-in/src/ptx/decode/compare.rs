//! `setp` and `set`.

use std::cmp::Ordering;

use super::float::Mode;
use super::{Argument, Decoded, Decoder, lanewise, unknown};
use crate::ptx::number::{Rounding, Type};

/// A comparison is the set of outcomes for which it holds.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

fn comparison(name: &str) -> Option<u8> {
    Some(match name {
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "ge" | "hs" => EQUAL | GREATER,
        "gt" | "hi" => GREATER,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => comparison(name.strip_suffix('u')?)? | UNORDERED,
    })
}

fn outcome(ordering: Option<Ordering>) -> u8 {
    ordering.map_or(UNORDERED, |ordering| 1 << (ordering as i8 + 1))
}

impl Decoder<'_> {
    pub(super) fn compare(&mut self) -> Decoded {
        let result_type = (self.name == "set").then(|| self.take_type()).transpose()?;
        let truth = match result_type {
            None => 1,
            Some(Type::Int(_)) => u64::MAX,
            Some(Type::Float(format)) => format.encode(1.0, Rounding::Nearest),
            Some(Type::Pair(_)) => return unknown(),
        };
        let Some(wanted) = self.take_if(comparison) else {
            return unknown();
        };
        let operands = self.take_type()?;
        let flush = self.take("ftz");
        let a = self.argument(1)?.value()?;
        let b = self.argument(2)?.value()?;

        // The result is combined with a predicate `c`. Bit `2 * holds + c` of the table is the outcome.
        let (table, c) = match (self.take_any(&["and", "or", "xor"]), self.arguments.get(3)) {
            (None, None) => (0b1100, a),
            (Some(operation), Some(Argument::Value(c) | Argument::Not(c))) => {
                let negated = matches!(self.arguments[3], Argument::Not(_));
                let holds = 0b1100;
                let given = if negated { 0b0101 } else { 0b1010 };
                let table = match operation {
                    "and" => holds & given,
                    "or" => holds | given,
                    _ => holds ^ given,
                };
                (table, *c)
            }
            _ => return unknown(),
        };

        // A second target gets the opposite comparison.
        let targets = self
            .argument(0)?
            .values()?
            .into_iter()
            .zip([wanted, !wanted]);
        let action = |(target, wanted): (_, u8)| {
            let result = move |outcome: u8, c: u64| {
                (table >> (2 * u64::from(outcome & wanted != 0) + (c & 1)) & 1) * truth
            };
            match operands {
                Type::Int(int) => Ok(lanewise(target, [a, b, c], move |[a, b, c]| {
                    result(outcome(int.rank(a).partial_cmp(&int.rank(b))), c)
                })),
                Type::Float(format) => {
                    let mode = Mode::plain(format).flushing(flush);
                    Ok(lanewise(target, [a, b, c], move |[a, b, c]| {
                        result(outcome(mode.read(a).partial_cmp(&mode.read(b))), c)
                    }))
                }
                Type::Pair(_) => unknown(),
            }
        };
        targets.map(action).collect()
    }
}
