//! A reduction as a run-time value: the operator, and whatever it needs.

use std::fmt;
use std::sync::Arc;

use super::kind::{ElementType, Form, Format, Operator};
use super::traits::Number;
use crate::types::error::{Error, Result};

/// How to reduce the ranks' inputs. Every [`Reducer`](super::Reducer) comes down to one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reduction {
    /// An operator that needs nothing more: any but `PreMulSum` and `Custom`.
    Builtin(Operator),
    /// The sum, after this rank has multiplied its input by the factor.
    PreMulSum(Factor),
    /// The caller's own function.
    Custom(Arc<CustomReduction>),
}

impl Reduction {
    /// The operator, which all ranks must agree on.
    #[inline]
    pub fn operator(&self) -> Operator {
        match self {
            Self::Builtin(operator) => *operator,
            Self::PreMulSum(_) => Operator::PreMulSum,
            Self::Custom(_) => Operator::Custom,
        }
    }

    /// Whether two operands may change places.
    #[inline]
    pub(crate) fn commutes(&self) -> bool {
        match self {
            Self::Custom(custom) => custom.commutative,
            _ => true,
        }
    }

    /// Whether the order and grouping of the operands can change a bit of the result.
    #[inline]
    pub(crate) fn order_shows(&self, format: Format) -> bool {
        matches!(self, Self::Custom(_)) || format.kind.is_float() && self.rounds()
    }

    /// Whether a core may take longer to reduce the elements than to fetch them from another core.
    #[inline]
    pub(crate) fn is_costly(&self, format: Format) -> bool {
        matches!(self, Self::Custom(_)) || format.kind.is_float() && format.size() == 1
    }

    /// Bytes per element of a value in the given form, on a link or in scratch memory.
    ///
    /// Where narrow floats would round, a partial result is an `f32`; so is a term that its owner has scaled.
    #[inline]
    pub fn width(&self, format: Format, form: Form) -> usize {
        let accumulated = match form {
            Form::Term => matches!(self, Self::PreMulSum(_)),
            Form::Partial => self.rounds(),
            Form::Complete => false,
        };
        if accumulated && format.kind.is_narrow_float() {
            size_of::<f32>()
        } else {
            format.size()
        }
    }

    /// Whether it is built-in arithmetic that rounds when given floats.
    #[inline]
    fn rounds(&self) -> bool {
        matches!(
            self.operator(),
            Operator::Sum | Operator::Product | Operator::Mean | Operator::PreMulSum
        )
    }

    /// Checks that it is defined on elements of this format.
    #[inline]
    pub fn check(&self, format: Format) -> Result<()> {
        match self.objection(format) {
            None => Ok(()),
            Some(reason) => Err(self.refusal(format, reason)),
        }
    }

    #[inline]
    fn objection(&self, format: Format) -> Option<&'static str> {
        use Operator::*;
        if self.made_for().is_some_and(|own| own != format) {
            return Some("it was made for");
        }
        if let Self::Custom(custom) = self {
            let empty = custom.host.is_none() && custom.cuda.is_none();
            return empty.then_some("it has neither a host function nor CUDA source");
        }
        match (self.operator(), format.kind) {
            (Custom, _) => Some("it needs a function; pass a `Custom` reducer"),
            (_, ElementType::Opaque) => Some("only a custom reducer can reduce a struct"),
            (Mean | PreMulSum, ElementType::Bool) => Some("it needs integers or floats"),
            (PreMulSum, _) if matches!(self, Self::Builtin(_)) => {
                Some("it needs a factor; pass `PreMulSum`")
            }
            (BitOr | BitAnd | BitXor, kind) if kind.is_float() => Some("it needs integers or bool"),
            _ => None,
        }
    }

    /// The one format that its factor or function suits, if there is one.
    #[inline]
    fn made_for(&self) -> Option<Format> {
        match self {
            Self::Builtin(_) => None,
            Self::PreMulSum(factor) => Some(factor.format),
            Self::Custom(custom) => custom.format,
        }
    }

    #[cold]
    fn refusal(&self, format: Format, reason: &str) -> Error {
        let own = self
            .made_for()
            .filter(|&own| own != format)
            .map_or(String::new(), |own| format!(" {own}"));
        Error::Invalid(format!(
            "operator \"{}\" cannot reduce {format}: {reason}{own}",
            self.operator()
        ))
    }
}

/// What a rank multiplies its input by in a pre-multiplied sum. It has the type of the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor {
    format: Format,
    value: FactorValue,
}

/// Where the value of a [`Factor`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FactorValue {
    /// Here: the element's bits, extended with zeros.
    Host(u64),
    /// At this device address, which is read when the work runs.
    Device(u64),
}

impl Factor {
    /// A factor that is known now.
    #[inline]
    pub fn new<T: Number>(value: T) -> Self {
        // SAFETY: an `Element` has no padding, so all its bytes are initialised.
        let bytes =
            unsafe { std::slice::from_raw_parts((&raw const value).cast::<u8>(), size_of::<T>()) };
        Self::pack(T::FORMAT, bytes)
    }

    /// A factor from the bytes of one element, as they lie in memory.
    pub fn from_bytes(format: Format, bytes: &[u8]) -> Result<Self> {
        if bytes.len() != format.size() {
            let size = format.size();
            let given = bytes.len();
            return Err(Error::Invalid(format!(
                "a factor of type {format} has {size} bytes, not {given}"
            )));
        }
        let factor = Self::pack(format, bytes);
        Reduction::PreMulSum(factor).check(format).map(|()| factor)
    }

    /// A factor in a GPU's memory, read on the call's stream when the work runs.
    ///
    /// # Safety
    ///
    /// Whenever work that uses the factor runs, `address` points to an aligned element of `format`
    /// that the call's device can read.
    pub unsafe fn on_device(format: Format, address: u64) -> Self {
        Self {
            format,
            value: FactorValue::Device(address),
        }
    }

    #[inline]
    fn pack(format: Format, bytes: &[u8]) -> Self {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let big = cfg!(target_endian = "big");
        let bits = if big {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        };
        Self {
            format,
            value: FactorValue::Host(bits),
        }
    }

    /// Its type.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its value, or where to find it.
    pub fn value(&self) -> FactorValue {
        self.value
    }
}

/// Sets `left[i] = left[i] op right[i]` over two equally long arrays of whole elements, each aligned
/// to at least 16 bytes.
pub type HostFunction = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

/// A caller's reducer with its element type erased. [`Custom`](super::Custom) is the typed way to make one.
#[derive(Clone)]
pub struct CustomReduction {
    pub(crate) host: Option<Arc<HostFunction>>,
    pub(crate) cuda: Option<String>,
    pub(crate) commutative: bool,
    /// The only format that `host` may be given, if it cares.
    pub(crate) format: Option<Format>,
    /// For a reducer that the library provides, what tells it from the others in a call's signature; else 0.
    pub(crate) identity: u64,
}

impl CustomReduction {
    /// A reducer that has no function yet. Unless it is `commutative`, it is reduced in rank order.
    pub fn new(commutative: bool) -> Self {
        Self {
            host: None,
            cuda: None,
            commutative,
            format: None,
            identity: 0,
        }
    }

    /// Gives it a [`HostFunction`], for host buffers.
    pub fn with_host(self, function: impl Fn(&mut [u8], &[u8]) + Send + Sync + 'static) -> Self {
        Self {
            host: Some(Arc::new(function)),
            ..self
        }
    }

    /// Gives it a snippet of CUDA C, for device buffers.
    ///
    /// # Safety
    ///
    /// The snippet runs inside Ringfold's kernel, where it could overwrite any memory that the GPU can reach. Its
    /// `combine` must only compute a result from its operands, and that result must be a valid element.
    pub unsafe fn with_cuda(self, snippet: impl Into<String>) -> Self {
        Self {
            cuda: Some(snippet.into()),
            ..self
        }
    }
}

impl From<CustomReduction> for Reduction {
    fn from(custom: CustomReduction) -> Self {
        Self::Custom(Arc::new(custom))
    }
}

impl fmt::Debug for CustomReduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomReduction")
            .field("host", &self.host.is_some())
            .field("cuda", &self.cuda)
            .field("commutative", &self.commutative)
            .field("format", &self.format)
            .finish()
    }
}
