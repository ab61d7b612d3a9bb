//! What tests can count without a clock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;

static COUNTERS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The driver calls that this thread has made.
    pub static THREAD_CALLS: Cell<u64> = const { Cell::new(0) };
}

const TOTALS: &[&str] = &[
    "calls",
    "launches",
    "blocks",
    "instructions",
    "stream_memory_operations",
    "kernel_bytes",
    "peer_kernel_bytes",
    "peer_store_bytes",
    "peer_flag_bytes",
    "pinned_store_bytes",
    "pinned_flag_bytes",
    "peer_copies",
    "peer_copy_bytes",
    "host_to_device_bytes",
    "device_to_host_bytes",
    "allocations",
    "host_synchronisations",
    "races",
    "data_races",
    "unfenced_reuses",
    "largest_grid",
    "stalls",
    "orderings",
    "weakened",
];

/// Adds to a counter and returns its new value.
pub fn add(name: &'static str, amount: u64) -> u64 {
    let mut counters = COUNTERS.lock().unwrap();
    let counter = counters.entry(name).or_default();
    *counter += amount;
    *counter
}

/// Raises a counter that holds a maximum.
pub fn raise(name: &'static str, value: u64) {
    let mut counters = COUNTERS.lock().unwrap();
    let counter = counters.entry(name).or_default();
    *counter = value.max(*counter);
}

/// The value of a total or of an entry point's counter; `None` if `name` can be neither.
pub fn get(name: &str) -> Option<u64> {
    let known = TOTALS.contains(&name) || name.starts_with("cu");
    known.then(|| COUNTERS.lock().unwrap().get(name).copied().unwrap_or(0))
}

/// `cuMemAlloc_v2` is counted as `cuMemAlloc`.
pub fn without_version(name: &str) -> &str {
    name.split_once("_v").map_or(name, |(name, _)| name)
}
