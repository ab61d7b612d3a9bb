//! One call of any collective on any type, checked against the reference, in any kind of memory.

use ringfold::raw::{Buffers, Factor, Format, Reduction};
use ringfold::{Algorithm, Collective, Communicator, Memory, Operation, Operator, View};

use super::reference::{Sample, for_each_type, hash};

/// Memory to run a case in.
pub trait Arena {
    const MEMORY: Memory;

    /// Puts `bytes` in this memory, passes their address to `call`, and brings them back once it has run.
    fn hold(&self, bytes: &mut [u8], call: &mut dyn FnMut(usize));
}

pub struct Host;

impl Arena for Host {
    const MEMORY: Memory = Memory::Host;

    fn hold(&self, bytes: &mut [u8], call: &mut dyn FnMut(usize)) {
        call(bytes.as_mut_ptr() as usize);
    }
}

/// A `Sample` type, with its values as bits.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub format: Format,
    pub operators: &'static [Operator],
    sample: fn(usize, usize, u64) -> u64,
    reference: fn(Operator, &[u64], &[u64]) -> u64,
}

impl Kind {
    pub fn of<T: Sample>() -> Self {
        let reference = |operator, terms: &[u64], factors: &[u64]| {
            let typed = |bits: &[u64]| Vec::from_iter(bits.iter().map(|&bits| T::with_bits(bits)));
            match operator {
                Operator::PreMulSum => T::reference_premul(&typed(terms), &typed(factors)).bits(),
                _ => T::reference(operator, &typed(terms)).bits(),
            }
        };
        Self {
            format: T::FORMAT,
            operators: T::OPERATORS,
            sample: |r, i, salt| T::sample(r, i, salt).bits(),
            reference,
        }
    }

    pub fn all() -> Vec<Self> {
        fn add<T: Sample>(kinds: &mut Vec<Kind>) {
            kinds.push(Kind::of::<T>());
        }
        let mut kinds = Vec::new();
        for_each_type!(add(&mut kinds));
        kinds
    }

    /// Its operators, with the pre-multiplied sum where it has one.
    pub fn all_operators(&self) -> Vec<Operator> {
        let premul = self
            .operators
            .contains(&Operator::Mean)
            .then_some(Operator::PreMulSum);
        self.operators.iter().copied().chain(premul).collect()
    }
}

/// Every collective that moves data, but the scans. A send and receive stands for a shift round the ring of ranks.
pub fn collectives() -> impl Iterator<Item = Collective> + Clone {
    Collective::ALL
        .iter()
        .copied()
        .filter(|&collective| collective != Collective::Barrier && !collective.is_scan())
}

/// One call. All ranks check the same case.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub kind: Kind,
    pub operator: Operator,
    /// The elements in the buffer or in a part; with `uneven`, the most in a part.
    pub count: usize,
    pub uneven: bool,
    pub in_place: bool,
    /// Chooses the data, the root, the uneven lengths and the buffers' alignment.
    pub seed: u64,
}

const GUARD: u8 = 0xa5;

impl Case {
    pub fn new(
        collective: Collective,
        kind: Kind,
        operator: Operator,
        count: usize,
        seed: u64,
    ) -> Self {
        let draw = |which| hash(which, count, seed).is_multiple_of(2);
        Self {
            collective,
            kind,
            operator,
            count,
            uneven: draw(1),
            in_place: draw(2),
            seed,
        }
    }

    /// Makes the call, and compares every byte of both buffers and of the guards around them.
    pub fn check<A: Arena>(&self, comm: &mut Communicator, arena: &A) {
        let scene = Scene::new(self, comm);
        let size = self.kind.format.size();
        let input = scene.input();
        let output = scene.output();
        let input_len = input.as_ref().map_or(0, Vec::len);
        let output_len = output.as_ref().map_or(0, Vec::len);

        // The host takes any alignment; a GPU takes the element's.
        let unit = if A::MEMORY == Memory::Host && self.seed.is_multiple_of(3) {
            1
        } else {
            size
        };
        let gap = |which| 32 + hash(which, scene.rank, self.seed) as usize % 9 * unit;
        let (input_at, output_at) = match scene
            .offsets_in_place()
            .filter(|_| input.is_some() && output.is_some())
        {
            Some((input, output)) => (gap(0) + input * size, gap(0) + output * size),
            None => (gap(0), gap(0) + input_len * size + gap(1)),
        };
        let mut memory =
            vec![GUARD; (input_at + input_len * size).max(output_at + output_len * size) + 32];
        let store = |memory: &mut [u8], at: usize, values: &Option<Vec<u64>>| {
            for (bytes, value) in memory[at..].chunks_mut(size).zip(values.iter().flatten()) {
                bytes.copy_from_slice(&value.to_le_bytes()[..size]);
            }
        };
        store(&mut memory, input_at, &input);
        let mut expected = memory.clone();
        store(&mut expected, output_at, &output);

        arena.hold(&mut memory, &mut |base| {
            let view = |at: usize, values: &Option<Vec<u64>>| {
                // SAFETY: both ranges lie in `memory`, which the arena holds until the call has run.
                Some(unsafe {
                    View::from_raw(
                        base + at,
                        values.as_ref()?.len(),
                        self.kind.format,
                        A::MEMORY,
                    )
                })
            };
            let called = scene.call(comm, view(input_at, &input), view(output_at, &output));
            called
                .and_then(|()| comm.synchronize())
                .unwrap_or_else(|error| panic!("{self:?}: {error}"));
        });
        if let Some(at) = (0..memory.len()).find(|&at| memory[at] != expected[at]) {
            let rank = scene.rank;
            let got = memory[at];
            let wanted = expected[at];
            panic!(
                "rank {rank}: byte {at} is {got:#x}, not {wanted:#x}; the output starts at {output_at}; {self:?}"
            );
        }
    }
}

/// A case, as one rank of a world sees it.
struct Scene<'c> {
    case: &'c Case,
    rank: usize,
    ranks: usize,
    root: usize,
    /// Whether only two ranks hold a term other than zero, so that every order gives the same sum.
    sparse: bool,
    operator: Operator,
}

impl<'c> Scene<'c> {
    fn new(case: &'c Case, comm: &Communicator) -> Self {
        let any_order = matches!(
            comm.config().algorithm,
            Some(Algorithm::Ring | Algorithm::DoubleTree)
        );
        let rounds = !case.kind.operators.contains(&Operator::BitOr)
            && !matches!(case.operator, Operator::Min | Operator::Max);
        let sparse = any_order && rounds && case.collective.reduces();
        let operator = if sparse && case.operator == Operator::Product {
            Operator::Sum
        } else {
            case.operator
        };
        Self {
            case,
            rank: comm.rank(),
            ranks: comm.size(),
            root: case.seed as usize % comm.size(),
            sparse,
            operator,
        }
    }

    fn value(&self, rank: usize, index: usize) -> u64 {
        let silent = self.sparse && (rank + index) % self.ranks > 1;
        if silent {
            0
        } else {
            (self.case.kind.sample)(rank, index, self.case.seed)
        }
    }

    fn factor(&self, rank: usize) -> u64 {
        (self.case.kind.sample)(rank, usize::MAX, self.case.seed)
    }

    fn reduce_terms(&self, indices: std::ops::Range<usize>) -> Vec<u64> {
        let factors = Vec::from_iter((0..self.ranks).map(|rank| self.factor(rank)));
        let terms = |index| Vec::from_iter((0..self.ranks).map(|rank| self.value(rank, index)));
        indices
            .map(|index| (self.case.kind.reference)(self.operator, &terms(index), &factors))
            .collect()
    }

    /// The length of what goes from one rank to another; only in an all-to-all does `from` matter.
    fn len(&self, from: usize, to: usize) -> usize {
        let draw = hash(from, to, self.case.seed) as usize;
        match self.case.uneven {
            true if draw.is_multiple_of(5) => 0,
            true => draw / 5 % (self.case.count + 1),
            false => self.case.count,
        }
    }

    fn counts(&self, from: usize) -> Vec<usize> {
        (0..self.ranks).map(|to| self.len(from, to)).collect()
    }

    fn part(&self, from: usize, to: usize) -> std::ops::Range<usize> {
        let start = self.counts(from)[..to].iter().sum();
        start..start + self.len(from, to)
    }

    fn values(&self, rank: usize, indices: std::ops::Range<usize>) -> Vec<u64> {
        indices.map(|index| self.value(rank, index)).collect()
    }

    fn input(&self) -> Option<Vec<u64>> {
        let len = match self.case.collective {
            Collective::Broadcast | Collective::Scatter if self.rank != self.root => return None,
            Collective::ReduceScatter | Collective::Scatter => self.counts(0).iter().sum(),
            Collective::AllGather | Collective::Gather => self.len(0, self.rank),
            Collective::AllToAll => self.counts(self.rank).iter().sum(),
            _ => self.case.count,
        };
        Some(self.values(self.rank, 0..len))
    }

    fn output(&self) -> Option<Vec<u64>> {
        let me = self.rank;
        let all = 0..self.case.count;
        let everyone = 0..self.ranks;
        Some(match self.case.collective {
            Collective::Reduce | Collective::Gather if me != self.root => return None,
            Collective::AllReduce | Collective::Reduce => self.reduce_terms(all),
            Collective::ReduceScatter => self.reduce_terms(self.part(0, me)),
            Collective::Broadcast => self.values(self.root, all),
            Collective::Scatter => self.values(self.root, self.part(0, me)),
            Collective::AllGather | Collective::Gather => everyone
                .flat_map(|r| self.values(r, 0..self.len(0, r)))
                .collect(),
            Collective::AllToAll => everyone
                .flat_map(|r| self.values(r, self.part(r, me)))
                .collect(),
            _ => self.values((me + self.ranks - self.root) % self.ranks, all),
        })
    }

    /// Where the input and the output start in their one buffer, if the case is in place.
    fn offsets_in_place(&self) -> Option<(usize, usize)> {
        let own = self.part(0, self.rank).start;
        match self.case.collective {
            _ if !self.case.in_place => None,
            Collective::SendReceive => None,
            Collective::AllToAll if self.case.uneven => None,
            Collective::ReduceScatter | Collective::Scatter => Some((0, own)),
            Collective::AllGather | Collective::Gather => Some((own, 0)),
            _ => Some((0, 0)),
        }
    }

    fn call(
        &self,
        comm: &mut Communicator,
        input: Option<View>,
        output: Option<View>,
    ) -> ringfold::Result<()> {
        let format = self.case.kind.format;
        let root = self.root;
        if self.case.collective == Collective::SendReceive {
            let to = (self.rank + root) % self.ranks;
            let from = (self.rank + self.ranks - root) % self.ranks;
            return comm.group([
                Operation::send(Buffers::new(input, None), to),
                Operation::receive(Buffers::new(None, output), from),
            ]);
        }
        let how = match self.operator {
            Operator::PreMulSum => Reduction::PreMulSum(Factor::from_bytes(
                format,
                &self.factor(self.rank).to_le_bytes()[..format.size()],
            )?),
            operator => Reduction::Builtin(operator),
        };
        let buffers = Buffers::new(input, output);
        let counts = self.counts(0);
        match (self.case.collective, self.case.uneven) {
            (Collective::AllReduce, _) => comm.all_reduce(buffers, how),
            (Collective::Reduce, _) => comm.reduce(buffers, how, root),
            (Collective::Broadcast, _) => comm.broadcast(buffers, root),
            (Collective::ReduceScatter, false) => comm.reduce_scatter(buffers, how),
            (Collective::ReduceScatter, true) => comm.reduce_scatter_uneven(buffers, &counts, how),
            (Collective::AllGather, false) => comm.all_gather(buffers),
            (Collective::AllGather, true) => comm.all_gather_uneven(buffers, &counts),
            (Collective::Gather, false) => comm.gather(buffers, root),
            (Collective::Gather, true) => comm.gather_uneven(buffers, &counts, root),
            (Collective::Scatter, false) => comm.scatter(buffers, root),
            (Collective::Scatter, true) => comm.scatter_uneven(buffers, &counts, root),
            (Collective::AllToAll, false) => comm.all_to_all(buffers),
            (Collective::AllToAll, true) => {
                let received =
                    Vec::from_iter((0..self.ranks).map(|from| self.len(from, self.rank)));
                comm.all_to_all_uneven(buffers, &self.counts(self.rank), &received)
            }
            (other, _) => panic!("no case for {other}"),
        }
    }
}

/// The default, and every algorithm that can be forced.
pub fn algorithms() -> impl Iterator<Item = Option<Algorithm>> {
    [None].into_iter().chain(
        Algorithm::ALL
            .iter()
            .copied()
            .filter(|&a| a != Algorithm::Custom)
            .map(Some),
    )
}

/// Every collective on each of `kinds` with each of its operators, at lengths from 0 to about `longest`.
pub fn cases(kinds: &[Kind], longest: usize, seed: u64) -> Vec<Case> {
    let mut cases = Vec::new();
    for (collective, &kind) in collectives().flat_map(|c| kinds.iter().map(move |kind| (c, kind))) {
        let operators = if collective.reduces() {
            kind.all_operators()
        } else {
            vec![Operator::Sum]
        };
        for operator in operators {
            let seed = hash(cases.len(), 0, seed);
            let count = (seed >> 8) as usize
                % (1 + (longest >> ((seed >> 40) % u64::from(longest.ilog2()))));
            cases.push(Case::new(collective, kind, operator, count, seed));
        }
    }
    cases
}
