//! Checks of a call's tensors.
//!
//! The library checks lengths too, but for an async call only when it runs. PyTorch's users expect the
//! error from the call itself.

use pyo3::intern;
use pyo3::prelude::*;

use super::tensors::Tensor;
use crate::array::Array;
use crate::errors::refusal;

pub fn only<T>(items: &[T]) -> PyResult<&T> {
    match items {
        [only] => Ok(only),
        _ => Err(refusal(format!(
            "each rank passes one tensor, or one list of them, not {}",
            items.len()
        ))),
    }
}

pub fn first<T>(items: &[T]) -> PyResult<&T> {
    items
        .first()
        .ok_or_else(|| refusal("requires a non-empty tensor list"))
}

pub fn pairs<'a, A, B>(
    outputs: &'a [A],
    inputs: &'a [B],
) -> PyResult<impl Iterator<Item = (&'a A, &'a B)>> {
    if outputs.len() != inputs.len() {
        let problem = format!(
            "there are {} outputs for {} inputs",
            outputs.len(),
            inputs.len()
        );
        return Err(refusal(problem));
    }
    Ok(outputs.iter().zip(inputs))
}

pub fn check_same_type(one: &Array, other: &Array) -> PyResult<()> {
    match one.element == other.element {
        true => Ok(()),
        false => Err(refusal(
            "invalid tensor type: the tensors of the call differ in their types",
        )),
    }
}

/// Checks a list of every rank's part against this rank's `own`.
pub fn check_parts(own: &Array, parts: &[Array], rank: usize) -> PyResult<()> {
    parts
        .iter()
        .try_for_each(|part| check_same_type(own, part))?;
    let listed = parts[rank].len();
    if listed != own.len() {
        return Err(refusal(format!(
            "invalid tensor size: this rank's tensor has {} elements, but its place in the list has {listed}",
            own.len()
        )));
    }
    Ok(())
}

/// Checks that `whole` has room for just `size` of `part`.
pub fn check_equal_parts(part: &Array, whole: &Array, size: usize) -> PyResult<()> {
    check_same_type(part, whole)?;
    if part.len().checked_mul(size) != Some(whole.len()) {
        return Err(refusal(format!(
            "invalid tensor size: {} elements are not {size} parts of {}",
            whole.len(),
            part.len()
        )));
    }
    Ok(())
}

/// The elements for each rank, from the `rows` for each. No rows means equal parts.
pub fn split(size: usize, tensor: &Tensor, len: usize, rows: &[i64]) -> PyResult<Vec<usize>> {
    let shape: Vec<usize> = tensor.getattr(intern!(tensor.py(), "shape"))?.extract()?;
    let total = shape.first().copied().unwrap_or(1);
    if rows.is_empty() && total.is_multiple_of(size) {
        return Ok(vec![len / size; size]);
    }
    if rows.is_empty() {
        return Err(refusal(format!(
            "{total} rows do not divide equally among {size} ranks"
        )));
    }
    let is_valid = rows.len() == size
        && rows
            .iter()
            .all(|&count| (0..=total as i64).contains(&count))
        && rows.iter().sum::<i64>() == total as i64;
    if !is_valid {
        return Err(refusal(format!(
            "{rows:?} does not split {total} rows among {size} ranks"
        )));
    }
    let row = len / total.max(1);
    Ok(rows.iter().map(|&count| count as usize * row).collect())
}
