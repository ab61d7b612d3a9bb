//! Reducers as types, so that an operator on the wrong elements does not compile.

use std::marker::PhantomData;
use std::sync::Arc;

use super::kind::Operator;
use super::reduction::{CustomReduction, Factor, Reduction};
use super::traits::{Bitwise, Element, Number, Scalar};
use crate::types::names::fnv1a;

/// A way to reduce elements of type `T`.
///
/// ```
/// # use ringfold::{BitXor, Reducer};
/// Reducer::<u32>::reduction(&BitXor);
/// ```
///
/// ```compile_fail,E0277
/// # use ringfold::{BitXor, Reducer};
/// Reducer::<f32>::reduction(&BitXor);
/// ```
///
/// [`Operator`] and [`Reduction`] are reducers of every type, and are checked when the call is made.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce elements of type `{T}`",
    note = "a call takes all its buffers as one argument: for an input and an output, write `(&input, &mut output)`",
    note = "keep the reducer, even if the compiler calls it an extra argument"
)]
pub trait Reducer<T> {
    /// The same as a run-time value.
    fn reduction(&self) -> Reduction;
}

impl<T, R: Reducer<T> + ?Sized> Reducer<T> for &R {
    fn reduction(&self) -> Reduction {
        R::reduction(self)
    }
}

impl<T> Reducer<T> for Operator {
    fn reduction(&self) -> Reduction {
        Reduction::Builtin(*self)
    }
}

impl<T> Reducer<T> for Reduction {
    fn reduction(&self) -> Reduction {
        self.clone()
    }
}

macro_rules! builtins {
    ($($(#[$doc:meta])* $name:ident: $class:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        impl<T: $class> Reducer<T> for $name {
            fn reduction(&self) -> Reduction {
                Reduction::Builtin(Operator::$name)
            }
        }
    )*};
}

builtins! {
    /// Addition. Integers wrap; on `bool` it is "or".
    Sum: Scalar,
    /// Multiplication. Integers wrap; on `bool` it is "and".
    Product: Scalar,
    /// The smallest. A number beats NaN, and -0 is below +0; on `bool` it is "and".
    Min: Scalar,
    /// The largest. A number beats NaN, and +0 is above -0; on `bool` it is "or".
    Max: Scalar,
    /// The sum divided by the number of ranks. For integers the sum wraps and the division truncates.
    Mean: Number,
    /// Bitwise or.
    BitOr: Bitwise,
    /// Bitwise and.
    BitAnd: Bitwise,
    /// Bitwise exclusive or.
    BitXor: Bitwise,
}

/// The sum, after each rank has multiplied its input by a factor of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PreMulSum<T>(pub T);

impl<T: Number> Reducer<T> for PreMulSum<T> {
    fn reduction(&self) -> Reduction {
        Reduction::PreMulSum(Factor::new(self.0))
    }
}

/// A reducer of your own. It must be associative, and the same on every rank.
///
/// ```
/// let farthest = ringfold::Custom::commutative(|a: i32, b: i32| a.abs().max(b.abs()));
/// let first_set = ringfold::Custom::ordered(|a: u32, b: u32| if a != 0 { a } else { b });
/// ```
#[derive(Clone, Debug)]
pub struct Custom<T> {
    erased: Arc<CustomReduction>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Element> Custom<T> {
    /// A reducer whose operands may change places.
    pub fn commutative(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::on_host(true, combine)
    }

    /// A reducer whose left operand always comes from lower ranks than its right.
    pub fn ordered(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::on_host(false, combine)
    }

    /// A reducer for device buffers only, from a snippet of CUDA C, whose operands may change places.
    ///
    /// # Safety
    ///
    /// The snippet runs inside Ringfold's kernel, where it could overwrite any memory that the GPU can reach. Its
    /// `combine` must only compute a result from its operands, and that result must be a valid element.
    pub unsafe fn cuda_commutative(snippet: impl Into<String>) -> Self {
        // SAFETY: the caller's promise.
        Self::typed(unsafe { CustomReduction::new(true).with_cuda(snippet) })
    }

    /// A reducer for device buffers only, from a snippet of CUDA C, that is reduced in rank order.
    ///
    /// # Safety
    ///
    /// The snippet runs inside Ringfold's kernel, where it could overwrite any memory that the GPU can reach. Its
    /// `combine` must only compute a result from its operands, and that result must be a valid element.
    pub unsafe fn cuda_ordered(snippet: impl Into<String>) -> Self {
        // SAFETY: the caller's promise.
        Self::typed(unsafe { CustomReduction::new(false).with_cuda(snippet) })
    }

    /// Adds the same function as a snippet of CUDA C, so that it reduces device buffers too.
    ///
    /// # Safety
    ///
    /// The snippet runs inside Ringfold's kernel, where it could overwrite any memory that the GPU can reach. Its
    /// `combine` must only compute a result from its operands, and that result must be a valid element.
    pub unsafe fn with_cuda(self, snippet: impl Into<String>) -> Self {
        // SAFETY: the caller's promise.
        Self::typed(unsafe { Arc::unwrap_or_clone(self.erased).with_cuda(snippet) })
    }

    /// A reducer that the library provides, with the same function in CUDA C.
    pub(super) fn provided(self, snippet: String) -> Reduction {
        let mut erased = Arc::unwrap_or_clone(self.erased);
        erased.identity = fnv1a(snippet.bytes());
        erased.cuda = Some(snippet);
        erased.into()
    }

    fn on_host(commutative: bool, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::typed(
            CustomReduction::new(commutative).with_host(move |left, right| {
                let size = size_of::<T>();
                for (left, right) in left.chunks_exact_mut(size).zip(right.chunks_exact(size)) {
                    let left = left.as_mut_ptr().cast::<T>();
                    let right = right.as_ptr().cast::<T>();
                    // SAFETY: each chunk is as long as a `T`. Only the reduction calls this function, and only
                    // after `Reduction::check` found the elements to be of `T::FORMAT`, so each is a `T`.
                    unsafe {
                        left.write_unaligned(combine(left.read_unaligned(), right.read_unaligned()))
                    };
                }
            }),
        )
    }

    fn typed(erased: CustomReduction) -> Self {
        Self {
            erased: Arc::new(CustomReduction {
                format: Some(T::FORMAT.for_custom_reducer()),
                ..erased
            }),
            element: PhantomData,
        }
    }
}

impl<T> Reducer<T> for Custom<T> {
    fn reduction(&self) -> Reduction {
        Reduction::Custom(Arc::clone(&self.erased))
    }
}
