//! The types of PTX, and rounding to its floating-point formats.

/// An integer type, or untyped bits. Values are held extended to 64 bits.
#[derive(Clone, Copy, PartialEq)]
pub struct Int {
    pub bits: u32,
    mask: u64,
    /// The sign bit, or zero if there is none.
    sign: u64,
}

impl Int {
    pub const fn new(bits: u32, signed: bool) -> Self {
        Self {
            bits,
            mask: u64::MAX >> (64 - bits),
            sign: (signed as u64) << (bits - 1),
        }
    }

    pub fn is_signed(self) -> bool {
        self.sign != 0
    }

    /// Cuts a register to this type, and extends it again with zeros or the sign.
    pub fn extend(self, register: u64) -> u64 {
        ((register & self.mask) ^ self.sign).wrapping_sub(self.sign)
    }

    /// A number that orders as the value does.
    pub fn rank(self, register: u64) -> u64 {
        (register & self.mask) ^ self.sign
    }

    pub fn value(self, register: u64) -> i128 {
        i128::from(self.rank(register)) - i128::from(self.sign)
    }

    pub fn saturate(self, value: i128) -> u64 {
        value.clamp(-i128::from(self.sign), i128::from(self.mask - self.sign)) as u64
    }
}

/// A binary floating-point format, by the widths of its fields.
#[derive(Clone, Copy, PartialEq)]
pub struct Float {
    exponent: u32,
    fraction: u32,
    /// Whether the top exponent holds infinity and NaNs. If not, only all ones is special: a NaN.
    has_infinity: bool,
}

pub const E4M3: Float = Float {
    exponent: 4,
    fraction: 3,
    has_infinity: false,
};
pub const E5M2: Float = Float {
    exponent: 5,
    fraction: 2,
    has_infinity: true,
};
pub const F16: Float = Float {
    exponent: 5,
    fraction: 10,
    has_infinity: true,
};
pub const BF16: Float = Float {
    exponent: 8,
    fraction: 7,
    has_infinity: true,
};
pub const F32: Float = Float {
    exponent: 8,
    fraction: 23,
    has_infinity: true,
};
pub const F64: Float = Float {
    exponent: 11,
    fraction: 52,
    has_infinity: true,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Float {
    pub fn bits(self) -> u32 {
        1 + self.exponent + self.fraction
    }

    pub fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The bits of the largest finite value.
    fn largest(self) -> u64 {
        if self.has_infinity {
            self.sign() - (1 << self.fraction) - 1
        } else {
            self.sign() - 2
        }
    }

    pub fn max_value(self) -> f64 {
        self.decode(self.largest())
    }

    pub fn min_normal(self) -> f64 {
        power_of_two(1 - self.bias())
    }

    #[inline]
    pub fn decode(self, register: u64) -> f64 {
        match self.bits() {
            64 => return f64::from_bits(register),
            32 => return f32::from_bits(register as u32).into(),
            _ => {}
        }
        let magnitude = register & (self.sign() - 1);
        let value = if magnitude <= self.largest() {
            let exponent = (magnitude >> self.fraction).max(1);
            let significand = magnitude - ((exponent - 1) << self.fraction);
            significand as i64 as f64
                * power_of_two(exponent as i32 - self.bias() - self.fraction as i32)
        } else if self.has_infinity && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if register & self.sign() == 0 {
            value
        } else {
            -value
        }
    }

    /// Rounds once. In the narrower formats every NaN becomes the GPU's own: all ones but the sign.
    #[inline]
    pub fn encode(self, value: f64, rounding: Rounding) -> u64 {
        match self.bits() {
            64 => return value.to_bits(),
            _ if value.is_nan() => return self.sign() - 1,
            32 if rounding == Rounding::Nearest => return (value as f32).to_bits().into(),
            _ => {}
        }
        let negative = value.is_sign_negative();
        let away = rounding
            == if negative {
                Rounding::Down
            } else {
                Rounding::Up
            };
        let bits = value.abs().to_bits();
        let significand = bits & ((1 << 52) - 1) | u64::from(bits >> 52 != 0) << 52;
        let exponent = (bits >> 52) as i32 - 1023 + self.bias();
        // A subnormal result keeps fewer bits. A carry out of the fraction raises the exponent.
        let dropped = (52 - self.fraction + (1 - exponent).max(0) as u32).min(60);
        let increment = match rounding {
            Rounding::Nearest => (1 << (dropped - 1)) - 1 + (significand >> dropped & 1),
            _ if away => (1 << dropped) - 1,
            _ => 0,
        };
        let magnitude = (((exponent - 1).max(0) as u64) << self.fraction)
            + ((significand + increment) >> dropped);
        let may_overflow = away || rounding == Rounding::Nearest || value.is_infinite();
        magnitude.min(self.largest() + u64::from(may_overflow))
            | if negative { self.sign() } else { 0 }
    }
}

/// `nearest`, moved to its odd neighbour if it is even and `error` short of an exact result. Rounding
/// that to a narrower format is the same as rounding the exact result.
pub fn round_to_odd(nearest: f64, error: f64) -> f64 {
    match error {
        _ if nearest.to_bits() & 1 == 1 || !nearest.is_finite() => nearest,
        _ if error > 0.0 => nearest.next_up(),
        _ if error < 0.0 => nearest.next_down(),
        _ => nearest,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Int(Int),
    Float(Float),
    /// Two floats in one register.
    Pair(Float),
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let float = |name| {
            let formats = [
                ("f16", F16),
                ("bf16", BF16),
                ("f32", F32),
                ("f64", F64),
                ("e4m3", E4M3),
                ("e5m2", E5M2),
            ];
            formats
                .into_iter()
                .find(|format| format.0 == name)
                .map(|format| format.1)
        };
        match name.split_at_checked(1)? {
            ("p", "red") => Some(Type::Int(Int::new(1, false))),
            (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                Some(Type::Int(Int::new(bits.parse().ok()?, kind == "s")))
            }
            _ => name
                .strip_suffix("x2")
                .map_or(float(name).map(Type::Float), |name| {
                    float(name).map(Type::Pair)
                }),
        }
    }

    /// The type as bits that are only moved.
    pub fn storage(self) -> Int {
        match self {
            Type::Int(int) => int,
            Type::Float(float) => Int::new(float.bits(), false),
            Type::Pair(float) => Int::new(2 * float.bits(), false),
        }
    }

    pub fn bytes(self) -> usize {
        self.storage().bits.div_ceil(8) as usize
    }
}
