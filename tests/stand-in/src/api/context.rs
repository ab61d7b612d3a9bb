//! Primary contexts, the context stack and peer access.

use super::{Out, put};
use crate::driver::{CONTEXT_STACK, Context, Driver, current_context};
use crate::handles::{Device, Handle};
use crate::status::{Result, Status, require};

const FIRST_CONTEXT: Handle = 0x100;

pub fn handle_of(device: Device) -> Handle {
    FIRST_CONTEXT + device
}

impl Driver {
    pub(super) fn context(&self, handle: Handle) -> Result<Device> {
        let device = handle.wrapping_sub(FIRST_CONTEXT);
        require!(
            device < self.contexts.len(),
            InvalidContext,
            "{handle:#x} is not a context"
        );
        Ok(device)
    }

    /// Forgets an idle context's objects, its fault and its peers.
    fn reset(&mut self, device: Device) {
        self.contexts[device] = Context::default();
        for context in &mut self.contexts {
            context.peers.remove(&device);
        }
        self.memory.remove(|region| region.owner == device);
        self.streams.retain(|_, stream| stream.device != device);
        self.events.retain(|_, event| event.device != device);
        self.modules.retain(|_, module| module.device != device);
        self.functions
            .retain(|_, function| self.modules.contains_key(&function.module));
    }
}

entry_points! {
    fn cuDevicePrimaryCtxRetain(driver, context: Out<Handle>, device: i32) {
        let device = driver.device(device)?;
        driver.contexts[device].retained += 1;
        put(context, handle_of(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: i32) {
        let device = driver.device(device)?;
        while driver.contexts[device].retained == 1 && !driver.outstanding(device).is_empty() {
            driver.drain(device);
        }
        match driver.contexts[device].retained {
            0 => return Err(Status::InvalidContext.because("the context is not retained")),
            1 => driver.reset(device),
            _ => driver.contexts[device].retained -= 1,
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(driver, device: i32, flags: Out<u32>, active: Out<i32>) {
        put(flags, 0)?;
        put(active, (driver.contexts[driver.device(device)?].retained > 0).into())
    }

    fn cuCtxGetCurrent(_driver, context: Out<Handle>) {
        put(context, current_context().map_or(0, handle_of))
    }

    fn cuCtxSetCurrent(driver, context: Handle) {
        let device = (context != 0).then(|| driver.context(context)).transpose()?;
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(device);
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(driver, context: Handle) {
        let device = driver.context(context)?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(device));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(_driver, context: Out<Handle>) {
        let device = CONTEXT_STACK.with_borrow_mut(|stack| stack.pop()).ok_or(Status::InvalidContext)?;
        put(context, handle_of(device)).or(Ok(()))
    }

    fn cuCtxGetDevice(driver, device: Out<i32>) {
        put(device, driver.current()? as i32)
    }

    /// The flags only say how the host waits.
    fn cuCtxSetFlags(driver, _flags: u32) {
        driver.current().map(drop)
    }

    fn cuCtxGetStreamPriorityRange(driver, least: Out<i32>, greatest: Out<i32>) {
        driver.current()?;
        put(least, 0).and(put(greatest, 0)).or(Ok(()))
    }

    fn cuCtxSynchronize(driver) {
        let device = driver.current()?;
        let mut streams = driver.streams.values().filter(|stream| stream.device == device);
        if let Some(position) = streams.find_map(|stream| stream.capture.as_ref()) {
            let reason = "the context was synchronised while one of its streams is capturing";
            return Err(driver.invalidate(position.capture, Status::CaptureUnsupported, reason));
        }
        driver.drain(device);
        driver.healthy(device).map(drop)
    }

    fn cuCtxEnablePeerAccess(driver, peer: Handle, flags: u32) {
        let device = driver.current()?;
        let peer = driver.healthy(driver.context(peer)?)?;
        require!(flags == 0, InvalidValue, "peer access takes no flags");
        let possible = driver.settings.can_access_peer(device, peer);
        require!(possible, PeerAccessUnsupported, "device {device} cannot have device {peer} as a peer");
        driver.contexts[device].peers.insert(peer).then_some(()).ok_or(Status::PeerAccessAlreadyEnabled)
    }

    fn cuCtxDisablePeerAccess(driver, peer: Handle) {
        let device = driver.current()?;
        let peer = driver.context(peer)?;
        driver.contexts[device].peers.remove(&peer).then_some(()).ok_or(Status::PeerAccessNotEnabled)
    }
}
