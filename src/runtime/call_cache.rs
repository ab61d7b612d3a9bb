//! Runs that a communicator has made lately. Programs repeat their calls, and checking and planning a
//! tiny one takes longer than carrying it out.

use super::buffers::{Buffers, View};
use super::operation::{Counts, Operation, Partner};
use crate::host::Run;
use crate::types::element::Reduction;

const ENTRIES: usize = 64;

/// All that decides how an operation on host buffers is checked and planned: everything but where its
/// buffers start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    /// The collective, the kind of partner, the operator, and whether it is in place.
    what: u32,
    partner: usize,
    tag: u64,
    input: (u32, usize),
    output: (u32, usize),
    /// How far the output starts after the input if they overlap, and else a distance that no buffer spans.
    overlap: isize,
}

impl Key {
    /// `None` for an operation that refers to more than its buffers.
    #[inline(always)]
    pub fn of(operation: &Operation) -> Option<Self> {
        let Operation {
            collective,
            buffers: buffers @ Buffers { separate: None, .. },
            reduction,
            partner,
            counts: Counts::Even,
            proof: None,
            ..
        } = operation
        else {
            return None;
        };
        let operator = match reduction {
            None => 0xff,
            Some(Reduction::Builtin(operator)) => *operator as u32,
            Some(_) => return None,
        };
        let (role, partner) = match *partner {
            Partner::Nobody => (0, 0),
            Partner::Root(rank) => (1, rank),
            _ => return None,
        };
        let side = |view: &Option<View>| {
            view.as_ref().map_or((0, 0), |view| {
                (
                    u32::from(view.format.size) << 8 | view.format.kind as u32,
                    view.len,
                )
            })
        };
        let overlap = match (&buffers.input, &buffers.output) {
            (Some(input), Some(output)) if input.overlaps(output) => {
                output.address.wrapping_sub(input.address) as isize
            }
            _ => isize::MIN,
        };
        let what =
            *collective as u32 | role << 8 | operator << 16 | u32::from(buffers.in_place) << 24;
        Some(Self {
            what,
            partner,
            tag: operation.tag,
            input: side(&buffers.input),
            output: side(&buffers.output),
            overlap,
        })
    }

    /// Calls that differ only in their partner get neighbouring entries, so they do not evict each other.
    #[inline(always)]
    fn entry(&self) -> usize {
        let mixed = (self.input.1 as u64
            ^ (self.output.1 as u64).rotate_left(20)
            ^ u64::from(self.what ^ self.output.0 << 4) << 32)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed >> 58) as usize).wrapping_add(self.partner) % ENTRIES
    }
}

struct Entry {
    key: Key,
    run: Run,
    /// How far into its buffers the job's input and output start.
    offsets: [usize; 2],
}

pub(crate) struct CallCache([Option<Box<Entry>>; ENTRIES]);

impl CallCache {
    pub fn new() -> Self {
        Self([const { None }; ENTRIES])
    }

    /// The finished run of an operation with this key, pointed at `buffers`.
    #[inline(always)]
    pub fn find(&mut self, key: Key, buffers: &Buffers) -> Option<&mut Run> {
        let Entry { run, offsets, .. } = self.0[key.entry()]
            .as_deref_mut()
            .filter(|entry| entry.key == key)?;
        let [input, output] = starts(buffers);
        run.job.input = input.wrapping_add(offsets[0]);
        run.job.output = output.wrapping_add(offsets[1]);
        Some(run)
    }

    pub fn keep(&mut self, key: Key, buffers: &Buffers, run: Run) {
        // An address that the plan does not use is 0, and goes on meaning nothing.
        let offset = |address: usize, start: usize| address.saturating_sub(start);
        let [input, output] = starts(buffers);
        let entry = Entry {
            key,
            offsets: [offset(run.job.input, input), offset(run.job.output, output)],
            run,
        };
        match &mut self.0[key.entry()] {
            Some(old) => **old = entry,
            none => *none = Some(Box::new(entry)),
        }
    }
}

#[inline(always)]
fn starts(buffers: &Buffers) -> [usize; 2] {
    let views = [buffers.input(), buffers.output.as_ref()];
    views.map(|view| view.map_or(0, |view| view.address))
}
