//! Floating-point arithmetic. Every format computes in `f64` and is then rounded, with the effect of
//! one rounding of the exact result. The `.approx` instructions come out more exact than on a GPU.

use super::{Decoded, Decoder, unknown};
use crate::ptx::number::{F32, F64, Float, Rounding, round_to_odd};

/// How an instruction reads its operands and writes its result.
#[derive(Clone, Copy)]
pub struct Mode {
    pub format: Float,
    pub rounding: Rounding,
    /// Magnitudes below this become zero (`.ftz`).
    flush_below: f64,
    /// `.sat`, `.relu` or `.satfinite`
    limit: Option<Limit>,
}

#[derive(Clone, Copy)]
enum Limit {
    Unit,
    Positive,
    Finite,
}

impl Mode {
    pub fn plain(format: Float) -> Self {
        Self {
            format,
            rounding: Rounding::Nearest,
            flush_below: 0.0,
            limit: None,
        }
    }

    pub fn flushing(self, flush: bool) -> Self {
        Self {
            flush_below: if flush { self.format.min_normal() } else { 0.0 },
            ..self
        }
    }

    pub fn is_plain(self) -> bool {
        self.rounding == Rounding::Nearest && self.flush_below == 0.0 && self.limit.is_none()
    }

    fn flush(self, value: f64) -> f64 {
        if value.abs() < self.flush_below {
            0.0_f64.copysign(value)
        } else {
            value
        }
    }

    pub fn read(self, register: u64) -> f64 {
        self.flush(self.format.decode(register))
    }

    pub fn write(self, value: f64) -> u64 {
        let value = match self.limit {
            Some(Limit::Unit) if value > 0.0 => value.min(1.0),
            Some(Limit::Unit) => 0.0,
            Some(Limit::Positive) if value <= 0.0 => 0.0,
            Some(Limit::Finite) => value.clamp(-self.format.max_value(), self.format.max_value()),
            _ => value,
        };
        let bits = self.format.encode(value, self.rounding);
        let flushed = self.flush_below > 0.0 && self.read(bits) == 0.0;
        if flushed {
            bits & self.format.sign()
        } else {
            bits
        }
    }

    /// `a + b`, in a form that `write` rounds correctly.
    fn sum(self, a: f64, b: f64) -> f64 {
        let sum = if self.rounding == Rounding::Down {
            -(-a - b)
        } else {
            a + b
        }; // the sign of a zero
        let b_part = sum - a;
        if self.format == F64 {
            sum
        } else {
            round_to_odd(sum, (a - (sum - b_part)) + (b - b_part))
        }
    }
}

/// The lesser, where -0 is less than +0 and a NaN loses to a number unless it propagates.
fn minimum(a: f64, b: f64, propagate_nan: bool) -> f64 {
    match (a.is_nan(), b.is_nan()) {
        (false, false) => std::cmp::min_by(a, b, f64::total_cmp),
        _ if propagate_nan => f64::NAN,
        (true, _) => b,
        (_, true) => a,
    }
}

impl Decoder<'_> {
    pub(super) fn take_mode(&mut self, format: Float) -> Mode {
        let limit = self.take_if(|modifier| match modifier {
            "sat" => Some(Limit::Unit),
            "relu" => Some(Limit::Positive),
            "satfinite" => Some(Limit::Finite),
            _ => None,
        });
        let rounding = self.take_rounding("").unwrap_or(Rounding::Nearest);
        Mode {
            rounding,
            limit,
            ..Mode::plain(format)
        }
    }

    pub(super) fn float(&mut self, format: Float, paired: bool) -> Decoded {
        let mode = self.take_mode(format).flushing(self.take("ftz"));
        self.take_any(&["approx", "full"]);
        if format == F64 && mode.rounding != Rounding::Nearest {
            return Err("directed rounding of f64 is not supported".into());
        }
        let sign = format.sign()
            | if paired {
                format.sign() << format.bits()
            } else {
                0
            };
        let propagate = matches!(self.name, "min" | "max") && self.take("NaN");
        let unary =
            |function: fn(f64) -> f64| self.arithmetic(mode, paired, move |[a]| function(a));
        match self.name {
            // The commonest instructions use the host's own.
            "add" if format == F32 && mode.is_plain() => self.single(|a, b| a + b),
            "mul" if format == F32 && mode.is_plain() => self.single(|a, b| a * b),
            "add" => self.arithmetic(mode, paired, move |[a, b]| mode.sum(a, b)),
            "sub" => self.arithmetic(mode, paired, move |[a, b]| mode.sum(a, -b)),
            "mul" => self.arithmetic(mode, paired, |[a, b]| a * b),
            "div" => self.arithmetic(mode, paired, |[a, b]| a / b),
            "fma" | "mad" if format == F64 => {
                self.arithmetic(mode, paired, |[a, b, c]| a.mul_add(b, c))
            }
            "fma" | "mad" => self.arithmetic(mode, paired, move |[a, b, c]| mode.sum(a * b, c)),
            "min" => self.arithmetic(mode, paired, move |[a, b]| minimum(a, b, propagate)),
            "max" => self.arithmetic(mode, paired, move |[a, b]| -minimum(-a, -b, propagate)),
            "neg" if mode.is_plain() => self.map(move |[a]| a ^ sign),
            "abs" if mode.is_plain() => self.map(move |[a]| a & !sign),
            "copysign" => self.map(move |[a, b]| a & sign | b & !sign),
            "neg" => unary(|a| -a),
            "abs" => unary(f64::abs),
            "sqrt" => unary(f64::sqrt),
            "rsqrt" => unary(|a| a.sqrt().recip()),
            "rcp" => unary(f64::recip),
            "ex2" => unary(f64::exp2),
            "lg2" => unary(f64::log2),
            "sin" => unary(f64::sin),
            "cos" => unary(f64::cos),
            "tanh" => unary(f64::tanh),
            "testp" => {
                let test: fn(f64) -> bool =
                    match self.take_any(&["finite", "infinite", "number", "notanumber"]) {
                        Some("finite") => f64::is_finite,
                        Some("infinite") => f64::is_infinite,
                        Some("number") => |a| !a.is_nan(),
                        _ => f64::is_nan,
                    };
                self.map(move |[a]| test(mode.read(a)).into())
            }
            _ => unknown(),
        }
    }

    fn single(&self, function: impl Fn(f32, f32) -> f32 + Send + Sync + 'static) -> Decoded {
        self.map(
            move |[a, b]| match function(f32::from_bits(a as u32), f32::from_bits(b as u32)) {
                result if result.is_nan() => F32.sign() - 1,
                result => result.to_bits().into(),
            },
        )
    }

    fn arithmetic<const N: usize>(
        &self,
        mode: Mode,
        paired: bool,
        function: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
    ) -> Decoded {
        self.map(move |operands: [u64; N]| {
            let half =
                |shift: u32| mode.write(function(operands.map(|a| mode.read(a >> shift)))) << shift;
            if paired {
                half(0) | half(mode.format.bits())
            } else {
                half(0)
            }
        })
    }
}
