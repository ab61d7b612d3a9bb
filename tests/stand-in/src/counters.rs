//! What tests can count without a clock.

use std::collections::BTreeMap;
use std::sync::Mutex;

static COUNTERS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

const TOTALS: [&str; 11] = [
    "calls",
    "launches",
    "kernel_bytes",
    "races",
    "peer_copies",
    "peer_copy_bytes",
    "peer_kernel_bytes",
    "host_to_device_bytes",
    "device_to_host_bytes",
    "allocations",
    "host_synchronisations",
];

/// Adds to a counter and returns its new value.
pub fn add(name: &'static str, amount: u64) -> u64 {
    let mut counters = COUNTERS.lock().unwrap();
    let counter = counters.entry(name).or_default();
    *counter += amount;
    *counter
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
