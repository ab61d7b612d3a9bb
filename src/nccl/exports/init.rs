//! Making communicators.

use std::ffi::c_int;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Release;

use ringfold::{Communicator, Config, Joining, UniqueId, cuda};

use crate::nccl::abi::{self, CommConfig, EncryptionConfig, Id, Out};
use crate::nccl::group;
use crate::nccl::handle::{Attributes, Comm, Handle};
use crate::nccl::settings::{self, variables};
use crate::nccl::status::{Failure, Outcome, Progress};

/// `ncclComm_t *`. Another thread may read it while the call that fills it is still waiting, to abort that.
pub type NewComm = Option<&'static AtomicPtr<Handle>>;

fn store(out: &AtomicPtr<Handle>, comm: Comm) {
    out.store(
        comm.map_or(std::ptr::null_mut(), |handle| {
            std::ptr::from_ref(handle).cast_mut()
        }),
        Release,
    );
}

/// Sets the caller's variable for the new communicator to NULL.
pub(super) fn clear(out: NewComm) -> Outcome<&'static AtomicPtr<Handle>> {
    abi::given("the pointer to the new communicator", out).inspect(|out| store(out, None))
}

/// Gives the caller a handle at once. If the call `blocks`, it or its group waits for the joining.
pub(super) fn hand_over(
    out: &'static AtomicPtr<Handle>,
    joining: Joining,
    attributes: Attributes,
    blocks: bool,
) -> Outcome<Progress> {
    let is_grouped = group::is_open();
    if is_grouped && blocks {
        group::wait_for(joining.monitor());
    }
    let handle = Handle::joining(joining, attributes);
    store(out, Some(handle));
    let ended = group::finish(move |goes_ahead| match (goes_ahead, blocks) {
        (false, _) => {
            handle.interrupt();
            Ok(Progress::Done)
        }
        (true, false) => Ok(Progress::Pending),
        (true, true) => handle
            .wait_until_joined()
            .map(|_| Progress::Done)
            .inspect_err(|_| {
                // At the end of a group `out` may no longer exist. The caller has the handle, and can abort it.
                if !is_grouped {
                    store(out, None);
                    let _ = handle.abort();
                }
            }),
    })?;
    Ok(if blocks { ended } else { Progress::Pending })
}

/// Makes a communicator that has no parent, on the current GPU if there is one.
pub(super) fn init(
    out: NewComm,
    config: CommConfig,
    begin: impl FnOnce(&Config) -> Outcome<Joining>,
) -> Outcome<Progress> {
    group::member(|| {
        let out = clear(out)?;
        let blocking = settings::blocking(config.blocking()?.unwrap_or(true))?;
        let mut config = settings::config()?;
        config.device = cuda::implied_device()?;
        group::admit_new_communicator(blocking)?;
        hand_over(
            out,
            begin(&config)?,
            Attributes {
                blocking,
                device: config.device,
                has_parent: false,
            },
            blocking,
        )
    })
}

fn join(id: Id, rank: c_int, size: c_int, config: &Config) -> Outcome<Joining> {
    let size = abi::natural("nranks", size)?;
    let rank = abi::rank_among("rank", rank, size)?;
    Ok(Communicator::begin_join(
        UniqueId::from_bytes(id.0),
        rank,
        size,
        config,
    )?)
}

api!(
    fn ncclSetEncryption(config: EncryptionConfig) {
        settings::set_encryption(config.read()?);
        Ok(())
    }

    fn ncclGetUniqueId(out: Out<Id>) {
        let out = abi::given("uniqueId", out)?;
        let config = settings::config()?;
        let id = match variables::find("NCCL_COMM_ID")? {
            Some(address) => {
                UniqueId::from_address(&address.value).map_err(|error| address.error(error))?
            }
            None => UniqueId::with_config(&config)?,
        };
        out.write(Id(id.to_bytes()));
        Ok(())
    }

    fn ncclCommInitRank(out: NewComm, size: c_int, id: Id, rank: c_int) {
        init(out, CommConfig::NONE, |config| join(id, rank, size, config))
    }

    fn ncclCommInitRankConfig(out: NewComm, size: c_int, id: Id, rank: c_int, config: CommConfig) {
        init(out, config, |config| join(id, rank, size, config))
    }

    /// All ranks meet at the first id.
    fn ncclCommInitRankScalable(
        out: NewComm,
        size: c_int,
        rank: c_int,
        id_count: c_int,
        first_id: Option<&Id>,
        config: CommConfig,
    ) {
        init(out, config, |config| {
            if !(1..=size).contains(&id_count) {
                return Err(Failure::argument(format_args!(
                    "nId is {id_count}, not from 1 to {size}"
                )));
            }
            join(*abi::given("commIds", first_id)?, rank, size, config)
        })
    }

    fn ringfoldCommInitFromEnv(out: NewComm, config: CommConfig) {
        init(out, config, |config| {
            let config = config.clone();
            let join = move |cancel: &_| Communicator::from_launcher_or_cancel(&config, cancel);
            Ok(Joining::spawn(join)?)
        })
    }

    fn ncclCommInitAll(out: *const AtomicPtr<Handle>, count: c_int, devices: *const c_int) {
        group::member(|| {
            let count = abi::natural("ndev", count)?;
            // SAFETY: NCCL's contract: there is room for `count` handles.
            let out = unsafe { abi::array("comm", out, count) }?;
            // SAFETY: NCCL's contract: the list is NULL, or has `count` devices.
            let listed = unsafe { abi::array("devlist", devices, count) }.ok();
            let config = settings::config()?;
            let available = cuda::device_count()?;
            let configs = (0..count).map(|rank| {
                let device =
                    listed.map_or(Ok(rank), |listed| abi::natural("a device", listed[rank]))?;
                if device >= available {
                    return Err(Failure::argument(format_args!(
                        "there is no device {device} among {available}"
                    )));
                }
                let mut config = config.clone();
                config.device = Some(device);
                Ok(config)
            });
            let ranks = Communicator::join_all(&configs.collect::<Outcome<Vec<_>>>()?)?;
            for (out, communicator) in out.iter().zip(ranks) {
                store(out, Some(Handle::ready(communicator.into())));
            }
            Ok(())
        })
    }
);
