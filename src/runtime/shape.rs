//! Checks an operation's arguments against each other, and works out where its chunks lie.

use std::fmt::Display;

use super::buffers::{SeparateParts, Use, View, find_conflict};
use super::operation::{Counts, Operation, Partner};
use crate::plan::job::{Job, Layout, Part, Parts};
use crate::types::call::Collective::*;
use crate::types::call::Extent;
use crate::types::error::{Error, Result};

/// Gives a blank job the operation's buffers, once they are known to fit it. Returns the elements in the
/// whole buffer, where every rank knows that.
#[inline(always)]
pub(crate) fn fit(
    name: &dyn Display,
    operation: &Operation,
    rank: usize,
    ranks: usize,
    job: &mut Job,
) -> Result<Option<usize>> {
    let arguments = Arguments {
        name,
        operation,
        rank,
        ranks,
    };
    if let Partner::Matching { .. } = operation.partner {
        return Err(arguments.invalid(format_args!(
            "a receive of unknown source or length needs one buffer in host memory"
        )));
    }
    if let Some(named) = operation.partner.rank()
        && named >= ranks
    {
        return Err(arguments.invalid(format_args!("there is no rank {named} among {ranks} ranks")));
    }
    let (input, output) = arguments.sides()?;
    let Some(either) = input.or(output) else {
        return Ok(None);
    };
    job.call.format = either.format;
    job.call.memory = either.memory;
    job.input = input.map_or(0, |view| view.address);
    job.output = output.map_or(0, |view| view.address);

    // How far into the larger buffer the smaller starts, in place.
    let mut own_offset = 0;
    let in_place = operation.buffers.in_place;
    let mut whole = Some(either);
    match operation.collective {
        ReduceScatter | Scatter => {
            let parts =
                arguments.parts(&mut job.call.extent, ("input", input), ("output", output))?;
            own_offset = input.map_or(0, |_| parts.of(rank, either.format.size()).offset);
            job.output += if in_place { own_offset } else { 0 };
            job.layout = Layout::Scattered(parts);
            whole = input;
        }
        AllGather | Gather => {
            let parts =
                arguments.parts(&mut job.call.extent, ("output", output), ("input", input))?;
            own_offset = output.map_or(0, |_| parts.of(rank, either.format.size()).offset);
            job.input += if in_place { own_offset } else { 0 };
            job.layout = Layout::Gathered(parts);
            whole = output;
        }
        AllToAll => arguments.exchange(job, either, output.unwrap_or(either))?,
        _ => {
            arguments.expect("output", output.unwrap_or(either).len, either.len)?;
            job.call.extent = Extent::Count(either.len as u64);
            job.layout = Layout::Whole(either.len);
        }
    }
    if let (Some(input), Some(output), false) = (input, output, in_place) {
        arguments.pair(input, output, own_offset)?;
    }
    if let Some(separate) = &operation.buffers.separate {
        arguments.separate(separate, job, input.is_some(), output.is_some())?;
    }
    let total = whole.map_or(either.len.saturating_mul(ranks), |view| view.len);
    Ok((job.call.extent != Extent::Pairwise).then_some(total))
}

struct Arguments<'o, 'a> {
    /// What errors call the operation.
    name: &'o dyn Display,
    operation: &'o Operation<'a>,
    rank: usize,
    ranks: usize,
}

/// A buffer's name, and the buffer if this rank uses it.
type Side<'o, 'a> = (&'static str, Option<&'o View<'a>>);

impl<'o, 'a> Arguments<'o, 'a> {
    /// The input and the output, each only if this rank uses it.
    #[inline(always)]
    fn sides(&self) -> Result<(Option<&'o View<'a>>, Option<&'o View<'a>>)> {
        let Operation {
            collective,
            partner,
            buffers,
            ..
        } = self.operation;
        let is_root = *partner == Partner::Root(self.rank);
        let (reads, writes) = match (collective, partner) {
            (Barrier, _) => (false, false),
            (_, Partner::To(_)) => (true, false),
            (_, Partner::From(_)) => (false, true),
            (Broadcast | Scatter, _) => (is_root, true),
            (Reduce | Gather, _) => (true, is_root),
            (ExclusiveScan, _) => (true, self.rank > 0),
            _ => (true, true),
        };
        let side = |used: bool, view: Option<&'o View<'a>>, name: &str| match view {
            None if used => {
                Err(self.invalid(format_args!("rank {} needs an {name} buffer", self.rank)))
            }
            view => Ok(view.filter(|_| used)),
        };
        Ok((
            side(reads, buffers.input(), "input")?,
            side(writes, buffers.output.as_ref(), "output")?,
        ))
    }

    /// The parts of `whole`, of which `own` is this rank's.
    #[inline(always)]
    fn parts(
        &self,
        extent: &mut Extent,
        (whole_name, whole): Side,
        (own_name, own): Side,
    ) -> Result<Parts> {
        let own_len = own
            .filter(|_| !self.operation.buffers.in_place || whole.is_none())
            .map(|view| view.len);
        let Counts::Uneven(counts) = self.operation.counts else {
            let len = own_len.map_or_else(
                || self.even_part(whole_name, whole.map_or(0, |view| view.len)),
                Ok,
            )?;
            let total = len.saturating_mul(self.ranks);
            self.expect(whole_name, whole.map_or(total, |view| view.len), total)?;
            *extent = Extent::Count(len as u64);
            return Ok(Parts::Even(len));
        };
        *extent = if self.operation.collective.is_rooted() {
            Extent::Pairwise
        } else {
            Extent::Digest(digest(counts))
        };
        // Away from the root a rank meets only its own part, so the others' lengths do not matter.
        let Some(whole) = whole else {
            return Ok(Parts::Even(own_len.unwrap_or(0)));
        };
        let parts = self.uneven(counts, whole_name, whole.len)?;
        self.expect(
            own_name,
            own_len.unwrap_or(counts[self.rank]),
            counts[self.rank],
        )?;
        Ok(parts)
    }

    #[inline(always)]
    fn exchange(&self, job: &mut Job, input: &View, output: &View) -> Result<()> {
        let (input, output) = if let Counts::Exchanged { sent, received } = self.operation.counts {
            if self.overlap(input, output) {
                return Err(self.invalid(format_args!(
                    "with uneven parts, the input and the output may not overlap"
                )));
            }
            let parts = (
                self.uneven(sent, "input", input.len)?,
                self.uneven(received, "output", output.len)?,
            );
            self.expect(
                "part received from this rank itself",
                received[self.rank],
                sent[self.rank],
            )?;
            job.call.extent = Extent::Pairwise;
            parts
        } else {
            let len = self.even_part("input", input.len)?;
            self.expect("output", output.len, input.len)?;
            job.call.extent = Extent::Count(len as u64);
            (Parts::Even(len), Parts::Even(len))
        };
        job.layout = Layout::Exchanged {
            rank: self.rank,
            ranks: self.ranks,
            input,
            output,
        };
        Ok(())
    }

    /// Whether the two sides overlap. Where a side has separate parts, `separate` finds that out.
    #[inline(always)]
    fn overlap(&self, input: &View, output: &View) -> bool {
        self.operation.buffers.separate.is_none() && input.overlaps(output)
    }

    /// Points the job's layout at the separate parts of each side that this rank `reads` or `writes`.
    #[inline(never)]
    fn separate(
        &self,
        separate: &SeparateParts,
        job: &mut Job,
        reads: bool,
        writes: bool,
    ) -> Result<()> {
        let (input_parts, output_parts) = match &mut job.layout {
            Layout::Whole(_) => (None, None),
            Layout::Scattered(parts) => (Some(parts), None),
            Layout::Gathered(parts) => (None, Some(parts)),
            Layout::Exchanged { input, output, .. } => (Some(input), Some(output)),
        };
        let sides = [
            ("input", reads, &separate.inputs, input_parts),
            ("output", writes, &separate.outputs, output_parts),
        ];
        for (name, is_used, views, parts) in sides {
            match parts {
                _ if views.is_empty() => {}
                None => return Err(self.invalid(format_args!("the {name} must be one buffer"))),
                Some(parts) if is_used => *parts = self.locate(name, views, parts)?,
                Some(_) => {}
            }
        }
        self.check_parts_apart(reads, writes)
    }

    /// The addresses of `views`, which must be alike and have the lengths of `parts`.
    fn locate(&self, name: &str, views: &[View], parts: &Parts) -> Result<Parts> {
        self.expect(
            &format!("list of the {name}'s parts"),
            views.len(),
            self.ranks,
        )?;
        let first = &views[0];
        let locate = |(rank, view): (usize, &View)| {
            if (view.format, view.memory) != (first.format, first.memory) {
                return Err(self.invalid(format_args!(
                    "part 0 of the {name} is {} in {} memory, but part {rank} is {} in {} memory",
                    first.format, first.memory, view.format, view.memory
                )));
            }
            let len = parts.of(rank, 1).len;
            if view.len != len {
                return Err(self.wrong_length(&format!("{name}'s part {rank}"), view.len, len));
            }
            let offset = view.address;
            Ok(Part { offset, len })
        };
        let parts = views.iter().enumerate().map(locate);
        Ok(Parts::Separate(parts.collect::<Result<_>>()?))
    }

    /// No output may overlap another buffer, except that this rank's own part may be the call's other side.
    fn check_parts_apart(&self, reads: bool, writes: bool) -> Result<()> {
        let [inputs, outputs] = self.operation.buffers.sides();
        let own = |views: &[View]| views.get(self.rank).map(View::bytes);
        let in_place = match self.operation.collective {
            AllGather | Gather => own(outputs),
            ReduceScatter | Scatter => outputs
                .first()
                .map(View::bytes)
                .filter(|it| own(inputs).as_ref() == Some(it)),
            _ => None,
        };
        let own_input = if inputs.len() == 1 { 0 } else { self.rank };
        let inputs = inputs.iter().enumerate();
        let inputs = inputs
            .filter(|&(at, view)| reads && (at != own_input || Some(view.bytes()) != in_place));
        let read = inputs.map(|(_, view)| (view, false));
        let written = outputs.iter().filter(|_| writes).map(|view| (view, true));
        let uses = Vec::from_iter(
            read.chain(written)
                .map(|(view, is_written)| Use::of(view, is_written)),
        );
        match find_conflict(&uses) {
            None => Ok(()),
            Some((first, second)) => Err(self.invalid(format_args!(
                "the buffers {:#x?} and {:#x?} overlap, but not as they would in place",
                uses[first].bytes, uses[second].bytes
            ))),
        }
    }

    /// Two separate buffers must be alike, and either apart or exactly in place.
    #[inline(always)]
    fn pair(&self, input: &View, output: &View, own_offset: usize) -> Result<()> {
        if (input.format, input.memory) != (output.format, output.memory) {
            return Err(self.invalid(format_args!(
                "the input is {} in {} memory, but the output is {} in {} memory",
                input.format, input.memory, output.format, output.memory
            )));
        }
        let (larger, smaller) = if matches!(self.operation.collective, AllGather | Gather) {
            (output, input)
        } else {
            (input, output)
        };
        if self.overlap(input, output) && smaller.address != larger.address + own_offset {
            return Err(self.invalid(format_args!(
                "the input {:#x?} and the output {:#x?} overlap, but not as they would in place",
                input.bytes(),
                output.bytes()
            )));
        }
        Ok(())
    }

    #[inline(always)]
    fn even_part(&self, name: &str, len: usize) -> Result<usize> {
        if len.is_multiple_of(self.ranks) {
            return Ok(len / self.ranks);
        }
        Err(self.invalid(format_args!(
            "the {name} has {len} elements, which do not divide among {} ranks",
            self.ranks
        )))
    }

    fn uneven(&self, counts: &[usize], name: &str, len: usize) -> Result<Parts> {
        self.expect("list of counts", counts.len(), self.ranks)?;
        let ends = counts.iter().scan(0_usize, |end, &count| {
            *end = end.saturating_add(count);
            Some(*end)
        });
        let starts: Box<[usize]> = [0].into_iter().chain(ends).collect();
        self.expect(name, len, starts[self.ranks])?;
        Ok(Parts::Uneven(starts))
    }

    #[inline(always)]
    fn expect(&self, name: &str, actual: usize, expected: usize) -> Result<()> {
        if actual == expected {
            Ok(())
        } else {
            Err(self.wrong_length(name, actual, expected))
        }
    }

    #[cold]
    fn wrong_length(&self, name: &str, actual: usize, expected: usize) -> Error {
        Error::Length {
            what: format!("{}: the {name}", self.name),
            expected,
            actual,
        }
    }

    #[cold]
    fn invalid(&self, problem: std::fmt::Arguments) -> Error {
        Error::Invalid(format!("{}: {problem}", self.name))
    }
}

/// Lists that differ in one place always get different digests; others do all but once in 2^64.
fn digest(counts: &[usize]) -> u64 {
    counts.iter().fold(0, |digest: u64, &count| {
        let mixed = (digest ^ count as u64)
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 32)
    })
}
