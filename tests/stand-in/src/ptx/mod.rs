//! A PTX interpreter.
//!
//! `lexer` and `syntax` read a module. `link` flattens one kernel, inlining its calls and numbering its
//! registers, and has `decode` turn each instruction into a step.
//!
//! A launch runs in short turns, so that kernels can wait for each other. `grid` picks a block, `block`
//! picks a warp, and `warp` runs each step for all its lanes at once. `access` checks and performs loads
//! and stores in the memory that `spaces` describes. With weak memory, they go through the block's
//! `cache`, and `happens_before` checks that they are ordered.

mod access;
mod block;
mod cache;
mod decode;
mod grid;
mod happens_before;
mod lexer;
mod link;
mod machine;
mod mutate;
mod number;
mod order;
mod spaces;
mod syntax;
mod warp;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;
use std::sync::Arc;

pub use block::Turn;
pub use grid::Grid;
pub use machine::Machine;
pub use mutate::Mutation;
pub use syntax::Module;

/// The error is a sentence about the PTX.
type Result<T> = std::result::Result<T, String>;

const WARP: usize = 32;

/// One register of each thread in a warp. Bits above those of an instruction's type are ignored.
type Lanes = [u64; WARP];

/// One bit for each lane.
type Mask = u32;

/// An index into a warp's registers. Constants and special registers have one too.
type Register = usize;

/// The carry flag of `add.cc` and its kin.
const CARRY: Register = 0;

/// An index into `Kernel::labels`.
type Label = usize;

type Compute = Box<dyn Fn(&mut [Lanes], Mask) + Send + Sync>;

enum Action {
    Compute(Compute),
    Access(access::Access),
    Branch(Label),
    BranchIndexed(Register, Vec<Label>),
    /// Waits for the lanes of the warp that the register names.
    Converge(Register),
    Barrier(Barrier),
    Fence(order::Order),
    /// Reads the time in nanoseconds.
    Clock(Register),
    Sleep,
    Exit,
    Trap(String),
}

/// `bar` or `barrier`.
struct Barrier {
    id: Register,
    /// How many threads take part, if not the whole block.
    threads: Option<Register>,
    /// False for `bar.arrive`.
    waits: bool,
    /// Whether all the lanes of a warp must arrive by the same instruction.
    aligned: bool,
    reduction: Option<Reduction>,
}

/// The vote of a `bar.red`.
struct Reduction {
    target: Register,
    /// A predicate, and the value that counts as a vote in favour.
    vote: (Register, bool),
    /// The result, from the number of votes in favour and the number of voters.
    result: fn(u32, u32) -> u32,
}

struct Step {
    /// A predicate, and the value for which the step runs.
    guard: Option<(Register, bool)>,
    action: Action,
    line: usize,
}

/// A special register, with the axis where it has one.
#[derive(Clone, Copy)]
enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
}

/// An entry function, ready to run.
#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies among the bytes of the arguments.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: Option<u32>,
    pub shared_size: usize,
    local_size: usize,
    steps: Vec<Step>,
    /// The step at which each label stands.
    labels: Vec<usize>,
    registers: usize,
    constants: Vec<(Register, u64)>,
    specials: Vec<(Register, Special)>,
    /// The module's `.global` and `.const` variables.
    statics: Arc<spaces::Buffer>,
}

/// A kernel with its launch configuration and arguments.
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub arguments: Vec<u8>,
}

impl Launch {
    /// The number of threads in each block.
    pub fn threads(&self) -> u32 {
        self.block.iter().product()
    }
}

/// A map whose keys are addresses or other integers. The standard hash would take most of the time.
type FastMap<K, V> = HashMap<K, V, BuildHasherDefault<FastHasher>>;

#[derive(Default)]
struct FastHasher(u64);

impl Hasher for FastHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, value: u64) {
        let product = (self.0 ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.0 = product ^ product >> 32;
    }

    fn write_usize(&mut self, value: usize) {
        self.write_u64(value as u64);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < WARP).then_some(lane)
    })
}

fn mask_where(values: &Lanes, wanted: bool) -> Mask {
    let set = (0..WARP).fold(0, |mask, lane| mask | (values[lane] as Mask & 1) << lane);
    if wanted { set } else { !set }
}
