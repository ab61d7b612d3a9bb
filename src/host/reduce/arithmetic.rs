//! What each operator computes, written once for every kind of vector.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::divide::Divisor;
use super::floats::Float;
use super::vector::operations::Vector;
use crate::types::element::{
    ElementType, F8E4M3, F8E5M2, FactorValue, Form, Format, Operator, Reduction,
};
use crate::types::error::{Error, Result};

/// The part of a reduction that is data and not code. Numbers are the bits of one lane.
#[derive(Clone, Copy)]
pub(super) struct Constants {
    /// Whether a partial sum is stored as an `f32` that is wider than the element.
    has_wide_partials: bool,
    scaling: Scaling,
    /// The number that `scaling` uses, or what [`Least`] flips.
    first: u64,
    /// An integer divisor's magic number, or what [`Least`] adds to a float's key.
    second: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    None,
    /// This rank's input is multiplied.
    Input,
    /// A complete sum is multiplied: by the exact reciprocal of a power of two.
    Reciprocal,
    /// A complete sum is divided.
    Quotient {
        signed: bool,
    },
}

impl Constants {
    pub const NONE: Self = Self {
        has_wide_partials: false,
        scaling: Scaling::None,
        first: 0,
        second: 0,
    };

    #[inline]
    pub fn new(format: Format, reduction: &Reduction, ranks: usize) -> Result<Self> {
        let mut constants = Self::NONE;
        constants.has_wide_partials = reduction.width(format, Form::Partial) > format.size();
        match reduction {
            Reduction::Builtin(Operator::Mean) => constants.divide_by(ranks.max(1), format),
            Reduction::Builtin(operator @ (Operator::Min | Operator::Max)) => {
                constants.order(*operator, format)
            }
            Reduction::PreMulSum(factor) => constants.multiply_by(factor.value(), format)?,
            _ => {}
        }
        Ok(constants)
    }

    fn divide_by(&mut self, ranks: usize, format: Format) {
        let kind = format.kind();
        let quotient = Scaling::Quotient {
            signed: kind.is_signed_integer(),
        };
        if !kind.is_float() {
            self.scaling = quotient;
            self.first = ranks as u64;
            self.second = Divisor::magic(ranks as u64, format.size());
            return;
        }
        let (scaling, number) = if ranks.is_power_of_two() {
            (Scaling::Reciprocal, 1.0 / ranks as f64)
        } else {
            (quotient, ranks as f64)
        };
        self.scaling = scaling;
        self.first = if kind == ElementType::F64 {
            number.to_bits()
        } else {
            (number as f32).to_bits().into()
        };
    }

    fn multiply_by(&mut self, factor: FactorValue, format: Format) -> Result<()> {
        let FactorValue::Host(bits) = factor else {
            return Err(Error::Invalid(
                "a factor in device memory cannot scale host buffers".into(),
            ));
        };
        self.scaling = Scaling::Input;
        self.first = match format.kind() {
            ElementType::F16 => f16::from_bits(bits as u16).to_f32().to_bits().into(),
            ElementType::Bf16 => bf16::from_bits(bits as u16).to_f32().to_bits().into(),
            ElementType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f32().to_bits().into(),
            ElementType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f32().to_bits().into(),
            _ => bits,
        };
        Ok(())
    }

    fn order(&mut self, operator: Operator, format: Format) {
        let kind = format.kind();
        let unsigned = !kind.is_float() && !kind.is_signed_integer();
        let sign = if unsigned { sign_bit(format.size()) } else { 0 };
        self.first = if operator == Operator::Max {
            !sign
        } else {
            sign
        };
        self.second = kind.nans_of_each_sign().wrapping_neg();
    }

    #[inline(always)]
    pub fn is_wide(&self, form: Form) -> bool {
        form == Form::Partial && self.has_wide_partials
    }

    #[inline(always)]
    pub fn factor(&self) -> Option<u64> {
        (self.scaling == Scaling::Input).then_some(self.first)
    }
}

const fn sign_bit(bytes: usize) -> u64 {
    1 << (8 * bytes - 1)
}

/// An operator on one type. A value is widened, prepared, combined with others, finished and narrowed.
pub(super) trait Arithmetic {
    /// Bytes of an accumulator.
    const LANE: usize;
    /// Bytes of an element.
    const SIZE: usize = Self::LANE;
    /// Whether it is used enough to deserve a second copy of the loop.
    const IS_COMMON: bool = false;
    /// Whether an element is the upper half of its accumulator, as a `bf16` is.
    const IS_UPPER_HALF: bool = false;

    fn combine<V: Vector>(left: V, right: V) -> V;

    /// From elements at the vector's start to accumulators.
    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements
    }

    /// Takes the place of `widen` for accumulators that were stored as they are.
    #[inline(always)]
    fn admit<V: Vector>(accumulators: V) -> V {
        accumulators
    }

    /// From accumulators to elements at the vector's start.
    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators
    }

    #[inline(always)]
    fn prepare<V: Vector, const N: usize>(
        _value: &mut [V; N],
        _factor: Option<u64>,
        _constants: &Constants,
    ) {
    }

    #[inline(always)]
    fn finish<V: Vector, const N: usize>(
        _value: &mut [V; N],
        _result: Form,
        _constants: &Constants,
    ) {
    }
}

macro_rules! bitwise {
    ($($name:ident: $method:ident,)*) => {$(
        pub(super) struct $name;

        impl Arithmetic for $name {
            const LANE: usize = 1;

            #[inline(always)]
            fn combine<V: Vector>(left: V, right: V) -> V {
                left.$method(right)
            }
        }
    )*};
}

bitwise! {
    Or: or,
    And: and,
    Xor: xor,
}

/// The wrapping sum, mean and pre-multiplied sum of `W`-byte integers, signed or not.
pub(super) struct IntegerSum<const W: usize>;

impl<const W: usize> Arithmetic for IntegerSum<W> {
    const LANE: usize = W;

    #[inline(always)]
    fn combine<V: Vector>(left: V, right: V) -> V {
        left.add::<W>(right)
    }

    #[inline(always)]
    fn prepare<V: Vector, const N: usize>(
        value: &mut [V; N],
        factor: Option<u64>,
        _constants: &Constants,
    ) {
        if let Some(factor) = factor {
            for v in value {
                *v = v.mul::<W>(v.splat::<W>(factor));
            }
        }
    }

    #[inline(always)]
    fn finish<V: Vector, const N: usize>(value: &mut [V; N], result: Form, constants: &Constants) {
        if let (Scaling::Quotient { signed }, Form::Complete) = (constants.scaling, result) {
            Divisor {
                value: constants.first,
                magic: constants.second,
                signed,
            }
            .divide::<V, W, N>(value);
        }
    }
}

/// The wrapping product of `W`-byte integers, signed or not.
pub(super) struct IntegerProduct<const W: usize>;

impl<const W: usize> Arithmetic for IntegerProduct<W> {
    const LANE: usize = W;

    #[inline(always)]
    fn combine<V: Vector>(left: V, right: V) -> V {
        left.mul::<W>(right)
    }
}

/// Minimum and maximum of every `W`-byte type, as the least of keys that are signed integers.
///
/// Flipping the sign bit orders unsigned numbers, and flipping every bit turns a maximum into a minimum.
/// Flipping the magnitude of negative floats orders floats, with -0 below +0 and the NaNs at both ends.
/// Subtracting the number of NaNs at the low end then wraps them round to the high end, where they lose.
pub(super) struct Least<const W: usize, const FLOAT: bool>;

impl<const W: usize, const FLOAT: bool> Least<W, FLOAT> {
    #[inline(always)]
    fn flip_negatives<V: Vector>(v: V) -> V {
        v.xor(
            v.splat::<W>(0)
                .if_greater::<W>(v, v.splat::<W>(!sign_bit(W)), v.splat::<W>(0)),
        )
    }
}

impl<const W: usize, const FLOAT: bool> Arithmetic for Least<W, FLOAT> {
    const LANE: usize = W;

    #[inline(always)]
    fn combine<V: Vector>(left: V, right: V) -> V {
        left.min::<W>(right)
    }

    #[inline(always)]
    fn prepare<V: Vector, const N: usize>(
        value: &mut [V; N],
        _factor: Option<u64>,
        constants: &Constants,
    ) {
        for v in value {
            let flip = v.splat::<W>(constants.first);
            *v = if FLOAT {
                Self::flip_negatives(*v)
                    .xor(flip)
                    .add::<W>(v.splat::<W>(constants.second))
            } else {
                v.xor(flip)
            };
        }
    }

    #[inline(always)]
    fn finish<V: Vector, const N: usize>(value: &mut [V; N], _result: Form, constants: &Constants) {
        for v in value {
            let flip = v.splat::<W>(constants.first);
            *v = if FLOAT {
                Self::flip_negatives(v.sub::<W>(v.splat::<W>(constants.second)).xor(flip))
            } else {
                v.xor(flip)
            };
        }
    }
}

/// The parts of an [`Arithmetic`] that follow from the float type `F`.
macro_rules! stored_as_float {
    () => {
        const LANE: usize = F::LANE;
        const SIZE: usize = F::SIZE;
        const IS_UPPER_HALF: bool = F::IS_UPPER_HALF;

        #[inline(always)]
        fn widen<V: Vector>(elements: V) -> V {
            F::widen(elements)
        }

        #[inline(always)]
        fn admit<V: Vector>(accumulators: V) -> V {
            F::admit(accumulators)
        }

        #[inline(always)]
        fn narrow<V: Vector>(accumulators: V) -> V {
            F::narrow(accumulators)
        }
    };
}

/// The sum, mean and pre-multiplied sum of floats.
pub(super) struct FloatSum<F>(PhantomData<F>);

impl<F: Float> Arithmetic for FloatSum<F> {
    stored_as_float!();
    const IS_COMMON: bool = F::SIZE > 1;

    #[inline(always)]
    fn combine<V: Vector>(left: V, right: V) -> V {
        if F::LANE == 4 {
            left.add_f32(right)
        } else {
            left.add_f64(right)
        }
    }

    #[inline(always)]
    fn prepare<V: Vector, const N: usize>(
        value: &mut [V; N],
        factor: Option<u64>,
        _constants: &Constants,
    ) {
        if let Some(factor) = factor {
            Self::multiply(value, factor);
        }
    }

    #[inline(always)]
    fn finish<V: Vector, const N: usize>(value: &mut [V; N], result: Form, constants: &Constants) {
        match (constants.scaling, result) {
            (Scaling::Reciprocal, Form::Complete) => Self::multiply(value, constants.first),
            (Scaling::Quotient { .. }, Form::Complete) => {
                let ranks = Self::splat(value[0], constants.first);
                for v in value {
                    *v = if F::LANE == 4 {
                        v.div_f32(ranks)
                    } else {
                        v.div_f64(ranks)
                    };
                }
            }
            _ => {}
        }
    }
}

impl<F: Float> FloatSum<F> {
    #[inline(always)]
    fn splat<V: Vector>(like: V, bits: u64) -> V {
        if F::LANE == 4 {
            like.splat::<4>(bits)
        } else {
            like.splat::<8>(bits)
        }
    }

    #[inline(always)]
    fn multiply<V: Vector, const N: usize>(value: &mut [V; N], factor: u64) {
        let factor = Self::splat(value[0], factor);
        for v in value {
            *v = FloatProduct::<F>::combine(*v, factor);
        }
    }
}

/// The product of floats.
pub(super) struct FloatProduct<F>(PhantomData<F>);

impl<F: Float> Arithmetic for FloatProduct<F> {
    stored_as_float!();

    #[inline(always)]
    fn combine<V: Vector>(left: V, right: V) -> V {
        if F::LANE == 4 {
            left.mul_f32(right)
        } else {
            left.mul_f64(right)
        }
    }
}
