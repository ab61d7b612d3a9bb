//! Buffers: how slices, vectors and device memory reach a call, with their types erased on the way.

use std::marker::PhantomData;
use std::ops::Range;

use crate::types::call::Memory;
use crate::types::element::{Element, Format};
use sealed::Pass;

/// Memory that a call can read: a slice, array, vector or boxed slice, or one of cudarc's slices or views.
///
/// A shared reference never becomes an output:
///
/// ```compile_fail,E0061
/// # use ringfold::Buffer;
/// # use ringfold::raw::Buffers;
/// Buffers::in_place([1.0_f32; 4].view());
/// ```
pub trait Buffer: sealed::Sealed {
    /// The type of its elements.
    type Element: Element;

    #[doc(hidden)]
    fn view(&self, _: Pass) -> View<'_>;
}

/// Memory that a call can also write.
pub trait BufferMut: Buffer {
    #[doc(hidden)]
    fn view_mut(&mut self, _: Pass) -> View<'_>;
}

pub(crate) mod sealed {
    pub trait Sealed {}

    /// Keeps other crates from calling `view`: they could pass the view of a shared reference as an output.
    pub struct Pass;
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $type:ty,)*) => {$(
        impl<$($generics)*> sealed::Sealed for $type {}

        impl<$($generics)*> Buffer for $type {
            type Element = T;

            #[inline]
            fn view(&self, _: Pass) -> View<'_> {
                View::new(self.as_ptr() as usize, self.len(), T::FORMAT, Memory::Host)
            }
        }

        impl<$($generics)*> BufferMut for $type {
            #[inline]
            fn view_mut(&mut self, _: Pass) -> View<'_> {
                View::new(self.as_mut_ptr() as usize, self.len(), T::FORMAT, Memory::Host)
            }
        }
    )*};
}

host_buffers! {
    [T: Element] [T],
    [T: Element] &mut [T],
    [T: Element] Vec<T>,
    [T: Element] Box<[T]>,
    [T: Element, const N: usize] [T; N],
}

/// A buffer whose type is known only at run time. Bindings to other languages make these.
#[derive(Debug)]
pub struct View<'a> {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) format: Format,
    pub(crate) memory: Memory,
    #[cfg(feature = "cuda")]
    pub(crate) owner: Option<crate::cuda::Owner>,
    borrow: PhantomData<&'a ()>,
}

impl View<'_> {
    #[inline]
    pub(crate) fn new(address: usize, len: usize, format: Format, memory: Memory) -> Self {
        Self {
            address,
            len,
            format,
            memory,
            #[cfg(feature = "cuda")]
            owner: None,
            borrow: PhantomData,
        }
    }

    /// `len` elements at `address`, which needs no alignment on the host and the element's on a GPU.
    ///
    /// # Safety
    ///
    /// The memory is of the kind named and holds `len` valid elements. It stays so, and nothing else
    /// writes it, until the call that gets the view has finished: on the host when it returns, on a GPU
    /// when its stream has passed it. If that call writes it, it is writable and nothing else reads it.
    #[inline]
    pub unsafe fn from_raw(address: usize, len: usize, format: Format, memory: Memory) -> Self {
        Self::new(address, len, format, memory)
    }

    #[inline]
    pub(crate) fn overlaps(&self, other: &View) -> bool {
        let (ours, theirs) = (self.bytes(), other.bytes());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.address..self.address + self.len * self.format.size()
    }
}

/// The buffers of one call, with their types erased. See [`IntoBuffers`].
#[derive(Debug)]
pub struct Buffers<'a> {
    pub(crate) input: Option<View<'a>>,
    pub(crate) output: Option<View<'a>>,
    /// Whether the output holds the input too.
    pub(crate) in_place: bool,
}

impl<'a> Buffers<'a> {
    /// An input and an output; either may be left out on a rank that has no use for it. They may overlap
    /// only exactly as the collective's form in place would have it.
    #[inline]
    pub fn new(input: Option<View<'a>>, output: Option<View<'a>>) -> Self {
        Self {
            input,
            output,
            in_place: false,
        }
    }

    /// Whether the call is in place, by either way of saying so.
    pub(crate) fn overlap(&self) -> bool {
        let both = self.input.as_ref().zip(self.output.as_ref());
        self.in_place || both.is_some_and(|(input, output)| input.overlaps(output))
    }

    #[inline]
    pub(crate) fn touch_a_device(&self) -> bool {
        self.input
            .iter()
            .chain(&self.output)
            .any(|view| view.memory == Memory::Device)
    }

    /// One buffer as both.
    #[inline]
    pub fn in_place(buffer: View<'a>) -> Self {
        Self {
            input: None,
            output: Some(buffer),
            in_place: true,
        }
    }
}

/// The buffers of a call, as one argument.
///
/// | Argument | Meaning |
/// |---|---|
/// | `(&input, &mut output)` | out of place; the input is never written |
/// | `&mut buffer` | in place |
/// | `&input` | no output: for a send, and away from the root of a reduce or gather |
/// | `(&input, Option<&mut output>)`, `(Option<&input>, &mut output)` | one expression for the root and the other ranks |
///
/// In place, where one side has a part for each rank and the other side is one part, `buffer` is the
/// larger side and the rank's own part lies at its place within it. Away from the root of a gather or
/// scatter, `buffer` is just that part.
#[diagnostic::on_unimplemented(
    note = "pass `&mut buffer` to work in place, or `(&input, &mut output)`"
)]
pub trait IntoBuffers<'a> {
    /// The type of the elements.
    type Element;

    /// Erases the types.
    fn into_buffers(self) -> Buffers<'a>;
}

/// The elements of [`Buffers`]. The reducers that take them are [`Operator`](crate::Operator) and
/// [`Reduction`](crate::raw::Reduction), which are checked at run time.
#[derive(Debug)]
pub enum Untyped {}

macro_rules! into_buffers {
    ($([$($generics:tt)*] $pattern:tt: $type:ty => $element:ty, $buffers:expr;)*) => {$(
        impl<'a, $($generics)*> IntoBuffers<'a> for $type {
            type Element = $element;

            #[inline]
            fn into_buffers(self) -> Buffers<'a> {
                let $pattern = self;
                $buffers
            }
        }
    )*};
}

into_buffers! {
    [] buffers: Buffers<'a> => Untyped, buffers;
    [B: BufferMut + ?Sized] buffer: &'a mut B => B::Element, Buffers::in_place(buffer.view_mut(Pass));
    [A: Buffer + ?Sized] input: &'a A => A::Element, Buffers::new(Some(input.view(Pass)), None);
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (&'a A, &'a mut B) => A::Element, Buffers::new(Some(input.view(Pass)), Some(output.view_mut(Pass)));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (&'a A, Option<&'a mut B>) => A::Element, Buffers::new(Some(input.view(Pass)), output.map(|output| output.view_mut(Pass)));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (Option<&'a A>, &'a mut B) => A::Element, Buffers::new(input.map(|input| input.view(Pass)), Some(output.view_mut(Pass)));
}
