//! Inputs, and the results that they must give, worked out here with none of the library's arithmetic.
//!
//! Every value depends on its rank, its position and a seed. Floats are whole numbers so small that no
//! order of reducing can round, so results are compared bit for bit.

use ringfold::half::{bf16, f16};

use super::case::{Case, Origin, Span};
use ringfold::Operator::{self, *};
use ringfold::raw::ElementType::*;
use ringfold::raw::{Factor, Format, Reduction};
use ringfold::{F8E4M3, F8E5M2};

/// Inputs repeat after this many elements, so that gigabytes are checked at the speed of memory. It is a
/// prime, so that no tile put in the wrong place lands on its own values.
const PERIOD: usize = 16_381;

/// The reduction that a rank passes.
pub fn reduction(case: &Case, rank: usize) -> ringfold::Result<Option<Reduction>> {
    Ok(match case.operator {
        Some(PreMulSum) => {
            let mut bytes = Vec::new();
            encode(case.format, factor(rank) as f64, factor(rank), &mut bytes);
            Some(Reduction::PreMulSum(Factor::from_bytes(
                case.format,
                &bytes,
            )?))
        }
        operator => operator.map(Reduction::Builtin),
    })
}

/// A rank's factor in a pre-multiplied sum.
fn factor(rank: usize) -> i128 {
    1 + rank as i128 % 2
}

/// The data of one checked call.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub case: &'a Case,
    pub seed: u64,
}

impl Data<'_> {
    /// The first bytes of a span. The rest of it repeats them.
    pub fn block(&self, span: Span) -> Vec<u8> {
        let mut bytes = Vec::new();
        for index in (span.start..span.start + span.len.min(PERIOD)).map(|index| index % PERIOD) {
            let (float, integer) = match span.origin {
                Origin::InputOf(rank) => (self.input(rank, index) as f64, self.input(rank, index)),
                Origin::ReductionOf(ranks) => self.reduce(ranks, index),
            };
            encode(self.case.format, float, integer, &mut bytes);
        }
        bytes.repeat((span.len / PERIOD).clamp(1, 16))
    }

    /// How far a mean may be off in a library that scales each input by a rounded 1/n, as NCCL does.
    pub fn tolerance(&self) -> f64 {
        let Case {
            format,
            operator,
            ranks,
            ..
        } = *self.case;
        if operator != Some(Mean) || !self.case.is_float() || ranks.is_power_of_two() {
            return 0.0;
        }
        let greatest = self.sum_limit() as f64 / ranks as f64;
        (ranks + 1) as f64 * greatest * 0.5_f64.powi(precision(format) as i32)
    }

    /// Counts the elements that differ; floats, by more than `tolerance`.
    pub fn differences(&self, actual: &[u8], expected: &[u8], tolerance: f64) -> usize {
        if actual == expected {
            return 0;
        }
        let format = self.case.format;
        let is_near =
            |a, b| tolerance > 0.0 && (decode(format, a) - decode(format, b)).abs() <= tolerance;
        let pairs = actual
            .chunks(format.size())
            .zip(expected.chunks(format.size()));
        pairs
            .filter(|&(actual, expected)| actual != expected && !is_near(actual, expected))
            .count()
    }

    fn input(&self, rank: usize, index: usize) -> i128 {
        let Case { format, ranks, .. } = *self.case;
        let noise = mix(mix(self.seed ^ ((rank as u64) << 32)) ^ index as u64);
        // Where inputs from all ranks would round or saturate the result, only a few contribute, by turns.
        let turn = (rank + index) % ranks;
        let within = |limit: u64| i128::from(noise % (2 * limit + 1)) - i128::from(limit);
        let sign = if noise >> 63 == 0 { 1 } else { -1 };
        match (self.operator(), self.case.is_float()) {
            (Some(Sum | Mean | PreMulSum), true) if turn as u64 >= self.sum_limit() => 0,
            (Some(Sum | Mean | PreMulSum), true) => {
                within((self.sum_limit() / ranks as u64).max(1))
            }
            (Some(Product), true) if turn < 2 => sign * i128::from(1 + noise % [7, 2][turn]),
            (Some(Product), true) => sign,
            (_, true) => within(1 << precision(format)),
            (Some(Product), false) => wrap(format, i128::from(noise | 1)),
            (Some(BitOr), false) if turn >= 2 => 0,
            (Some(BitAnd), false) if turn >= 2 => wrap(format, -1),
            (_, false) => wrap(format, i128::from(noise)),
        }
    }

    /// The result at one position, as a float and as an integer.
    fn reduce(&self, ranks: usize, index: usize) -> (f64, i128) {
        let format = self.case.format;
        let operator = self.operator();
        let term = |rank| {
            self.input(rank, index)
                * if operator == Some(PreMulSum) {
                    factor(rank)
                } else {
                    1
                }
        };
        let total = (1..ranks).map(term).fold(term(0), |a, b| match operator {
            Some(Product) => a.wrapping_mul(b),
            Some(Min) => a.min(b),
            Some(Max) => a.max(b),
            Some(BitOr) => a | b,
            Some(BitAnd) => a & b,
            Some(BitXor) => a ^ b,
            _ => a + b,
        });
        match operator {
            Some(Mean) => (
                total as f64 / ranks as f64,
                wrap(format, total) / ranks as i128,
            ),
            _ => (total as f64, total),
        }
    }

    /// The operator; for `bool`, the logic that it comes to.
    fn operator(&self) -> Option<Operator> {
        match (self.case.format.kind(), self.case.operator) {
            (Bool, Some(Sum | Max)) => Some(BitOr),
            (Bool, Some(Product | Min)) => Some(BitAnd),
            (_, operator) => operator,
        }
    }

    /// The most that the magnitudes of a sum's inputs may come to.
    fn sum_limit(&self) -> u64 {
        (1 << precision(self.case.format))
            / if self.case.operator == Some(PreMulSum) {
                2
            } else {
                1
            }
    }
}

/// The bits in a float's significand.
fn precision(format: Format) -> u32 {
    match format.kind() {
        F8E5M2 => 3,
        F8E4M3 => 4,
        Bf16 => 8,
        F16 => 11,
        F32 => 24,
        _ => 53,
    }
}

/// The integer of this format that has the value's low bits.
fn wrap(format: Format, value: i128) -> i128 {
    let spare = 128
        - if format.kind() == Bool {
            1
        } else {
            8 * format.size()
        };
    let high = value << spare;
    if matches!(format.kind(), I8 | I16 | I32 | I64) {
        high >> spare
    } else {
        (high as u128 >> spare) as i128
    }
}

/// Appends `float` or `integer`, whichever the format holds.
fn encode(format: Format, float: f64, integer: i128, bytes: &mut Vec<u8>) {
    match (format.kind(), format.size()) {
        (F64, _) => bytes.extend(float.to_ne_bytes()),
        (F32, _) => bytes.extend((float as f32).to_ne_bytes()),
        (F16, _) => bytes.extend(f16::from_f32(float as f32).to_ne_bytes()),
        (Bf16, _) => bytes.extend(bf16::from_f32(float as f32).to_ne_bytes()),
        (F8E4M3, _) => bytes.push(F8E4M3::from_f32(float as f32).to_bits()),
        (F8E5M2, _) => bytes.push(F8E5M2::from_f32(float as f32).to_bits()),
        (_, 1) => bytes.push(integer as u8),
        (_, 2) => bytes.extend((integer as u16).to_ne_bytes()),
        (_, 4) => bytes.extend((integer as u32).to_ne_bytes()),
        _ => bytes.extend((integer as u64).to_ne_bytes()),
    }
}

/// The value of one float.
fn decode(format: Format, bytes: &[u8]) -> f64 {
    use ringfold::bytemuck::pod_read_unaligned as read;
    match format.kind() {
        F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f32().into(),
        F8E5M2 => F8E5M2::from_bits(bytes[0]).to_f32().into(),
        F16 => read::<f16>(bytes).into(),
        Bf16 => read::<bf16>(bytes).into(),
        F32 => read::<f32>(bytes).into(),
        _ => read(bytes),
    }
}

/// The finaliser of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::bench::flags::{Pattern, all_operators, all_types};

    #[test]
    fn a_shifted_stale_or_unreduced_result_differs_for_every_type_and_operator() {
        let pattern = Pattern {
            collective: ringfold::Collective::AllReduce,
            uneven: false,
        };
        for (format, ranks) in all_types()
            .into_iter()
            .filter_map(Format::of)
            .flat_map(|f| [(f, 2), (f, 7), (f, 40)])
        {
            for operator in all_operators() {
                let case = Case {
                    pattern,
                    format,
                    operator: Some(operator),
                    root: None,
                    ranks,
                    count: 200,
                };
                if case.check().is_err() {
                    continue;
                }
                let block = |seed, origin, start| {
                    Data { case: &case, seed }.block(Span {
                        origin,
                        start,
                        len: 200,
                    })
                };
                let total = Origin::ReductionOf(ranks);
                for wrong in [
                    block(1, total, 1),
                    block(2, total, 0),
                    block(1, Origin::InputOf(0), 0),
                ] {
                    let found = Data {
                        case: &case,
                        seed: 1,
                    }
                    .differences(&wrong, &block(1, total, 0), 0.0);
                    assert!(
                        found >= 20,
                        "{case} on {ranks} ranks: only {found} of 200 differ"
                    );
                }
            }
        }
    }
}
