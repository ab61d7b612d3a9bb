//! A new communicator of some ranks of an old one. Its ranks exchange their contacts through the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::exchange::{Exchange, cancelled};
use crate::bootstrap::config::Config;
use crate::bootstrap::peer_info::{Contact, PeerInfo, check_rank, compare_settings};
use crate::bootstrap::secret::digest;
use crate::control::shared::{Roster, Topic};
use crate::control::thread::Mailbox;
use crate::control::world::{World, random_mailbox};
use crate::types::error::{Error, Result};

/// What tells a subset from the others that are being formed.
#[derive(Clone, Copy)]
pub(crate) enum Subset<'a> {
    /// Any two ranks form these in the same order.
    InOrder,
    /// One colour of the split that [`World::count_split`] gave this number.
    Split(u32),
    /// It is formed whether or not the old communicator has failed.
    Named(&'a str),
}

impl World {
    pub(crate) fn count_split(&self) -> u32 {
        self.splits.fetch_add(1, Relaxed)
    }

    /// An independent communicator in which `ranks[i]` is rank `i`. The listed ranks call it, with the same list.
    pub(crate) fn subset(
        &self,
        ranks: &[usize],
        subset: Subset,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        let check = || match subset {
            Subset::Named(_) => self.check_present(),
            Subset::InOrder | Subset::Split(_) => self.check(),
        };
        check()?;
        let new_rank = self.place_in(ranks)?;
        let origin = self.origin.clone();
        if ranks.len() == 1 {
            return Self::alone(origin, config);
        }
        let exchange = Exchange {
            world: self,
            topic: match subset {
                Subset::InOrder => Topic::Subgroup,
                Subset::Split(number) => Topic::Split(number),
                Subset::Named(name) => Topic::Named(digest(&[b"subgroup", name.as_bytes()])),
            },
            ranks: Some(ranks),
            interrupt: &|_| cancelled(cancel, self.rank()).or(check().err()),
        };
        let mailbox = random_mailbox().and_then(|it| Mailbox::reserve(it, self.scope(), config));
        let offer = |mailbox: &Mailbox| (mailbox.number(), self.changed_info(mailbox, config));
        let offers = exchange.all_gather(mailbox.as_ref().map(offer).map_err(Clone::clone))?;

        let mut offers = BTreeMap::from_iter(offers);
        let contact = |old: &usize| {
            let (mailbox, info) = offers.remove(old)?;
            Some(self.new_contact(*old, mailbox, info))
        };
        let roster = checked_roster(ranks.iter().filter_map(contact))?;
        Self::new(new_rank, roster, Some(mailbox?), origin, config)
    }

    /// This rank's position in `ranks`, which must be a list of distinct ranks.
    fn place_in(&self, ranks: &[usize]) -> Result<usize> {
        let mut seen = BTreeSet::new();
        for &rank in ranks {
            check_rank(rank, self.size())?;
            if !seen.insert(rank) {
                return Err(Error::Invalid(format!("rank {rank} is listed twice")));
            }
        }
        let rank = self.rank();
        let place = ranks.iter().position(|&listed| listed == rank);
        place.ok_or_else(|| Error::Invalid(format!("rank {rank} is not listed")))
    }

    /// Refuses a forked child and a rank that has left, but not a rank whose communicator has failed.
    pub(super) fn check_present(&self) -> Result<()> {
        self.check_process()?;
        if self.mailbox.is_some() && self.with(|_| ()).is_none() {
            return Err(self.has_left_error());
        }
        Ok(())
    }

    /// This rank's peer info in a new communicator, unless the others hold that already.
    pub(super) fn changed_info(&self, mailbox: &Mailbox, config: &Config) -> Option<PeerInfo> {
        let old = &*self.roster[&self.rank()].info;
        let process = match mailbox.process_info() {
            same if same.identity == old.identity => old,
            other => other,
        };
        Some(process.with_settings(config)).filter(|new| new != old)
    }

    /// The contact in a new communicator of the rank that is `old` in this one.
    pub(super) fn new_contact(&self, old: usize, mailbox: u64, info: Option<PeerInfo>) -> Contact {
        let old = &self.roster[&old];
        Contact {
            info: info.map_or_else(|| Arc::clone(&old.info), Arc::new),
            mailbox,
            local_group: old.local_group,
        }
    }
}

/// The roster of these contacts, if their settings agree.
pub(super) fn checked_roster(contacts: impl Iterator<Item = Contact>) -> Result<Roster> {
    let roster = Roster::from_iter(contacts.enumerate());
    for (&peer, contact) in roster.iter().skip(1) {
        compare_settings([(0, &roster[&0].info), (peer, &contact.info)])?;
    }
    Ok(roster)
}
