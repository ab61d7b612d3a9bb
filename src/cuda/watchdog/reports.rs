//! Reading the reports of stalls and mismatches that kernels write to pinned memory.

use std::sync::atomic::Ordering::Acquire;

use crate::cuda::layout::REPORT_WORDS;
use crate::cuda::resources::Resources;
use crate::cuda::transport::geometry::Route;
use crate::transport::Header;

/// What a captured call has in place of a number: as far as can be from those of the calls around it.
pub(crate) const CAPTURED_NUMBER: u64 = 1 << 31;

/// What a kernel says of one queue end. `kernels/queue.cu` writes it.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub route: Route,
    /// The index of the queue end.
    pub end: usize,
    /// The number in its queue of the message that it is about.
    pub message: u32,
    pub number: u64,
    pub ours: Header,
    pub theirs: Header,
    /// The host's commands, as the kernel had read them before it polled.
    pub commands: u32,
}

/// The kind of a queue end's report, or 0 if it has none.
pub(super) fn report_kind(resources: &Resources, end: usize) -> usize {
    let first_word = resources.reports.long_word(end * 8 * REPORT_WORDS);
    (first_word.load(Acquire) >> 32) as usize & 3
}

/// The reports of one kind that are whole at this moment, with at most one for each route.
pub(super) fn reports(resources: &Resources, kind: usize) -> impl Iterator<Item = Report> {
    let stripes = resources.links.geometry.stripes();
    let read = move |route: Route, end: usize| {
        Some(report_kind(resources, end)).filter(|&found| found == kind)?;
        let (words, flag) = resources
            .reports
            .read_flagged::<REPORT_WORDS>(end * 8 * REPORT_WORDS)?;
        let [commands, message, low, high, headers @ ..] = words;
        let [ours, theirs] = bytemuck::cast(headers);
        let number = u64::from(high) << 32 | u64::from(low);
        (flag as usize & 3 == kind).then_some(Report {
            route,
            end,
            message,
            number,
            ours,
            theirs,
            commands,
        })
    };
    let first_of = move |(at, route): (usize, Route)| {
        (0..stripes).find_map(|stripe| read(route, at * stripes + stripe))
    };
    Route::all(resources.links.by_peer.len())
        .enumerate()
        .filter_map(first_of)
}
