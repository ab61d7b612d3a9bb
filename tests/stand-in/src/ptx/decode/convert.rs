//! `cvt`.

use super::float::Mode;
use super::{Decoded, Decoder, unknown};
use crate::ptx::number::{BF16, F16, F32, F64, Rounding, Type, round_to_odd};

fn to_whole(rounding: Option<Rounding>) -> fn(f64) -> f64 {
    match rounding {
        None => |a| a,
        Some(Rounding::Nearest) => f64::round_ties_even,
        Some(Rounding::TowardZero) => f64::trunc,
        Some(Rounding::Down) => f64::floor,
        Some(Rounding::Up) => f64::ceil,
    }
}

impl Decoder<'_> {
    pub(super) fn convert(&mut self) -> Decoded {
        let to = self.take_type()?;
        let from = self.take_type()?;
        let flush = self.take("ftz");
        let flushing = |mode: Mode| mode.flushing(flush && mode.format == F32);
        let rounding_to_whole = self.take_rounding("i");
        let whole = to_whole(rounding_to_whole);
        match (to, from) {
            (Type::Int(to), Type::Int(from)) if self.take("sat") => {
                self.map(move |[a]| to.saturate(from.value(a)))
            }
            (Type::Int(to), Type::Int(from)) => self.map(move |[a]| to.extend(from.extend(a))),
            (Type::Int(to), Type::Float(from)) => {
                self.take("sat"); // it saturates in any case
                let nan = if from == F64 || to.bits == 64 {
                    1 << (to.bits - 1)
                } else {
                    0
                };
                let from = flushing(Mode::plain(from));
                self.map(move |[a]| match from.read(a) {
                    value if value.is_nan() => to.extend(nan),
                    value => to.saturate(whole(value) as i128),
                })
            }
            (Type::Float(to), Type::Int(from)) => {
                let to = self.take_mode(to);
                self.map(move |[a]| {
                    let exact = from.value(a);
                    let nearest = exact as f64;
                    let error = (exact - nearest as i128) as f64;
                    to.write(match to.rounding {
                        _ if to.format != F64 => round_to_odd(nearest, error),
                        Rounding::Down | Rounding::TowardZero if error < 0.0 && exact > 0 => {
                            nearest.next_down()
                        }
                        Rounding::Up | Rounding::TowardZero if error > 0.0 && exact < 0 => {
                            nearest.next_up()
                        }
                        Rounding::Down if error < 0.0 => nearest.next_down(),
                        Rounding::Up if error > 0.0 => nearest.next_up(),
                        _ => nearest,
                    })
                })
            }
            (Type::Float(to), Type::Float(from)) => {
                let to = flushing(self.take_mode(to));
                let from = flushing(Mode::plain(from));
                let plain = to.is_plain() && from.is_plain() && rounding_to_whole.is_none();
                // Naming the commonest formats lets the compiler treat their fields as constants.
                match (to.format, from.format) {
                    (F32, F16) if plain => {
                        self.map(|[a]| F32.encode(F16.decode(a), Rounding::Nearest))
                    }
                    (F32, BF16) if plain => self.map(|[a]| a << 16),
                    (F16, F32) if plain => {
                        self.map(|[a]| F16.encode(F32.decode(a), Rounding::Nearest))
                    }
                    (BF16, F32) if plain => {
                        self.map(|[a]| BF16.encode(F32.decode(a), Rounding::Nearest))
                    }
                    _ => self.map(move |[a]| to.write(whole(from.read(a)))),
                }
            }
            (Type::Pair(to), Type::Float(from)) => {
                let to = self.take_mode(to);
                self.map(move |[high, low]| {
                    to.write(from.decode(high)) << to.format.bits() | to.write(from.decode(low))
                })
            }
            (Type::Pair(to), Type::Pair(from)) => {
                let to = self.take_mode(to);
                self.map(move |[a]| {
                    to.write(from.decode(a >> from.bits())) << to.format.bits()
                        | to.write(from.decode(a))
                })
            }
            _ => unknown(),
        }
    }
}
