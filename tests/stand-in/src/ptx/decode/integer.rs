//! Integer arithmetic, logic and bit fields.

use super::{Decoded, Decoder, unknown};
use crate::ptx::kernel::Action;
use crate::ptx::lanes::{CARRY, lanes};
use crate::ptx::number::Int;

/// The low `count` bits.
fn ones(count: u64) -> u64 {
    1_u64.checked_shl(count as u32).unwrap_or(0).wrapping_sub(1)
}

impl Decoder<'_> {
    pub(super) fn integer(&mut self, int: Int) -> Decoded {
        let unsigned = Int::new(int.bits, false);
        let bits = u64::from(int.bits);
        let name = self.name;
        match name {
            "addc" | "subc" | "madc" => self.with_carry(int),
            "add" | "sub" | "mad" if self.modifiers.contains(&"cc") => self.with_carry(int),
            "add" if self.take("sat") => {
                self.map(move |[a, b]| int.saturate(int.value(a) + int.value(b)))
            }
            "sub" if self.take("sat") => {
                self.map(move |[a, b]| int.saturate(int.value(a) - int.value(b)))
            }
            "add" => self.map(|[a, b]| a.wrapping_add(b)),
            "sub" => self.map(|[a, b]| a.wrapping_sub(b)),
            "mul" | "mad" => self.multiply(int),
            // What division by zero gives is left to the machine.
            "div" => {
                self.map(move |[a, b]| int.value(a).checked_div(int.value(b)).unwrap_or(-1) as u64)
            }
            "rem" => {
                self.map(move |[a, b]| int.value(a).checked_rem(int.value(b)).unwrap_or(-1) as u64)
            }
            "neg" => self.map(|[a]| a.wrapping_neg()),
            "abs" => self.map(move |[a]| (int.extend(a) as i64).unsigned_abs()),
            "min" => self.map(move |[a, b]| if int.rank(a) < int.rank(b) { a } else { b }),
            "max" => self.map(move |[a, b]| if int.rank(a) > int.rank(b) { a } else { b }),
            "and" => self.map(|[a, b]| a & b),
            "or" => self.map(|[a, b]| a | b),
            "xor" => self.map(|[a, b]| a ^ b),
            "not" => self.map(|[a]| !a),
            "cnot" => self.map(move |[a]| (int.extend(a) == 0).into()),
            "lop3" => self.map(|[a, b, c, table]| {
                let pick = |value: u64, set: u64| if set != 0 { value } else { !value };
                let rows = (0..8).filter(|row| table >> row & 1 == 1);
                rows.fold(0, |result, row| {
                    result | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1)
                })
            }),
            "shl" => self.map(|[a, n]| a.checked_shl(n as u32).unwrap_or(0)),
            "shr" if int.is_signed() => {
                self.map(move |[a, n]| (int.extend(a) as i64 >> (n as u32).min(63)) as u64)
            }
            "shr" => self.map(move |[a, n]| int.extend(a).checked_shr(n as u32).unwrap_or(0)),
            "shf" => {
                let left = self.take_any(&["l", "r"]);
                let clamp = self.take_any(&["clamp", "wrap"]);
                let left = left == Some("l");
                let clamp = clamp == Some("clamp");
                self.map(move |[low, high, n]| {
                    let n = if clamp {
                        (n as u32).min(32)
                    } else {
                        n as u32 % 32
                    };
                    (high << 32 | unsigned.extend(low)) >> if left { 32 - n } else { n }
                })
            }
            "popc" => self.map(move |[a]| unsigned.extend(a).count_ones().into()),
            "clz" => self.map(move |[a]| u64::from(unsigned.extend(a).leading_zeros()) + bits - 64),
            "brev" => self.map(move |[a]| a.reverse_bits() >> (64 - bits)),
            "bfind" => {
                let as_shift = self.take("shiftamt");
                self.map(move |[a]| {
                    match if int.value(a) < 0 {
                        !int.extend(a)
                    } else {
                        int.extend(a)
                    } {
                        0 => u64::MAX,
                        a if as_shift => bits - 1 - u64::from(a.ilog2()),
                        a => a.ilog2().into(),
                    }
                })
            }
            "bfe" => self.map(move |[a, start, len]| match len & 0xff {
                0 => 0,
                len => Int::new(len.min(64) as u32, int.is_signed())
                    .extend((int.value(a) >> (start & 0xff).min(64)) as u64),
            }),
            "bfi" => self.map(|[field, base, start, len]| {
                let shift = |value: u64| value.checked_shl(start as u32 & 0xff).unwrap_or(0);
                let place = shift(ones(len & 0xff));
                base & !place | shift(field) & place
            }),
            "prmt" => self.map(move |[a, b, selectors]| {
                let bytes = b << 32 | unsigned.extend(a);
                (0..4).fold(0, |result, i| {
                    let selector = selectors >> (4 * i);
                    let byte = (bytes >> (8 * (selector & 7))) as i8;
                    result
                        | u64::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8)
                            << (8 * i)
                })
            }),
            _ => unknown(),
        }
    }

    /// A link of a multi-word sum: `addc` and its kin read the carry, and `.cc` sets it.
    fn with_carry(&mut self, int: Int) -> Decoded {
        let reads = self.name.ends_with('c');
        let sets = self.take("cc");
        let subtracts = self.name.starts_with("sub");
        let ([a, b, c], product_shift) = match self.take_any(&["lo", "hi"]) {
            Some(half) => (
                self.sources()?,
                Some(if half == "hi" { int.bits } else { 0 }),
            ),
            None => (self.sources().map(|[a, c]| [a, a, c])?, None),
        };
        let target = self.argument(0)?.value()?;
        let unsigned = Int::new(int.bits, false);
        Ok(vec![Action::Compute(Box::new(move |registers, mask| {
            for lane in lanes(mask) {
                let [a, b, c, carry] = [a, b, c, CARRY].map(|register| registers[register][lane]);
                let first = product_shift.map_or(a, |shift| {
                    (int.value(a).wrapping_mul(int.value(b)) >> shift) as u64
                });
                let second = unsigned.value(c) + i128::from(reads && carry == 1);
                let total = unsigned.value(first) + if subtracts { -second } else { second };
                registers[target][lane] = total as u64;
                if sets {
                    registers[CARRY][lane] = (total >> int.bits != 0).into();
                }
            }
        }))])
    }

    fn multiply(&mut self, int: Int) -> Decoded {
        let whole = move |a, b| int.extend(a).wrapping_mul(int.extend(b));
        let high = move |a, b| (int.value(a).wrapping_mul(int.value(b)) >> int.bits) as u64;
        match (self.name, self.take_any(&["lo", "wide", "hi"])) {
            (_, None) => unknown(),
            ("mul", Some("hi")) => self.map(move |[a, b]| high(a, b)),
            ("mul", _) => self.map(move |[a, b]| whole(a, b)),
            (_, Some("hi")) => self.map(move |[a, b, c]| high(a, b).wrapping_add(c)),
            _ => self.map(move |[a, b, c]| whole(a, b).wrapping_add(c)),
        }
    }
}
