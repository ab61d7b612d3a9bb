//! Translates the arguments of a C call into the parts of an [`Operation`], and runs it.

use std::ffi::{c_int, c_void};

use ringfold::raw::{Buffers, Format};
use ringfold::{Memory, Operation, View};

use crate::nccl::abi::{self, RawStream};
use crate::nccl::group::Direction;
use crate::nccl::handle::{Comm, Handle, Membership};
use crate::nccl::loader::DriverCheck;
use crate::nccl::operators::CallOperator;
use crate::nccl::status::{Failure, Outcome};
use crate::nccl::{gpu, group};

pub type Pointer = *const c_void;

/// A buffer as the caller passed it. It holds `parts` times the call's count.
#[derive(Clone, Copy)]
pub struct Argument {
    pointer: Pointer,
    parts: usize,
}

/// A buffer that has passed the checks. Unlike a [`View`] it is plain numbers, which stay in registers
/// until the operation is made. Moving views around would cost more than a short call does.
#[derive(Clone, Copy)]
pub struct Region {
    address: usize,
    len: usize,
    format: Format,
    memory: Memory,
}

/// A call's input and output. Each is `None` if this rank does not use it.
#[derive(Clone, Copy)]
pub struct Regions {
    pub input: Option<Region>,
    pub output: Option<Region>,
}

impl Region {
    #[inline(always)]
    fn view(self) -> View<'static> {
        // SAFETY: NCCL's contract: the buffer holds `len` elements, and the caller leaves it alone until the
        // call or its group has ended and the stream has passed it. The driver said what memory it is.
        unsafe { View::from_raw(self.address, self.len, self.format, self.memory) }
    }
}

impl Regions {
    #[inline(always)]
    pub fn buffers(self) -> Buffers<'static> {
        Buffers::new(self.input.map(Region::view), self.output.map(Region::view))
    }

    /// Puts both buffers in host memory. They are empty.
    pub fn on_host(mut self) -> Self {
        for region in self.input.iter_mut().chain(&mut self.output) {
            region.memory = Memory::Host;
        }
        self
    }

    /// For uneven calls. An empty buffer may be NULL, so it is taken to be in the other buffer's memory.
    pub fn with_empty_beside_other(mut self) -> Self {
        if let (Some(input), Some(output)) = (&mut self.input, &mut self.output) {
            if input.len == 0 {
                input.memory = output.memory;
            } else if output.len == 0 {
                output.memory = input.memory;
            }
        }
        self
    }
}

/// A call that is being translated.
pub struct Call {
    handle: &'static Handle,
    pub membership: Membership,
    /// The type that the caller's counts are in.
    datatype: Format,
    /// The record that the call's operator works on, if it has one. That is then the operation's element.
    record: Option<Format>,
    stream: RawStream,
    driver: DriverCheck,
}

impl Call {
    #[inline(always)]
    pub fn root(&self, root: c_int) -> Outcome<usize> {
        abi::rank_among("root", root, self.membership.size)
    }

    #[inline(always)]
    pub fn peer(&self, peer: c_int, direction: Direction) -> Outcome<usize> {
        let peer = abi::rank_among("peer", peer, self.membership.size)?;
        if peer == self.membership.rank {
            group::count_transfer_with_self(self.handle, direction)?;
        }
        Ok(peer)
    }

    /// Looks up the call's operator. This comes before any count is read, as it decides what an element is.
    #[inline(always)]
    pub fn operator(&mut self, op: c_int) -> Outcome<CallOperator> {
        let operator = self.handle.operators.find(op, self.datatype)?;
        self.record = operator.record();
        Ok(operator)
    }

    /// How many of the operation's elements a count of the caller's type makes.
    #[inline(always)]
    pub fn elements(&self, count: usize) -> Outcome<usize> {
        match self.record {
            None => Ok(count),
            Some(record) => whole_records(count, self.datatype, record),
        }
    }

    /// A buffer of `count` elements.
    #[inline(always)]
    pub fn one(&self, pointer: Pointer) -> Option<Argument> {
        Some(Argument { pointer, parts: 1 })
    }

    /// A buffer of `count` elements for each rank.
    #[inline(always)]
    pub fn each(&self, pointer: Pointer) -> Option<Argument> {
        let parts = self.membership.size;
        Some(Argument { pointer, parts })
    }

    /// A buffer that only the root uses.
    #[inline(always)]
    pub fn at_root(&self, root: usize, argument: Option<Argument>) -> Option<Argument> {
        argument.filter(|_| root == self.membership.rank)
    }

    #[inline(always)]
    pub fn regions(
        &self,
        count: usize,
        send: Option<Argument>,
        receive: Option<Argument>,
    ) -> Outcome<Regions> {
        let count = self.elements(count)?;
        Ok(Regions {
            input: self.region_if_used("sendbuff", count, send)?,
            output: self.region_if_used("recvbuff", count, receive)?,
        })
    }

    #[inline(always)]
    fn region_if_used(
        &self,
        name: &str,
        count: usize,
        argument: Option<Argument>,
    ) -> Outcome<Option<Region>> {
        let Some(Argument { pointer, parts }) = argument else {
            return Ok(None);
        };
        let region = self.region(name, pointer, count.saturating_mul(parts))?;
        Ok(Some(region))
    }

    /// Checks a buffer of `len` of the operation's elements, and finds out what memory it is in.
    #[inline(always)]
    pub fn region(&self, name: &str, pointer: Pointer, len: usize) -> Outcome<Region> {
        let format = self.record.unwrap_or(self.datatype);
        let address = pointer as usize;
        let end = len
            .checked_mul(format.size())
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .and_then(|bytes| bytes.checked_add(address));
        if end.is_none() {
            return Err(too_large(name));
        }
        abi::given(name, (len == 0 || !pointer.is_null()).then_some(()))?;
        let device = self.handle.attributes.device;
        let (address, memory) = match len {
            // An empty buffer may be NULL, so its memory is decided by something that all ranks know.
            0 if self.membership.all_have_gpus => (0, Memory::Device),
            0 => (address, Memory::Host),
            _ if device.is_none() && !self.driver.may_be_cuda_memory(address) => {
                (address, Memory::Host)
            }
            _ => gpu::locate(device, address, self.stream)?,
        };
        Ok(Region {
            address,
            len,
            format,
            memory,
        })
    }

    /// Runs the operation, or adds it to the open group.
    #[inline(always)]
    pub fn run(&self, make: impl FnOnce() -> Operation<'static>) -> Outcome {
        if self.handle.attributes.device.is_some() || group::is_open() {
            let operation = make().on(gpu::stream(self.stream));
            return run_or_queue(self.handle, operation);
        }
        self.handle.run(make)
    }
}

fn whole_records(count: usize, datatype: Format, record: Format) -> Outcome<usize> {
    let bytes = count.checked_mul(datatype.size());
    let bytes = bytes.ok_or_else(|| too_large("the buffer"))?;
    if !bytes.is_multiple_of(record.size()) {
        return Err(Failure::argument(format_args!(
            "a count of {count} × {datatype} is not a whole number of the operator's records of {} bytes",
            record.size()
        )));
    }
    Ok(bytes / record.size())
}

#[cold]
fn too_large(name: &str) -> Failure {
    Failure::argument(format_args!(
        "the count is too large for {name} to fit in memory"
    ))
}

#[inline(never)]
fn run_or_queue(handle: &'static Handle, operation: Operation<'static>) -> Outcome {
    match group::is_open() {
        true => group::queue(handle, operation),
        false => handle.run(|| operation),
    }
}

/// Checks what all calls have in common, and leaves the rest to `finish`.
#[inline(always)]
pub fn submit(
    comm: Comm,
    datatype: c_int,
    stream: RawStream,
    finish: impl FnOnce(&mut Call) -> Outcome,
) -> Outcome {
    group::member(|| {
        let (handle, membership) = Handle::usable(comm)?;
        handle.admit_operation()?;
        finish(&mut Call {
            handle,
            membership,
            datatype: abi::format(datatype)?,
            record: None,
            driver: DriverCheck::now(),
            stream,
        })
    })
}
