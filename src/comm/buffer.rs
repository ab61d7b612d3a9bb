//! Buffers: how slices, vectors and device memory reach a call, with their types erased on the way.

use half::{bf16, f16};

pub use crate::runtime::buffers::{Buffers, View};
use crate::types::call::Memory;
use crate::types::element::{Complex, Element, F8E4M3, F8E5M2, Indexed, IndexedBy};
use sealed::Internal;

/// Memory that a call can read: a slice, array, vector or boxed slice, a single number, a [`Container`] of your
/// own, or one of cudarc's slices or views.
///
/// A shared reference never becomes an output:
///
/// ```compile_fail,E0061
/// # use ringfold::Buffer;
/// # use ringfold::raw::Buffers;
/// Buffers::in_place([1.0_f32; 4].view());
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer",
    note = "a buffer is a slice, array, vector or single number; for a container of your own, implement `ringfold::Container`"
)]
pub trait Buffer: sealed::Sealed {
    /// The type of its elements.
    type Element: Element;

    #[doc(hidden)]
    fn view(&self, _: Internal) -> View<'_>;
}

/// Memory that a call can also write.
pub trait BufferMut: Buffer {
    #[doc(hidden)]
    fn view_mut(&mut self, _: Internal) -> View<'_>;
}

pub(crate) mod sealed {
    pub trait Sealed {}

    /// Keeps other crates from calling `view`: they could pass the view of a shared reference as an output.
    pub struct Internal;
}

/// Makes a type whose elements lie side by side in host memory a [`Buffer`].
///
/// ```
/// struct Matrix {
///     columns: usize,
///     values: Vec<f32>,
/// }
///
/// impl ringfold::Container for Matrix {
///     type Element = f32;
///
///     fn elements(&self) -> &[f32] {
///         &self.values
///     }
///
///     fn elements_mut(&mut self) -> &mut [f32] {
///         &mut self.values
///     }
/// }
///
/// # let mut comm = ringfold::Communicator::from_env()?;
/// let mut matrix = Matrix { columns: 2, values: vec![1.0; 4] };
/// comm.all_reduce(&mut matrix, ringfold::Sum)?;
/// # Ok::<(), ringfold::Error>(())
/// ```
pub trait Container {
    /// The type of its elements.
    type Element: Element;

    /// All its elements.
    fn elements(&self) -> &[Self::Element];

    /// The same, to write.
    fn elements_mut(&mut self) -> &mut [Self::Element];
}

#[diagnostic::do_not_recommend]
impl<C: Container + ?Sized> sealed::Sealed for C {}

#[diagnostic::do_not_recommend]
impl<C: Container + ?Sized> Buffer for C {
    type Element = C::Element;

    #[inline]
    fn view(&self, _: Internal) -> View<'_> {
        let elements = self.elements();
        let address = elements.as_ptr() as usize;
        View::new(address, elements.len(), C::Element::FORMAT, Memory::Host)
    }
}

#[diagnostic::do_not_recommend]
impl<C: Container + ?Sized> BufferMut for C {
    #[inline]
    fn view_mut(&mut self, _: Internal) -> View<'_> {
        let elements = self.elements_mut();
        let address = elements.as_mut_ptr() as usize;
        View::new(address, elements.len(), C::Element::FORMAT, Memory::Host)
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $type:ty => $element:ty, $as_slice:path, $as_mut_slice:path;)*) => {$(
        impl<$($generics)*> Container for $type {
            type Element = $element;

            #[inline]
            fn elements(&self) -> &[$element] {
                $as_slice(self)
            }

            #[inline]
            fn elements_mut(&mut self) -> &mut [$element] {
                $as_mut_slice(self)
            }
        }
    )*};
}

containers! {
    [T: Element] [T] => T, AsRef::as_ref, AsMut::as_mut;
    [T: Element] &mut [T] => T, AsRef::as_ref, AsMut::as_mut;
    [T: Element] Vec<T> => T, AsRef::as_ref, AsMut::as_mut;
    [T: Element] Box<[T]> => T, AsRef::as_ref, AsMut::as_mut;
    [T: Element, const N: usize] [T; N] => T, AsRef::as_ref, AsMut::as_mut;
}

/// A single number is a buffer of one element.
macro_rules! single_elements {
    ($($type:ty),*) => {
        containers! { $([] $type => $type, std::slice::from_ref, std::slice::from_mut;)* }
    };
}

single_elements!(i8, u8, i16, u16, i32, u32, i64, u64, isize, usize, bool);
single_elements!(
    f16,
    bf16,
    f32,
    f64,
    F8E4M3,
    F8E5M2,
    Complex<f32>,
    Complex<f64>
);

containers! {
    [T: IndexedBy<I>, I: Element] Indexed<T, I> => Self, std::slice::from_ref, std::slice::from_mut;
}

/// A separate buffer for each rank's part, in place of one buffer that holds all the parts.
///
/// It can be the output of a gather or an all-gather, the input of a scatter or a reduce-scatter, and either
/// side of an all-to-all. The call is the same otherwise, so other ranks may pass one buffer.
///
/// ```
/// # use ringfold::Separate;
/// # let mut comm = ringfold::Communicator::from_env()?;
/// let mut parts = vec![vec![0_u32; 3]; comm.size()];
/// comm.all_gather((&[comm.rank() as u32; 3], Separate(&mut parts)))?;
/// assert_eq!(parts[0], [0; 3]);
/// # Ok::<(), ringfold::Error>(())
/// ```
#[derive(Debug)]
pub struct Separate<P>(pub P);

fn views<'a, A: Buffer + ?Sized + 'a>(parts: impl IntoIterator<Item = &'a A>) -> Vec<View<'a>> {
    parts.into_iter().map(|part| part.view(Internal)).collect()
}

fn views_mut<'a, B: BufferMut + ?Sized + 'a>(
    parts: impl IntoIterator<Item = &'a mut B>,
) -> Vec<View<'a>> {
    parts
        .into_iter()
        .map(|part| part.view_mut(Internal))
        .collect()
}

/// The buffers of a call, as one argument.
///
/// | Argument | Meaning |
/// |---|---|
/// | `(&input, &mut output)` | out of place; the input is never written |
/// | `&mut buffer` | in place |
/// | `&input` | no output: for a send, and away from the root of a reduce or gather |
/// | `(&input, Separate(&mut parts))`, `(Separate(&parts), &mut output)` | a [separate](Separate) buffer for each rank's part |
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

/// The forms of [`IntoBuffers`] that can have an output: all but `&input`.
///
/// ```compile_fail,E0277
/// # let mut comm = ringfold::Communicator::from_env()?;
/// comm.all_reduce(&[1.0_f32; 4], ringfold::Sum)?;
/// # Ok::<(), ringfold::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "this call writes its result on every rank, but `{Self}` has no output",
    label = "write `(&input, &mut output)` as one argument, or `&mut buffer` to work in place"
)]
pub trait WithOutput<'a>: IntoBuffers<'a> {}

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

macro_rules! with_output {
    ($([$($generics:tt)*] $pattern:tt: $type:ty => $element:ty, $buffers:expr;)*) => {$(
        into_buffers! { [$($generics)*] $pattern: $type => $element, $buffers; }

        #[diagnostic::do_not_recommend]
        impl<'a, $($generics)*> WithOutput<'a> for $type {}
    )*};
}

into_buffers! {
    [A: Buffer + ?Sized] input: &'a A => A::Element, Buffers::new(Some(input.view(Internal)), None);
}

with_output! {
    [] buffers: Buffers<'a> => Untyped, buffers;
    [B: BufferMut + ?Sized] buffer: &'a mut B => B::Element, Buffers::in_place(buffer.view_mut(Internal));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (&'a A, &'a mut B) => A::Element,
        Buffers::new(Some(input.view(Internal)), Some(output.view_mut(Internal)));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (&'a A, Option<&'a mut B>) => A::Element,
        Buffers::new(Some(input.view(Internal)), output.map(|output| output.view_mut(Internal)));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized]
        (input, output): (Option<&'a A>, &'a mut B) => A::Element,
        Buffers::new(input.map(|input| input.view(Internal)), Some(output.view_mut(Internal)));
    [A: Buffer + ?Sized, B: BufferMut<Element = A::Element> + ?Sized + 'a, Q: IntoIterator<Item = &'a mut B>]
        (input, outputs): (&'a A, Separate<Q>) => A::Element,
        Buffers::new(Some(input.view(Internal)), None).with_output_parts(views_mut(outputs.0));
    [A: Buffer + ?Sized + 'a, B: BufferMut<Element = A::Element> + ?Sized, P: IntoIterator<Item = &'a A>]
        (inputs, output): (Separate<P>, &'a mut B) => A::Element,
        Buffers::new(None, Some(output.view_mut(Internal))).with_input_parts(views(inputs.0));
    [A: Buffer + ?Sized + 'a, B: BufferMut<Element = A::Element> + ?Sized + 'a,
        P: IntoIterator<Item = &'a A>, Q: IntoIterator<Item = &'a mut B>]
        (inputs, outputs): (Separate<P>, Separate<Q>) => A::Element,
        Buffers::new(None, None).with_input_parts(views(inputs.0)).with_output_parts(views_mut(outputs.0));
}
