//! Copies and fills. They block no more than the driver's "API synchronization behavior" promises.

use crate::driver::{Driver, Locked};
use crate::handles::Handle;
use crate::memory::is_device_address;
use crate::status::{Fault, Result, Status, require};
use crate::stream::LEGACY;
use crate::work::{End, Work};

/// An address, and where the name of the call says that it is.
#[derive(Clone, Copy)]
enum At {
    Host(u64),
    Device(u64),
    Either(u64),
}

fn invalid(Fault(_, reason): Fault) -> Status {
    Status::InvalidValue.because(reason)
}

impl Driver {
    fn end(&self, at: At, len: usize) -> Result<End> {
        let (At::Host(address) | At::Device(address) | At::Either(address)) = at;
        let on_device = is_device_address(address);
        require!(
            !(on_device && matches!(at, At::Host(_))),
            InvalidValue,
            "{address:#x} is not on the host"
        );
        if on_device
            || address == 0
            || matches!(at, At::Device(_))
            || self.memory.find(address).is_some()
        {
            self.memory
                .span(address, len)
                .map(|_| End::Known(address))
                .map_err(invalid)
        } else {
            Ok(End::Pageable(address))
        }
    }
}

/// Copies on `stream`, or as the synchronous calls do if there is none.
fn copy(driver: &mut Locked, to: At, from: At, len: usize, stream: Option<Handle>) -> Result {
    let synchronous = stream.is_none();
    let stream = driver.stream(stream.unwrap_or(LEGACY))?;
    if len == 0 {
        return Ok(());
    }
    let device = driver.streams[&stream].device;
    let to = driver.end(to, len)?;
    let from = driver.end(from, len)?;
    let on_device = |end: &End| matches!(end, End::Known(address) if is_device_address(*address));
    let blocks = match (&to, &from) {
        (End::Known(_), End::Known(_)) => synchronous && !(on_device(&to) && on_device(&from)),
        (End::Known(_), End::Pageable(address)) if on_device(&to) => {
            // The call returns once the bytes are staged, which is before they arrive.
            // SAFETY: the caller passes `len` readable bytes.
            let from = End::Staged(
                unsafe { std::slice::from_raw_parts(*address as *const u8, len) }.into(),
            );
            let earlier = driver.predecessors(stream)?;
            driver.append(stream, Vec::new(), Work::Copy { to, from, len })?;
            if synchronous {
                driver.wait_for(earlier);
            }
            return driver.healthy(device).map(drop);
        }
        _ => true,
    };
    if !blocks {
        return driver.submit(stream, Work::Copy { to, from, len });
    }
    let end = driver.append(stream, Vec::new(), Work::Copy { to, from, len })?;
    driver.wait_for([end]);
    driver.healthy(device).map(drop)
}

fn fill(driver: &mut Locked, to: u64, pattern: &[u8], count: usize, stream: Handle) -> Result {
    let stream = driver.stream(stream)?;
    if count == 0 {
        return Ok(());
    }
    require!(
        to.is_multiple_of(pattern.len() as u64),
        InvalidValue,
        "the fill at {to:#x} is misaligned"
    );
    driver
        .reach(
            driver.streams[&stream].device,
            to,
            count.saturating_mul(pattern.len()),
        )
        .map_err(invalid)?;
    driver.submit(
        stream,
        Work::Fill {
            to,
            pattern: pattern.into(),
            count,
        },
    )
}

entry_points! {
    fn cuMemcpy(driver, to: u64, from: u64, len: usize) {
        copy(driver, At::Either(to), At::Either(from), len, None)
    }

    fn cuMemcpyAsync(driver, to: u64, from: u64, len: usize, stream: Handle) {
        copy(driver, At::Either(to), At::Either(from), len, Some(stream))
    }

    fn cuMemcpyHtoD_v2(driver, to: u64, from: u64, len: usize) {
        copy(driver, At::Device(to), At::Host(from), len, None)
    }

    fn cuMemcpyHtoDAsync_v2(driver, to: u64, from: u64, len: usize, stream: Handle) {
        copy(driver, At::Device(to), At::Host(from), len, Some(stream))
    }

    fn cuMemcpyDtoH_v2(driver, to: u64, from: u64, len: usize) {
        copy(driver, At::Host(to), At::Device(from), len, None)
    }

    fn cuMemcpyDtoHAsync_v2(driver, to: u64, from: u64, len: usize, stream: Handle) {
        copy(driver, At::Host(to), At::Device(from), len, Some(stream))
    }

    fn cuMemcpyDtoD_v2(driver, to: u64, from: u64, len: usize) {
        copy(driver, At::Device(to), At::Device(from), len, None)
    }

    fn cuMemcpyDtoDAsync_v2(driver, to: u64, from: u64, len: usize, stream: Handle) {
        copy(driver, At::Device(to), At::Device(from), len, Some(stream))
    }

    fn cuMemcpyPeer(driver, to: u64, to_context: Handle, from: u64, from_context: Handle, len: usize) {
        driver.context(to_context).and(driver.context(from_context))?;
        copy(driver, At::Device(to), At::Device(from), len, None)
    }

    fn cuMemcpyPeerAsync(
        driver, to: u64, to_context: Handle, from: u64, from_context: Handle, len: usize, stream: Handle,
    ) {
        driver.context(to_context).and(driver.context(from_context))?;
        copy(driver, At::Device(to), At::Device(from), len, Some(stream))
    }

    fn cuMemsetD8_v2(driver, to: u64, value: u8, count: usize) {
        fill(driver, to, &[value], count, LEGACY)
    }

    fn cuMemsetD8Async(driver, to: u64, value: u8, count: usize, stream: Handle) {
        fill(driver, to, &[value], count, stream)
    }

    fn cuMemsetD16_v2(driver, to: u64, value: u16, count: usize) {
        fill(driver, to, &value.to_ne_bytes(), count, LEGACY)
    }

    fn cuMemsetD16Async(driver, to: u64, value: u16, count: usize, stream: Handle) {
        fill(driver, to, &value.to_ne_bytes(), count, stream)
    }

    fn cuMemsetD32_v2(driver, to: u64, value: u32, count: usize) {
        fill(driver, to, &value.to_ne_bytes(), count, LEGACY)
    }

    fn cuMemsetD32Async(driver, to: u64, value: u32, count: usize, stream: Handle) {
        fill(driver, to, &value.to_ne_bytes(), count, stream)
    }
}
