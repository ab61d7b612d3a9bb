//! Stream memory operations: waiting for a word and writing one.

use std::mem::MaybeUninit;

use crate::driver::Driver;
use crate::handles::Handle;
use crate::status::{Fault, Result, Status, require};
use crate::work::{Flag, Test, Work};

/// `CUstreamBatchMemOpParams`. Callers need set only the part that the operation uses.
#[repr(C)]
struct Operation {
    kind: u32,
    address: MaybeUninit<u64>,
    value: Value,
    flags: MaybeUninit<u32>,
    rest: MaybeUninit<[u64; 2]>,
}

#[repr(C)]
union Value {
    narrow: u32,
    wide: u64,
}

impl Operation {
    /// # Safety
    /// The fields that the operation uses must be set.
    unsafe fn work(&self) -> Result<Work> {
        let (make, size): (fn(Flag, u32) -> Result<Work>, _) = match self.kind {
            1 => (wait, 4),
            2 => (write, 4),
            4 => (wait, 8),
            5 => (write, 8),
            6 => return Ok(Work::Nothing), // a memory barrier
            kind => {
                return Err(Status::NotSupported.because(format!("stream memory operation {kind}")));
            }
        };
        // SAFETY: waits and writes use the address, the flags and the value of their own width.
        unsafe {
            let value = if size == 4 {
                self.value.narrow.into()
            } else {
                self.value.wide
            };
            make(
                Flag {
                    address: self.address.assume_init(),
                    size,
                    value,
                },
                self.flags.assume_init(),
            )
        }
    }
}

fn wait(flag: Flag, flags: u32) -> Result<Work> {
    require!(
        flags < 4,
        NotSupported,
        "wait flags {flags:#x}: these devices cannot flush remote writes"
    );
    Ok(Work::Wait(
        flag,
        [Test::AtLeast, Test::Equal, Test::And, Test::Nor][flags as usize],
    ))
}

fn write(flag: Flag, flags: u32) -> Result<Work> {
    require!(
        flags == 0,
        InvalidValue,
        "write flags {flags:#x} are not supported by the v2 calls"
    );
    Ok(Work::Write(flag))
}

/// Submits all of a batch or, if any of it is wrong, none.
fn submit(driver: &mut Driver, stream: Handle, batch: Vec<Work>) -> Result {
    if driver.settings.no_stream_waits {
        return Err(Status::NotSupported);
    }
    let stream = driver.stream(stream)?;
    for work in &batch {
        if let Work::Wait(flag, _) | Work::Write(flag) = work {
            let place = flag.locate(driver, driver.streams[&stream].device);
            place.map_err(|Fault(_, reason)| Status::InvalidValue.because(reason))?;
        }
    }
    batch
        .into_iter()
        .try_for_each(|work| driver.submit(stream, work))
}

entry_points! {
    fn cuStreamWaitValue32_v2(driver, stream: Handle, address: u64, value: u32, flags: u32) {
        submit(driver, stream, vec![wait(Flag { address, size: 4, value: value.into() }, flags)?])
    }

    fn cuStreamWaitValue64_v2(driver, stream: Handle, address: u64, value: u64, flags: u32) {
        submit(driver, stream, vec![wait(Flag { address, size: 8, value }, flags)?])
    }

    fn cuStreamWriteValue32_v2(driver, stream: Handle, address: u64, value: u32, flags: u32) {
        submit(driver, stream, vec![write(Flag { address, size: 4, value: value.into() }, flags)?])
    }

    fn cuStreamWriteValue64_v2(driver, stream: Handle, address: u64, value: u64, flags: u32) {
        submit(driver, stream, vec![write(Flag { address, size: 8, value }, flags)?])
    }

    fn cuStreamBatchMemOp_v2(driver, stream: Handle, count: u32, operations: *const Operation, flags: u32) {
        require!((1..256).contains(&count), InvalidValue, "a batch holds 1 to 255 operations, not {count}");
        require!(flags == 0 && !operations.is_null(), InvalidValue, "a batch takes an array and no flags");
        // SAFETY: the caller passes `count` operations, each with the fields that it uses.
        let batch = (0..count as usize).map(|i| unsafe { (*operations.add(i)).work() });
        submit(driver, stream, batch.collect::<Result<_>>()?)
    }
}
