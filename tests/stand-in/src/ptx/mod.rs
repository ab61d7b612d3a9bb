//! A PTX interpreter.
//!
//! `lexer` and `syntax` read a module. `link` flattens one kernel, inlining its calls and numbering its
//! registers, and has `decode` turn each instruction into a step. `machine` runs each step for all the
//! lanes of a warp at once, and `access` checks and performs its loads and stores.

mod access;
mod decode;
mod lexer;
mod link;
mod machine;
mod number;
mod syntax;

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use machine::Launch;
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
    /// Waits for the other lanes of the warp.
    Converge,
    /// Waits for the other threads of the block.
    Barrier,
    Exit,
    Trap(String),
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
    statics: Arc<Mutex<Vec<u8>>>,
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
