//! Joining: meeting the other ranks at a rendezvous.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::exchange::{Exchange, cancelled};
use crate::bootstrap::address::RendezvousAddress;
use crate::bootstrap::config::Config;
use crate::bootstrap::id::Meeting;
use crate::bootstrap::peer_info::{Contact, check_rank, find_local_group};
use crate::bootstrap::rendezvous::{Admission, Joiner, RendezvousClient, Role};
use crate::control::shared::{Roster, Topic};
use crate::control::thread::Mailbox;
use crate::control::world::{World, contact_without_listeners, random_mailbox};
use crate::os;
use crate::types::error::{Error, Result};

/// How long a rank that cannot reach a peer waits for the rendezvous to say why.
const VERDICT_LIMIT: Duration = Duration::from_millis(500);

/// How an attempt to form a communicator at a rendezvous has ended.
pub(super) enum Attempt {
    /// `sponsor` is the member that tells newcomers whether they are in, if a running job has grown.
    Formed {
        world: Box<World>,
        sponsor: Option<usize>,
    },
    /// The rendezvous went away before all had come.
    RendezvousLost,
    /// All came, and then one died or could not connect.
    Spoilt(Error),
}

impl World {
    /// Joins as `rank` of `size`, and returns when all have. Setting `cancel` makes every rank give up.
    pub(crate) fn join(
        meeting: impl Into<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        crate::log::from_env()?;
        check_rank(rank, size)?;
        let address = Arc::new(meeting.into().address()?);
        let interrupt = || cancelled(cancel, rank);
        let role = Role::Founder { rank, size };
        if size == 1 {
            if matches!(*address, RendezvousAddress::Maker { .. }) {
                // The maker's thread is waiting for us, and other ranks may have been given another size.
                let mut joiner = Joiner::new(&address, config, &interrupt)?;
                let met = joiner.register(role, &mut contact_without_listeners(config)?)?;
                let (_, client) = met.ok_or_else(|| joiner.rendezvous_lost())?;
                client.report(None);
            }
            return Self::alone(Some(address), config);
        }
        // All ranks may be threads of this process, each with a connection to the rendezvous.
        os::raise_descriptor_limit(1024 + 16 * size as u64);
        let mut joiner = Joiner::new(&address, config, &interrupt)?;
        if rank == 0 {
            joiner.open_rendezvous()?;
        }
        match Self::attempt(&mut joiner, role, &address, config, &interrupt)? {
            Attempt::Formed { world, sponsor } => (*world).await_admission(sponsor, &interrupt),
            Attempt::RendezvousLost => Err(joiner.rendezvous_lost()),
            Attempt::Spoilt(error) => Err(error),
        }
    }

    /// Meets the others at the rendezvous, and forms a communicator with them.
    pub(super) fn attempt(
        joiner: &mut Joiner,
        role: Role,
        address: &Arc<RendezvousAddress>,
        config: &Config,
        interrupt: &dyn Fn() -> Option<Error>,
    ) -> Result<Attempt> {
        let mailbox = Mailbox::reserve(random_mailbox()?, address.scope(), config)?;
        let mut contact = Contact {
            info: Arc::new(mailbox.process_info().with_settings(config)),
            mailbox: mailbox.number(),
            local_group: 0,
        };
        let Some((admission, client)) = joiner.register(role, &mut contact)? else {
            return Ok(Attempt::RendezvousLost);
        };
        let Admission {
            rank,
            size,
            neighbours,
            sponsor,
        } = admission;
        check_rank(rank, size)?;
        let origin = Some(Arc::clone(address));
        let neighbours = Roster::from_iter(neighbours);
        let mut world = Self::open(rank, size, neighbours, Some(mailbox), origin, config)?;

        let client = RefCell::new(client);
        let roster = world.exchange_contacts(contact, &client, interrupt);
        let mut client = client.into_inner();
        let outcome = match roster {
            Ok(roster) => world.complete(roster),
            Err(error) => Err(world.find_cause(error, &mut client)),
        };
        client.report(outcome.as_ref().err());
        if let Err(error) = outcome {
            world.fail(error.clone());
            return Ok(Attempt::Spoilt(error));
        }
        let world = Box::new(world);
        Ok(Attempt::Formed { world, sponsor })
    }

    /// Gets the contacts of all ranks through the neighbours, and finds out which ranks share a host.
    fn exchange_contacts(
        &self,
        contact: Contact,
        client: &RefCell<RendezvousClient>,
        interrupt: &dyn Fn() -> Option<Error>,
    ) -> Result<Roster> {
        let interrupt = |has_sent: bool| {
            let unreachable = self.shared.lock().unreachable.clone();
            // A failure of the finished communicator does not stop this rank from finishing too.
            let failure = self.check().err().filter(|_| !has_sent);
            let relayed = client.borrow_mut().failure();
            interrupt().or(relayed).or(failure).or(unreachable)
        };
        let exchange = Exchange {
            world: self,
            topic: Topic::Join,
            ranks: None,
            interrupt: &interrupt,
        };
        let rank = self.rank();
        let lower = Vec::from_iter(self.roster.range(..rank).map(|(&peer, _)| peer));
        self.with(|participant| lower.iter().for_each(|&peer| participant.inquire(peer)));
        let mut roster = Roster::from_iter(exchange.all_gather(Ok(contact))?);

        // Once every rank has answers from its lower neighbours, the whole graph is connected.
        for peer in lower {
            let heard = exchange.wait_for(peer, false, |it| it.heard.get(&peer).map(drop))?;
            heard.ok_or_else(|| exchange.why_gone(peer))?;
        }
        let peer_infos = Vec::from_iter(roster.values().map(|contact| &*contact.info));
        let local_groups = exchange.all_gather(find_local_group(rank, &peer_infos))?;
        for (contact, (_, local_group)) in roster.values_mut().zip(local_groups) {
            contact.local_group = local_group;
        }
        Ok(roster)
    }

    /// A peer is often gone only because it has given up on another. The rendezvous knows which.
    fn find_cause(&self, error: Error, client: &mut RendezvousClient) -> Error {
        if !matches!(error, Error::Lost { .. } | Error::Join(_)) {
            return error;
        }
        let deadline = Instant::now() + VERDICT_LIMIT;
        while client.is_open() && Instant::now() < deadline {
            if let Some(verdict) = client.failure() {
                return verdict;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        // If the rendezvous has seen no rank go, a refused dial means a wrong address and not a dead rank.
        let unreachable = self.shared.lock().unreachable.take();
        unreachable.filter(|_| client.is_open()).unwrap_or(error)
    }

    /// A newcomer is in only once the members have agreed that all of them have the new communicator.
    pub(super) fn await_admission(
        self,
        sponsor: Option<usize>,
        interrupt: &dyn Fn() -> Option<Error>,
    ) -> Result<Self> {
        if let Some(sponsor) = sponsor {
            self.with(|participant| participant.membership.watch(sponsor));
            let exchange = Exchange {
                world: &self,
                topic: Topic::Admitted,
                ranks: None,
                interrupt: &|_| interrupt(),
            };
            exchange.receive(sponsor, true)??;
        }
        Ok(self)
    }
}
