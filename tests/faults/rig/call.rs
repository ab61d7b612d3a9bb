//! Calls that check themselves: success means the right result, and the input is untouched either way.

use std::cell::Cell;
use std::fmt::Debug;
use std::time::Duration;

use ringfold::Collective::{self, *};
use ringfold::{BufferMut, Communicator, Element, Max, Reducer, Result, Sum};
use serde::{Deserialize, Serialize};

/// Elements enough to fill every queue.
pub const LARGE: usize = 1 << 20;

thread_local! {
    /// When the last call reached the communicator. Making its data comes before, and may take longer.
    pub static ISSUED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

#[cfg(feature = "cuda")]
use ringfold::cudarc::driver::{CudaContext, CudaStream, DeviceRepr as Storable};
#[cfg(not(feature = "cuda"))]
use std::marker::Sized as Storable;

trait Value: Element + Storable + From<i16> + PartialEq + Debug {}
impl Value for f32 {}
impl Value for i32 {}

/// The one stream of this process.
#[cfg(feature = "cuda")]
fn stream(device: usize) -> &'static std::sync::Arc<CudaStream> {
    static STREAM: std::sync::OnceLock<std::sync::Arc<CudaStream>> = std::sync::OnceLock::new();
    STREAM.get_or_init(|| CudaContext::new(device).unwrap().new_stream().unwrap())
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Call {
    pub collective: Collective,
    /// Elements in the buffer, or in each part of it.
    pub count: usize,
    /// `i32` in place of `f32`.
    pub integers: bool,
    /// `Max` in place of `Sum`.
    pub max: bool,
    /// The root, or the sender.
    pub root: usize,
    /// The receiver of a send.
    pub to: usize,
    /// Varies the data.
    pub salt: usize,
}

impl Call {
    pub const fn new(collective: Collective, count: usize) -> Self {
        Self {
            collective,
            count,
            integers: false,
            max: false,
            root: 0,
            to: 0,
            salt: 0,
        }
    }

    pub const fn sum(count: usize) -> Self {
        Self::new(AllReduce, count)
    }

    pub const fn broadcast(count: usize, root: usize) -> Self {
        Self {
            root,
            ..Self::new(Broadcast, count)
        }
    }

    /// A send for `root`, a receive for `to`, and nothing for the rest.
    pub const fn message(count: usize, root: usize, to: usize) -> Self {
        Self {
            root,
            to,
            ..Self::new(SendReceive, count)
        }
    }

    /// Makes the call on the communicator's own kind of memory, and waits for it.
    pub fn make(self, comm: &mut Communicator) -> Result<()> {
        match (self.integers, self.max) {
            (false, false) => self.make_with::<f32>(comm, Sum),
            (false, true) => self.make_with::<f32>(comm, Max),
            (true, false) => self.make_with::<i32>(comm, Sum),
            (true, true) => self.make_with::<i32>(comm, Max),
        }
    }

    fn make_with<T>(self, comm: &mut Communicator, reducer: impl Reducer<T>) -> Result<()>
    where
        T: Value,
    {
        let rank = comm.rank();
        let size = comm.size();
        let parts = |many: &[Collective]| {
            if many.contains(&self.collective) {
                size
            } else {
                1
            }
        };
        let length = self.count * parts(&[ReduceScatter, AllToAll, Scatter]);
        let original: Vec<T> = (0..length).map(|at| self.value(rank, at).into()).collect();
        let mut input = original.clone();
        let mut output = vec![T::from(-1); self.count * parts(&[AllGather, AllToAll, Gather])];
        let outcome = match comm.device() {
            #[cfg(feature = "cuda")]
            Some(device) => {
                let stream = stream(device);
                let [near, mut far] =
                    [&input, &output].map(|values| stream.clone_htod(values).unwrap());
                comm.set_stream(stream);
                // The stream must drain even after a failure, or these copies would hang.
                let outcome = self
                    .issue(comm, &near, &mut far, reducer)
                    .and_then(|()| comm.synchronize());
                [input, output] = [near, far].map(|values| stream.clone_dtoh(&values).unwrap());
                outcome
            }
            _ => self.issue(comm, &input, &mut output, reducer),
        };

        assert!(input == original, "rank {rank}: {self:?} changed its input");
        if outcome.is_ok() && self.has_output(rank) {
            let wrong =
                (0..output.len()).find(|&at| output[at] != self.expected(rank, size, at).into());
            assert_eq!(
                wrong, None,
                "rank {rank}: {self:?} succeeded with a wrong element"
            );
        }
        outcome
    }

    fn issue<B: BufferMut>(
        self,
        comm: &mut Communicator,
        input: &B,
        output: &mut B,
        reducer: impl Reducer<B::Element>,
    ) -> Result<()> {
        ISSUED.set(super::now());
        match self.collective {
            AllReduce => comm.all_reduce((input, output), reducer),
            ReduceScatter => comm.reduce_scatter((input, output), reducer),
            AllGather => comm.all_gather((input, output)),
            Broadcast => comm.broadcast((input, output), self.root),
            Reduce => comm.reduce((input, output), reducer, self.root),
            AllToAll => comm.all_to_all((input, output)),
            Gather => comm.gather((input, output), self.root),
            Scatter => comm.scatter((input, output), self.root),
            Barrier => comm.barrier(),
            _ if comm.rank() == self.root => comm.send(input, self.to),
            _ if comm.rank() == self.to => comm.receive(output, self.root),
            _ => Ok(()),
        }
    }

    fn has_output(self, rank: usize) -> bool {
        match self.collective {
            Reduce | Gather => rank == self.root,
            SendReceive => rank == self.to,
            other => other != Barrier,
        }
    }

    /// Small enough that a sum over 64 ranks is exact in any order.
    fn value(self, rank: usize, at: usize) -> i16 {
        ((at * (rank + 3) + at / 509 + rank * 131 + self.salt * 17) % 509) as i16
    }

    fn expected(self, rank: usize, size: usize, at: usize) -> i16 {
        let reduce = |at| {
            let values = (0..size).map(|peer| self.value(peer, at));
            if self.max {
                values.max().unwrap()
            } else {
                values.sum()
            }
        };
        let own_part = rank * self.count;
        match self.collective {
            AllReduce | Reduce => reduce(at),
            ReduceScatter => reduce(own_part + at),
            AllGather | Gather => self.value(at / self.count, at % self.count),
            AllToAll => self.value(at / self.count, own_part + at % self.count),
            Scatter => self.value(self.root, own_part + at),
            _ => self.value(self.root, at),
        }
    }
}
