//! Guarded buffers, and a reduction through them that is compared with the reference.

use std::ptr;

use super::reference::{Sample, assert_same, hash, samples};
use crate::host::reduce::*;
use crate::types::element::{Element, Factor, Operator};

const GUARD: u8 = 0xa5;

/// Bytes at a chosen distance past a cache line, between guards that are checked on every read.
pub(super) struct Buffer {
    pub memory: Vec<u8>,
    pub start: usize,
    pub len: usize,
    pub form: Form,
    pub factor: Option<u64>,
}

impl Buffer {
    pub fn new(len: usize, form: Form, shift: usize) -> Self {
        let memory = vec![GUARD; len + 256];
        let start = 64 + memory.as_ptr().align_offset(64) + shift % 64;
        Self {
            memory,
            start,
            len,
            form,
            factor: None,
        }
    }

    pub fn input<T: Element>(values: &[T], shift: usize) -> Self {
        let mut buffer = Self::new(size_of_val(values), Form::Term, shift);
        // SAFETY: the buffer has room for the values, which have no padding.
        unsafe {
            ptr::copy_nonoverlapping(values.as_ptr().cast(), buffer.ptr(), size_of_val(values))
        };
        buffer
    }

    pub fn ptr(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    pub fn operand(&mut self) -> Operand {
        Operand {
            ptr: self.ptr(),
            form: self.form,
            factor: self.factor,
            prefetches: true,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (bytes, after) = rest.split_at(self.len);
        assert!(
            before.iter().chain(after).all(|&byte| byte == GUARD),
            "a write out of bounds"
        );
        bytes
    }

    pub fn values<T: Sample>(&self, count: usize) -> Vec<T> {
        let value = |bytes: &[u8]| {
            let value = T::with_bits(
                bytes
                    .iter()
                    .rfold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            );
            assert_eq!(value.bits() as u8, bytes[0], "not a value of the type");
            value
        };
        self.bytes()
            .chunks(size_of::<T>())
            .take(count)
            .map(value)
            .collect()
    }
}

/// One reduction, carried out as a plan might: in several steps, through buffers at random alignments.
pub(super) struct Trial {
    pub simd: Simd,
    pub format: Format,
    /// Each rank's.
    pub reductions: Vec<Reduction>,
    pub count: usize,
    pub seed: u64,
}

impl Trial {
    pub fn below(&mut self, bound: usize) -> usize {
        self.seed = hash(0, 0, self.seed);
        self.seed as usize % bound
    }

    pub fn shift(&mut self) -> usize {
        [0, self.below(8) * 8, self.below(64)][self.below(3)]
    }

    pub fn reducer(&self, rank: usize) -> HostReducer {
        HostReducer::using(
            self.simd,
            self.format,
            &self.reductions[rank],
            self.reductions.len(),
        )
        .unwrap()
    }

    /// Reduces on `rank` into up to three sinks, of which one may be an operand, and returns them.
    pub fn reduce(&mut self, rank: usize, mut parts: Vec<Buffer>, form: Form) -> Vec<Buffer> {
        let reduction = self.reductions[rank].clone();
        let len = self.count * reduction.width(self.format, form);
        let operands: Vec<_> = parts.iter_mut().map(Buffer::operand).collect();
        let mut sinks: Vec<_> = (0..1 + self.below(3))
            .map(|_| Buffer::new(len, form, self.shift()))
            .collect();
        let reused = self.below(2 * parts.len());
        if parts.get(reused).is_some_and(|part| part.len >= len) {
            let at = self.below(sinks.len());
            sinks[at] = Buffer {
                form,
                factor: None,
                ..parts.swap_remove(reused)
            };
        }
        let pointers: Vec<_> = sinks.iter_mut().map(Buffer::ptr).collect();
        let reducer = self.reducer(rank);
        // SAFETY: each buffer holds `count` elements of its form, and a reused one is at least as wide.
        unsafe { reducer.reduce(&operands, &pointers, self.count, form, self.below(2) == 0) };
        sinks
    }

    /// Operands for the ranks from `first` on: runs of `2^k` ranks, each reduced beforehand or sent as a term.
    pub fn operands<T: Element>(
        &mut self,
        inputs: &[Vec<T>],
        first: usize,
        here: usize,
    ) -> Vec<Buffer> {
        let run = if self.below(2) == 0 {
            1
        } else {
            1 << self.below(inputs.len().ilog2() as usize + 1)
        };
        let run = if run == inputs.len() { 1 } else { run };
        let operand = |(index, inputs): (usize, &[Vec<T>])| {
            let rank = first + index * run;
            if let [input] = inputs {
                let input = Buffer {
                    factor: self.reducer(rank).factor(),
                    ..Buffer::input(input, self.shift())
                };
                // A term that scaling would widen travels unscaled.
                let is_unscaled =
                    self.reductions[rank].width(self.format, Form::Term) > self.format.size();
                return if rank == here || is_unscaled {
                    input
                } else {
                    self.reduce(rank, vec![input], Form::Term).remove(0)
                };
            }
            let parts = self.operands(inputs, rank, rank);
            self.reduce(rank, parts, Form::Partial).remove(0)
        };
        inputs.chunks(run).enumerate().map(operand).collect()
    }
}

/// Checks the reduction of `inputs`, one for each rank, on every set of instructions.
pub(super) fn check<T: Sample>(operator: Operator, inputs: &[Vec<T>], seed: u64) {
    let ranks = inputs.len();
    let count = inputs[0].len();
    let factors = samples::<T>(0, ranks, !seed);
    let reduction = |factor: &T| match operator {
        Operator::PreMulSum => {
            let bytes = &factor.bits().to_le_bytes()[..size_of::<T>()];
            Reduction::PreMulSum(Factor::from_bytes(T::FORMAT, bytes).unwrap())
        }
        _ => Reduction::Builtin(operator),
    };
    let expect = |index| {
        let terms: Vec<T> = inputs.iter().map(|input| input[index]).collect();
        match operator {
            Operator::PreMulSum => T::reference_premul(&terms, &factors),
            _ => T::reference(operator, &terms),
        }
    };
    let expected: Vec<T> = (0..count).map(expect).collect();
    for (name, simd) in Simd::available() {
        let mut trial = Trial {
            simd,
            format: T::FORMAT,
            reductions: factors.iter().map(reduction).collect(),
            count,
            seed,
        };
        let here = trial.below(ranks);
        let parts = trial.operands(inputs, 0, here);
        for sink in trial.reduce(here, parts, Form::Complete) {
            let context = format_args!(
                "{operator} of {ranks} × {} with {name}, seed {seed}",
                T::FORMAT
            );
            assert_same(&sink.values::<T>(count), &expected, context);
        }
    }
}

pub(super) fn operators<T: Sample>() -> impl Iterator<Item = Operator> {
    T::OPERATORS
        .iter()
        .copied()
        .chain((T::FORMAT != bool::FORMAT).then_some(Operator::PreMulSum))
}
