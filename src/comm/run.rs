//! Running operations: one at a time, as a group, or on several communicators together.

use smallvec::SmallVec;

use super::communicator::Communicator;
use crate::runtime::group::run_groups;
use crate::runtime::operation::Operation;
use crate::types::error::Result;

impl Communicator {
    /// Runs one operation. On host buffers it is complete on return; on device buffers it is enqueued.
    #[inline(always)]
    pub fn run(&mut self, operation: Operation) -> Result<()> {
        // The caller's constructor decides this at compile time.
        match operation.is_message() {
            true => self.messenger.transfer(operation),
            false => self.run_planned(operation),
        }
    }

    #[inline]
    fn run_planned(&mut self, operation: Operation) -> Result<()> {
        if operation.buffers.touch_a_device() {
            return self.group([operation]);
        }
        self.runtime.run_on_host(&operation)
    }

    /// Runs operations so that they progress together: no order of sends and receives within a group can
    /// deadlock, whatever their size. Collectives keep their order, and so do sends and receives. If any
    /// operation's arguments are wrong, none runs. A send whose buffer a receive of the group overwrites sends
    /// what the buffer held before.
    ///
    /// ```
    /// # use ringfold::{Communicator, Operation};
    /// # let mut comm = Communicator::from_env()?;
    /// let next = (comm.rank() + 1) % comm.size();
    /// let previous = (comm.rank() + comm.size() - 1) % comm.size();
    /// let mine = [comm.rank() as u32; 1000];
    /// let mut theirs = [u32::MAX; 1000];
    /// comm.group([Operation::send(&mine, next), Operation::receive(&mut theirs, previous)])?;
    /// assert_eq!(theirs[0] as usize, previous);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn group<'a>(&mut self, operations: impl IntoIterator<Item = Operation<'a>>) -> Result<()> {
        let mut listed = SmallVec::<[Operation; 4]>::new();
        operations.into_iter().for_each(|it| listed.push(it));
        if !listed.is_empty() && listed.iter().all(Operation::is_message) {
            return self.messenger.transfer_all(&listed);
        }
        Self::together([(self, listed)])
    }

    /// Runs a [group](Self::group) on each of several communicators, all progressing together. This is
    /// how one thread drives several ranks.
    ///
    /// Collectives that any of them has [started](Self::start) are waited for first, so they must not need
    /// one of these groups in order to finish.
    pub fn together<'c, 'a, G>(groups: impl IntoIterator<Item = (&'c mut Self, G)>) -> Result<()>
    where
        G: IntoIterator<Item = Operation<'a>>,
    {
        run_groups(
            groups
                .into_iter()
                .map(|(comm, group)| (&mut comm.runtime, group.into_iter().collect()))
                .collect(),
            |_| {},
        )
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use crate::raw::{Factor, Reduction};
    use crate::{Algorithm, Communicator, Config, UniqueId};

    /// The ring's operands differ in width: the input holds `f16`, and messages scaled sums in `f32`.
    #[test]
    fn helpers_share_long_reductions_and_copies() {
        const COUNT: usize = (10 << 20) + 77;
        let term = |rank: usize, at: usize| (at * 7 + at / 1021 + 5 * rank) % 61;
        for (algorithm, shared_memory) in [(Some(Algorithm::Ring), true), (None, false)] {
            let id = UniqueId::local().unwrap();
            let config = Config {
                algorithm,
                shared_memory,
                ..Config::default()
            };
            let run = |rank: usize| {
                let mut comm = Communicator::join(id, rank, 3, &config).unwrap();
                let calls_for_help = comm.runtime.host.start_helpers(1 + rank);
                let mut values =
                    Vec::from_iter((0..COUNT).map(|at| f16::from_f32(term(rank, at) as f32)));
                let factor = Factor::new(f16::from_f32(1.0 + rank as f32));
                comm.all_reduce(&mut values, Reduction::PreMulSum(factor))
                    .unwrap();
                let sum = |at| {
                    (0..3)
                        .map(|rank| (1 + rank) * term(rank, at))
                        .sum::<usize>() as f32
                };
                assert_eq!((0..COUNT).find(|&at| values[at].to_f32() != sum(at)), None);
                assert!(calls_for_help() > 0);
            };
            std::thread::scope(|scope| (0..3).for_each(|rank| _ = scope.spawn(move || run(rank))));
        }
    }
}
