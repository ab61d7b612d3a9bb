//! Which memory a device can reach.

use super::state::Driver;
use crate::handles::Device;
use crate::memory::{Kind, Place, Region, is_device_address};
use crate::settings::Peers;
use crate::status::{Fault, Status};

impl Driver {
    /// The place that a kernel or a stream memory operation on `device` reaches at `address`.
    pub fn reach(
        &self,
        device: Device,
        address: u64,
        len: usize,
    ) -> std::result::Result<Place, Fault> {
        let mut place = self.permitted(device, address, len)?;
        if let Some(home) = place.region.home()
            && home != device
            && self.settings.peers == Peers::Broken
        {
            place.region = place.region.decoy(home).clone();
        }
        Ok(place)
    }

    fn permitted(
        &self,
        device: Device,
        address: u64,
        len: usize,
    ) -> std::result::Result<Place, Fault> {
        let place = self.memory.span(address, len)?;
        let Region { kind, owner, .. } = &*place.region;
        let obstacle = match kind {
            Kind::Registered if !is_device_address(address) => {
                "the host's address of registered memory"
            }
            Kind::Pinned | Kind::Registered => return Ok(place),
            _ if *owner == device => return Ok(place),
            Kind::Plain(_) if self.contexts[device].peers.contains(owner) => return Ok(place),
            Kind::Plain(_) => "on another device, and peer access is not enabled",
            Kind::Pool if self.contexts[device].pools.contains(owner) => return Ok(place),
            Kind::Pool => "in another device's pool, which peer access does not cover",
            Kind::Imported { .. } => "imported by another device's context",
        };
        Err(Fault(
            Status::IllegalAddress,
            format!("device {device} cannot reach {address:#x}: it is {obstacle}"),
        ))
    }
}
