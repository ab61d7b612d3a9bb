//! Truncating integer division without a divide instruction, which vectors lack.
//!
//! The method is figure 4.1 of Granlund and Montgomery, "Division by Invariant Integers using
//! Multiplication" (1994). A signed number is divided by its magnitude.

use super::vector::operations::Vector;

/// A positive divisor.
pub(super) struct Divisor {
    pub value: u64,
    /// [`Divisor::magic`] of the value.
    pub magic: u64,
    /// Whether the dividends are signed.
    pub signed: bool,
}

impl Divisor {
    /// The multiplier for dividends of `bytes` bytes; 0 where a shift will do or every quotient is 0.
    pub fn magic(value: u64, bytes: usize) -> u64 {
        let value = u128::from(value);
        let bits = 8 * bytes;
        if value.is_power_of_two() || value >> bits != 0 {
            return 0;
        }
        (((value.next_power_of_two() - value) << bits) / value + 1) as u64
    }

    /// Divides every `W`-byte lane.
    #[inline(always)]
    pub fn divide<V: Vector, const W: usize, const N: usize>(&self, value: &mut [V; N]) {
        let zero = value[0].splat::<W>(0);
        let log = self.value.ilog2();
        if log as usize >= 8 * W {
            *value = [zero; N];
            return;
        }
        for v in value {
            let magnitude = if self.signed {
                zero.if_greater::<W>(*v, zero.sub::<W>(*v), *v)
            } else {
                *v
            };
            let scaled = if self.magic == 0 {
                magnitude
            } else {
                let high = mul_high::<V, W>(magnitude, self.magic);
                high.add::<W>(magnitude.sub::<W>(high).shift_right::<W>(1))
            };
            let quotient = scaled.shift_right::<W>(log);
            *v = if self.signed {
                zero.if_greater::<W>(*v, zero.sub::<W>(quotient), quotient)
            } else {
                quotient
            };
        }
    }
}

/// The upper half of each lane's unsigned product with `factor`.
#[inline(always)]
fn mul_high<V: Vector, const W: usize>(v: V, factor: u64) -> V {
    // Up to four bytes, the even and the odd lanes are multiplied apart, in lanes of twice the width.
    macro_rules! in_double_lanes {
        ($double:literal, $($mul:tt)*) => {{
            let bits = 4 * $double;
            let factor = v.splat::<$double>(factor);
            let low = v.splat::<$double>((1 << bits) - 1);
            let even = v.and(low).$($mul)*(factor).shift_right::<$double>(bits);
            let odd = v.shift_right::<$double>(bits).$($mul)*(factor);
            even.or(odd.and(v.splat::<$double>(!0 << bits)))
        }};
    }
    match W {
        1 => in_double_lanes!(2, mul::<2>),
        2 => in_double_lanes!(4, mul::<4>),
        4 => in_double_lanes!(8, mul_low_halves),
        _ => {
            let upper = v.shift_right::<8>(32);
            let low = v.splat::<8>(factor);
            let high = v.splat::<8>(factor >> 32);
            let middle = upper
                .mul_low_halves(low)
                .add::<8>(v.mul_low_halves(low).shift_right::<8>(32));
            let carry = v
                .mul_low_halves(high)
                .add::<8>(middle.and(v.splat::<8>(u32::MAX.into())));
            upper
                .mul_low_halves(high)
                .add::<8>(middle.shift_right::<8>(32))
                .add::<8>(carry.shift_right::<8>(32))
        }
    }
}
