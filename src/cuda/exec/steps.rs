//! A plan's steps as the kernel takes them: with at most [`MAX_FAN`] sources and sinks each.

use std::collections::HashMap;

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use crate::cuda::layout::{
    self, BUFFER, INTERMEDIATE, MAX_FAN, Operand, PEER, SCALED_BUFFER, SCRATCH,
};
use crate::plan::job::Job;
use crate::plan::{Form, Place, Step};
use crate::types::element::Operator;

/// The indices of the input and the output among a chunk's addresses.
pub(super) const INPUT: usize = 0;
pub(super) const OUTPUT: usize = 1;

/// The forms in the order of `Job::widths` in build.rs.
pub(super) const FORMS: [Form; 3] = [Form::Term, Form::Partial, Form::Complete];

fn form_index(form: Form) -> u8 {
    match form {
        Form::Term => 0,
        Form::Partial => 1,
        Form::Complete => 2,
    }
}

impl Operand {
    fn new(kind: usize, form: Form, index: usize) -> Self {
        Self {
            kind: kind as u8,
            form: form_index(form),
            index: index as u16,
        }
    }

    /// The elements at one of the chunk's addresses, which may have to be multiplied by that address's factor.
    pub(super) fn buffer(index: usize, is_scaled: bool) -> Self {
        Self::new(
            if is_scaled { SCALED_BUFFER } else { BUFFER },
            Form::Complete,
            index,
        )
    }

    pub(super) fn peer(self) -> Option<usize> {
        (usize::from(self.kind) == PEER).then_some(self.index.into())
    }

    pub(super) fn buffer_index(self) -> Option<usize> {
        [BUFFER, SCALED_BUFFER]
            .contains(&self.kind.into())
            .then_some(self.index.into())
    }
}

#[derive(Clone)]
pub(super) struct KernelStep {
    pub sources: SmallVec<[Operand; MAX_FAN]>,
    pub sinks: SmallVec<[Operand; MAX_FAN]>,
    pub chunks: SmallVec<[usize; 2]>,
    pub lag: usize,
    /// The form of the result.
    pub form: Form,
    /// Whether it passes the bytes of its one source on unchanged.
    pub copies: bool,
}

impl KernelStep {
    fn of(job: &Job, step: &Step) -> Self {
        let operand = |place, form| match place {
            Place::Input => Operand::buffer(INPUT, job.call.operator == Some(Operator::PreMulSum)),
            Place::Output => Operand::buffer(OUTPUT, false),
            Place::Scratch => Operand::new(SCRATCH, form, 0),
            Place::Peer(peer) => Operand::new(PEER, form, peer),
        };
        Self {
            sources: step
                .sources
                .iter()
                .map(|source| operand(source.place, source.form))
                .collect(),
            sinks: step
                .sinks
                .iter()
                .map(|&sink| operand(sink, step.form()))
                .collect(),
            chunks: step.chunks().into(),
            lag: step.lag,
            form: step.form(),
            copies: job.copies(&step.sources, step.form()),
        }
    }

    /// Appends the step to `steps`, split into several if it has more than [`MAX_FAN`] sources or sinks. Returns the
    /// number of extra scratch tiles that hold the intermediate results.
    ///
    /// The new steps wait for the same queues as the original step, one after another, so they cannot deadlock unless
    /// the original step does.
    fn split_into(mut self, steps: &mut Vec<Self>) -> usize {
        let mut intermediates = 0;
        let mut intermediate = |form| {
            intermediates += 1;
            Operand::new(INTERMEDIATE, form, intermediates - 1)
        };
        while self.sources.len() > MAX_FAN {
            let sources = std::mem::take(&mut self.sources);
            for group in sources.chunks(MAX_FAN) {
                let mut sum = group[0];
                if group.len() > 1 {
                    sum = intermediate(Form::Partial);
                    let chunks = self.chunks.clone();
                    steps.push(Self {
                        sources: group.into(),
                        sinks: smallvec![sum],
                        chunks,
                        form: Form::Partial,
                        ..self
                    });
                }
                self.sources.push(sum);
            }
        }
        let sinks = std::mem::take(&mut self.sinks);
        if sinks.len() > MAX_FAN && (!self.copies || self.sources[0].peer().is_some()) {
            let result = intermediate(self.form);
            steps.push(Self {
                sinks: smallvec![result],
                ..self.clone()
            });
            self.sources = smallvec![result];
            self.copies = true;
        }
        steps.extend(sinks.chunks(MAX_FAN).map(|sinks| Self {
            sinks: sinks.into(),
            ..self.clone()
        }));
        intermediates * self.chunks.len()
    }
}

/// A job's steps, both as Rust values and encoded for the kernel.
pub(super) struct Steps {
    pub steps: Vec<KernelStep>,
    /// The `Step` records, then their operands, then their pieces.
    pub words: Vec<u64>,
    /// The chunks that the steps use. A piece is an index into this list.
    pub chunks: Vec<usize>,
    pub intermediate_tiles: usize,
    pub uses_queues: bool,
    pub longest_lag: usize,
    /// The most tiles that one step reads.
    pub most_reads: usize,
}

impl Steps {
    /// The result depends only on the job's plan and operator.
    pub fn of(job: &Job) -> Self {
        Self::new(
            job.plan
                .steps()
                .iter()
                .map(|step| KernelStep::of(job, step)),
        )
    }

    pub fn new(whole: impl IntoIterator<Item = KernelStep>) -> Self {
        let mut steps = Vec::new();
        let intermediate_tiles = whole
            .into_iter()
            .map(|step| step.split_into(&mut steps))
            .max()
            .unwrap_or(0);
        let mut records = Vec::new();
        let mut operands = Vec::<Operand>::new();
        let mut pieces = Vec::<u32>::new();
        let mut chunks = Vec::new();
        let mut indices = HashMap::new();
        let operands_start = steps.len() * size_of::<layout::Step>();
        let operand_count: usize = steps
            .iter()
            .map(|step| step.sources.len() + step.sinks.len())
            .sum();
        let pieces_start = operands_start + operand_count * size_of::<Operand>();
        for step in &steps {
            records.push(layout::Step {
                operands: (operands_start + size_of_val(&operands[..])) as u32,
                pieces: (pieces_start + size_of_val(&pieces[..])) as u32,
                piece_count: step.chunks.len() as u32,
                chunk: step.chunks[0] as u32,
                lag: step.lag as u32,
                source_count: step.sources.len() as u8,
                sink_count: step.sinks.len() as u8,
                form: form_index(step.form),
                copies: step.copies.into(),
            });
            operands.extend(step.sources.iter().chain(&step.sinks));
            for &chunk in &step.chunks {
                pieces.push(*indices.entry(chunk).or_insert_with(|| {
                    chunks.push(chunk);
                    chunks.len() as u32 - 1
                }));
            }
        }
        let mut words = Vec::new();
        let bytes = [
            bytemuck::cast_slice::<_, u8>(&records),
            bytemuck::cast_slice(&operands),
            bytemuck::cast_slice(&pieces),
        ];
        append(&mut words, &bytes.concat());
        Self {
            words,
            chunks,
            intermediate_tiles,
            uses_queues: operands.iter().any(|operand| operand.peer().is_some()),
            longest_lag: steps.iter().map(|step| step.lag).max().unwrap_or(0),
            most_reads: steps
                .iter()
                .map(|step| step.sources.len())
                .max()
                .unwrap_or(0),
            steps,
        }
    }
}

/// Appends records to a program, padded to whole words. Returns their offset in bytes.
pub(super) fn append<T: Pod>(words: &mut Vec<u64>, records: &[T]) -> u32 {
    let start = words.len();
    let bytes: &[u8] = bytemuck::cast_slice(records);
    words.resize(start + bytes.len().div_ceil(8), 0);
    bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
    8 * start as u32
}
