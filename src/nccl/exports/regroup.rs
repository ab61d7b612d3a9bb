//! Making communicators from the ranks of another.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;

use ringfold::{Communicator, Config, Error, Joining};

use crate::nccl::abi::{self, CommConfig};
use crate::nccl::exports::init::{self, NewComm};
use crate::nccl::handle::{self, Attributes, Comm, Handle};
use crate::nccl::status::{Code, Failure, Outcome, Progress};
use crate::nccl::{group, settings};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// What the new communicator will be like. With no config it is like its parent.
fn inherit(parent: &Handle, config: CommConfig) -> Outcome<Attributes> {
    let asked = if config.is_null() {
        parent.attributes.blocking
    } else {
        config.blocking()?.unwrap_or(true)
    };
    group::admit_new_communicator(parent.attributes.blocking)?;
    Ok(Attributes {
        blocking: settings::blocking(asked)?,
        device: parent.attributes.device,
        has_parent: true,
    })
}

/// Runs `make` on another thread, when the parent's turn comes.
fn derive(
    parent: &'static Handle,
    make: impl FnOnce(&mut Communicator, &Config, &AtomicBool) -> ringfold::Result<Communicator>
    + Send
    + 'static,
) -> Outcome<Joining> {
    let turn = parent.in_turn();
    Ok(Joining::spawn(|cancel| {
        turn.run(|parent| make(parent, &parent.config().clone(), cancel))
    })?)
}

/// Takes part in a split without getting a communicator.
fn split_without_color(parent: &'static Handle) -> Outcome<Progress> {
    let turn = parent.in_turn();
    let thread = handle::spawn(|| turn.run(|parent| parent.split(None, 0).map(drop)))?;
    if !parent.attributes.blocking {
        return group::finish(|_| Ok(Progress::Pending)).map(|_| Progress::Pending);
    }
    group::finish(|goes_ahead| match goes_ahead.then(|| thread.join()) {
        None => Ok(Progress::Done),
        Some(Ok(outcome)) => Ok(outcome?.into()),
        Some(Err(_)) => Err(Failure::new(
            Code::InternalError,
            "a bug in Ringfold: the split panicked",
        )),
    })
}

api!(
    fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, out: NewComm, config: CommConfig) {
        group::member(|| {
            let (parent, _) = Handle::usable(comm)?;
            let out = init::clear(out)?;
            let attributes = inherit(parent, config)?;
            if color == NO_COLOR {
                return split_without_color(parent);
            }
            let color = abi::natural("color", color)?;
            let joining = derive(parent, move |parent, config, cancel| {
                let part = parent.split_or_cancel(Some(color), key.into(), config, cancel)?;
                part.ok_or_else(|| Error::Join("a rank with a colour got no communicator".into()))
            })?;
            init::hand_over(out, joining, attributes, parent.attributes.blocking)
        })
    }

    fn ncclCommShrink(
        comm: Comm,
        excluded: *const c_int,
        count: c_int,
        out: NewComm,
        config: CommConfig,
        flags: c_int,
    ) {
        group::member(|| {
            let (parent, membership) = Handle::usable(comm)?;
            let out = init::clear(out)?;
            if !(0..=SHRINK_ABORT).contains(&flags) {
                return Err(Failure::argument(format_args!(
                    "shrinkFlags is {flags}, not 0 or 1"
                )));
            }
            // SAFETY: NCCL's contract: the list has `count` ranks. It is copied at once.
            let excluded = unsafe {
                abi::array(
                    "excludeRanksList",
                    excluded,
                    abi::natural("the count", count)?,
                )
            }?;
            let excluded = excluded
                .iter()
                .map(|&rank| abi::rank_among("an excluded rank", rank, membership.size));
            let excluded = excluded.collect::<Outcome<Vec<_>>>()?;
            if excluded.contains(&membership.rank) {
                return Err(Failure::argument(format_args!(
                    "rank {} excludes itself",
                    membership.rank
                )));
            }
            let attributes = inherit(parent, config)?;
            if flags == SHRINK_ABORT {
                parent.interrupt();
            }
            let expected =
                Vec::from_iter((0..membership.size).filter(|rank| !excluded.contains(rank)));
            let joining = derive(parent, move |parent, config, cancel| {
                let (rest, survivors) = parent.shrink_or_cancel(&excluded, config, cancel)?;
                // The caller works out who is who from its list, so it must not get other ranks than those.
                match expected.into_iter().find(|rank| !survivors.contains(rank)) {
                    Some(rank) => Err(Error::Lost {
                        rank,
                        cause: "it is gone, but not on this rank's list".into(),
                    }),
                    None => Ok(rest),
                }
            })?;
            init::hand_over(out, joining, attributes, parent.attributes.blocking)
        })
    }
);
