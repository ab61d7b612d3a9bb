//! A kernel as `link` leaves it: a list of decoded steps.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::Buffer;
use super::lanes::{Lanes, Mask, Register};
use super::number::Int;
use super::order::Order;

/// An index into `Kernel::labels`.
pub type Label = usize;

pub type Compute = Box<dyn Fn(&mut [Lanes], Mask) + Send + Sync>;

pub enum Action {
    Compute(Compute),
    Access(Access),
    Branch(Label),
    BranchIndexed(Register, Vec<Label>),
    /// Waits for the lanes of the warp that the register names.
    Converge(Register),
    Barrier(Barrier),
    Fence(Order),
    /// Reads the time in nanoseconds.
    Clock(Register),
    Sleep,
    Exit,
    Trap(String),
}

/// The new value of a word, from its old value and two operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub struct Access {
    /// The address is `(base + offset) & keep | space`.
    pub base: Register,
    pub offset: u64,
    pub keep: u64,
    pub space: u64,
    pub element: Int,
    pub kind: Kind,
    pub order: Order,
}

pub enum Kind {
    Load(Vec<Register>),
    Store(Vec<Register>),
    Atomic {
        old: Option<Register>,
        operands: [Register; 2],
        update: Update,
    },
}

/// `bar` or `barrier`.
pub struct Barrier {
    pub id: Register,
    /// How many threads take part, if not the whole block.
    pub threads: Option<Register>,
    /// False for `bar.arrive`.
    pub waits: bool,
    /// Whether all the lanes of a warp must arrive by the same instruction.
    pub aligned: bool,
    pub reduction: Option<Reduction>,
}

/// The vote of a `bar.red`.
pub struct Reduction {
    pub target: Register,
    /// A predicate, and the value that counts as a vote in favour.
    pub vote: (Register, bool),
    /// The result, from the number of votes in favour and the number of voters.
    pub result: fn(u32, u32) -> u32,
}

pub struct Step {
    /// A predicate, and the value for which the step runs.
    pub guard: Option<(Register, bool)>,
    pub action: Action,
    pub line: usize,
}

/// A special register, with the axis where it has one.
#[derive(Clone, Copy)]
pub enum Special {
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
    pub local_size: usize,
    pub steps: Vec<Step>,
    /// The step at which each label stands.
    pub labels: Vec<usize>,
    pub registers: usize,
    pub constants: Vec<(Register, u64)>,
    pub specials: Vec<(Register, Special)>,
    /// The module's `.global` and `.const` variables.
    pub statics: Arc<Buffer>,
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
