//! From an operation to a transfer of the message engine.

use super::buffers::View;
use super::messages::{Envelope, Pattern, Receive, Room, Send, Status, Transfer};
use super::operation::{Operation, Partner};
use crate::control::World;
use crate::types::call::{Collective, Memory};
use crate::types::element::Element;
use crate::types::error::{Error, Result};

/// Checks a send or a receive of a host buffer. The result refers to the memory that `operation` borrows.
#[inline(always)]
pub(crate) fn of(operation: &Operation, world: &World) -> Result<Transfer> {
    if !operation.is_message() {
        return Err(not_a_message(operation));
    }
    let buffers = &operation.buffers;
    let transfer = match operation.partner {
        Partner::To(to) => {
            let view = buffers.input().ok_or_else(|| lacks("an input", world))?;
            Transfer::Send(Send {
                to,
                envelope: Envelope {
                    tag: operation.tag,
                    format: view.format,
                    len: view.len,
                },
                address: view.address,
                may_overlap: view.is_raw,
            })
        }
        partner => {
            let view = buffers.output.as_ref();
            let view = view.ok_or_else(|| lacks("an output", world))?;
            Transfer::Receive(receive(view, partner, operation.tag))
        }
    };
    check_rank(transfer.peer(), world)?;
    Ok(transfer)
}

#[inline(always)]
fn receive(view: &View, partner: Partner, tag: u64) -> Receive {
    let View { address, len, .. } = *view;
    let exact = Receive {
        pattern: Pattern {
            source: partner.rank(),
            tag: Some(tag),
        },
        format: view.format,
        room: Room::Exactly { address, len },
        status: None,
        may_overlap: view.is_raw,
    };
    let Partner::Matching {
        any_tag, status, ..
    } = partner
    else {
        return exact;
    };
    Receive {
        pattern: Pattern {
            tag: exact.pattern.tag.filter(|_| !any_tag),
            ..exact.pattern
        },
        room: Room::UpTo { address, len },
        status: Some(status),
        ..exact
    }
}

/// A receive that gives `vector` the length of its message.
pub(crate) fn resizing<T: Element>(
    vector: &mut Vec<T>,
    pattern: Pattern,
    status: &mut Status,
) -> Transfer {
    /// # Safety
    /// `vector` is the address of a `Vec<T>` that nothing else uses.
    unsafe fn resize<T: Element>(vector: usize, len: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        let vector = unsafe { &mut *(vector as *mut Vec<T>) };
        super::buffers::resize(vector, len).ok()?;
        Some(vector.as_mut_ptr() as usize)
    }

    Transfer::Receive(Receive {
        pattern,
        format: T::FORMAT,
        room: Room::Resizable {
            vector: std::ptr::from_mut(vector) as usize,
            resize: resize::<T>,
        },
        status: Some(std::ptr::from_mut(status) as usize),
        may_overlap: false,
    })
}

#[inline(always)]
pub(crate) fn check_rank(rank: Option<usize>, world: &World) -> Result<()> {
    match rank {
        Some(rank) if rank >= world.size() => Err(no_such_rank(rank, world.size())),
        _ => Ok(()),
    }
}

#[cold]
fn no_such_rank(rank: usize, ranks: usize) -> Error {
    let call = Collective::SendReceive;
    Error::Invalid(format!(
        "{call}: there is no rank {rank} among {ranks} ranks"
    ))
}

#[cold]
fn lacks(buffer: &str, world: &World) -> Error {
    let call = Collective::SendReceive;
    Error::Invalid(format!(
        "{call}: rank {} needs {buffer} buffer",
        world.rank()
    ))
}

#[cold]
fn not_a_message(operation: &Operation) -> Error {
    let memory = match operation.buffers.touch_a_device() {
        true => Memory::Device,
        false => Memory::Host,
    };
    Error::Invalid(format!(
        "this call takes sends and receives of host buffers, not {} in {memory} memory",
        operation.collective
    ))
}
