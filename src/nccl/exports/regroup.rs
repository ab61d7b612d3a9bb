//! Making communicators from the ranks of another.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use ringfold::{Communicator, Config, Error, Joining, UniqueId};

use crate::nccl::abi::{self, CommConfig, Id, Out};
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

/// A split needs a communicator that works. So the ranks of a revoked one first make a new one, and split that.
fn split(
    parent: &mut Communicator,
    is_revoked: bool,
    color: Option<usize>,
    key: i64,
    cancel: &AtomicBool,
) -> ringfold::Result<Option<Communicator>> {
    let config = parent.config().clone();
    if !is_revoked {
        return parent.split_or_cancel(color, key, &config, cancel);
    }
    let (mut survivors, _) = parent.shrink_or_cancel(&[], &config, cancel)?;
    survivors.split_or_cancel(color, key, &config, cancel)
}

/// `ncclCommGrow` for a rank that is not yet a member.
fn join_as_new_rank(
    size: usize,
    id: Option<&Id>,
    rank: c_int,
    out: NewComm,
    config: CommConfig,
) -> Outcome<Progress> {
    init::init(out, config, |config| {
        let id = UniqueId::from_bytes(abi::given("a new rank's uniqueId", id)?.0);
        let rank = abi::rank_among("rank", rank, size)?;
        let config = config.clone();
        Ok(Joining::spawn(move |cancel| {
            let grown = Communicator::join_running_or_cancel(id, Some(rank), &config, cancel)?;
            match grown.size() {
                actual if actual == size => Ok(grown),
                actual => Err(Error::Invalid(format!(
                    "nRanks is {size}, but the members have grown to {actual} ranks"
                ))),
            }
        })?)
    })
}

/// Takes part in a split without getting a communicator.
fn split_without_color(parent: &'static Handle) -> Outcome<Progress> {
    let turn = parent.in_turn();
    let is_revoked = parent.revoked.load(Acquire);
    let take_part =
        move |parent: &mut _| split(parent, is_revoked, None, 0, &AtomicBool::new(false));
    let thread = handle::spawn(move || turn.run(take_part).map(drop))?;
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
            let is_revoked = parent.revoked.load(Acquire);
            let joining = derive(parent, move |parent, _, cancel| {
                let part = split(parent, is_revoked, Some(color), key.into(), cancel)?;
                part.ok_or_else(|| Error::Join("a rank with a colour got no communicator".into()))
            })?;
            init::hand_over(out, joining, attributes, parent.attributes.blocking)
        })
    }

    fn ncclCommGetUniqueId(comm: Comm, out: Out<Id>) {
        let (handle, _) = Handle::usable(comm)?;
        let out = abi::given("uniqueId", out)?;
        if handle.has_unused_id.swap(true, AcqRel) {
            return Err(Failure::usage(
                "the communicator's last id has not been used for a grow yet",
            ));
        }
        let make = |parent: &mut Communicator| UniqueId::with_config(parent.config());
        let id = handle.in_turn().run(make);
        let id = id.inspect_err(|_| handle.has_unused_id.store(false, Release))?;
        out.write(Id(id.to_bytes()));
        Ok(())
    }

    fn ncclCommGrow(
        comm: Comm,
        size: c_int,
        id: Option<&Id>,
        rank: c_int,
        out: NewComm,
        config: CommConfig,
    ) {
        group::member(|| {
            let size = abi::natural("nRanks", size)?;
            if comm.is_none() {
                return join_as_new_rank(size, id, rank, out, config);
            }
            let (parent, membership) = Handle::usable(comm)?;
            let out = init::clear(out)?;
            if rank != -1 {
                return Err(Failure::argument(format_args!(
                    "rank is {rank}, but a member passes -1"
                )));
            }
            if size < membership.size {
                return Err(Failure::argument(format_args!(
                    "nRanks is {size}, but there are {} ranks already",
                    membership.size
                )));
            }
            let attributes = inherit(parent, config)?;
            let meeting = id.map(|id| UniqueId::from_bytes(id.0).into());
            parent.has_unused_id.store(false, Release);
            let joining = derive(parent, move |parent, config, cancel| {
                parent.grow_or_cancel(meeting, membership.rank, size, config, cancel)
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
                // The caller computes the new ranks from its list, so no further rank may be missing.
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
