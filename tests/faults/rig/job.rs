//! A job: processes that are the ranks of one communicator.

use std::time::Duration;

use ringfold::{Error, UniqueId};

use super::subprocess::Data;
use super::{Call, Promise, Rank, Subprocess};

/// What carries a job's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Shared,
    Tcp,
    /// GPUs that reach each other's memory.
    Cuda,
    CudaTcp,
}

impl Via {
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::CudaTcp)
    }

    pub fn is_cuda(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaTcp)
    }

    /// Starts a process that is told of its place as a launcher would tell it.
    pub fn start(
        self,
        wrapper: &[&str],
        rank: usize,
        size: usize,
        settings: &[(&str, &str)],
    ) -> Subprocess {
        let rank = rank.to_string();
        let size = size.to_string();
        let mut variables = vec![("RINGFOLD_RANK", &*rank), ("RINGFOLD_SIZE", &*size)];
        variables.extend(self.is_tcp().then_some(("RINGFOLD_SHM_DISABLE", "1")));
        variables.extend(self.is_cuda().then_some(("TEST_DEVICE", &*rank)));
        // Long waits are meant here, and the stand-in's notes on them would mix with Ringfold's warnings.
        variables.push(("STAND_IN_STALL_MS", "3600000"));
        Subprocess::start(wrapper, &[&variables, settings].concat())
    }
}

pub struct Job(pub Vec<Subprocess>);

impl Job {
    /// Four ranks with the default settings, which have joined.
    pub fn new(via: Via) -> Self {
        Self::with(via, 4, &[])
    }

    pub fn with(via: Via, size: usize, settings: &[(&str, &str)]) -> Self {
        let id = UniqueId::local().unwrap().to_string();
        let settings = [&[("RINGFOLD_ID", &*id)], settings].concat();
        Self(
            (0..size)
                .map(|rank| via.start(&[], rank, size, &settings))
                .collect(),
        )
        .joined()
    }

    #[track_caller]
    pub fn joined(self) -> Self {
        // Starting, and loading the CUDA driver, must not count against a short timeout.
        self.ask((), |_, ()| drop(Rank::settings()));
        self.ask((), Rank::join)
            .into_iter()
            .for_each(Result::unwrap);
        self
    }

    /// Tells all ranks but those in `except`.
    pub fn tell<A: Data + Clone, R: Data>(
        &self,
        except: &[usize],
        argument: A,
        action: fn(&mut Rank, A) -> R,
    ) -> Vec<Promise<'_, R>> {
        let told = self
            .0
            .iter()
            .enumerate()
            .filter(|(rank, _)| !except.contains(rank));
        told.map(|(_, process)| process.tell(argument.clone(), action))
            .collect()
    }

    #[track_caller]
    pub fn ask<A: Data + Clone, R: Data>(
        &self,
        argument: A,
        action: fn(&mut Rank, A) -> R,
    ) -> Vec<R> {
        results(self.tell(&[], argument, action)).0
    }

    /// All ranks make a call, which must succeed.
    #[track_caller]
    pub fn call(&self, call: Call) {
        self.ask(call, Rank::call)
            .into_iter()
            .for_each(Result::unwrap);
    }

    /// Has all but `culprit` repeat `call`, and then runs `fault`, which says when it struck. Each must get
    /// an error that names the culprit. Returns one of them, and how long the last took.
    #[track_caller]
    pub fn suffer(
        &self,
        culprit: usize,
        call: Call,
        fault: impl FnOnce() -> Duration,
    ) -> (Error, Duration) {
        let waiting = self.tell(&[culprit], call, Rank::call_until_failure);
        let struck = fault();
        let (mut errors, ended) = results(waiting);
        for error in &errors {
            let (Error::Lost { rank, .. } | Error::Timeout { rank, .. } | Error::Aborted { rank }) =
                error
            else {
                panic!("rank {culprit} is not named: {error}")
            };
            assert_eq!(*rank, culprit, "{error}");
        }
        (
            errors.remove(0),
            ended
                .checked_sub(struck)
                .expect("the error came before the fault"),
        )
    }
}

impl std::ops::Index<usize> for Job {
    type Output = Subprocess;

    fn index(&self, rank: usize) -> &Subprocess {
        &self.0[rank]
    }
}

/// The results, and when the last came.
#[track_caller]
pub fn results<R: Data>(promises: Vec<Promise<R>>) -> (Vec<R>, Duration) {
    let (results, times): (_, Vec<_>) = promises.into_iter().map(Promise::timed).unzip();
    (results, times.into_iter().max().unwrap())
}
