//! Medians, spreads and ratios.

use super::record::Record;

/// A comparison takes no more batches once every library's spread is below this.
pub const STEADY: f64 = 0.1;

fn sorted(times: &[f64]) -> Vec<f64> {
    let mut times = times.to_vec();
    times.sort_by(f64::total_cmp);
    times
}

pub fn median(times: &[f64]) -> f64 {
    sorted(times)[times.len() / 2]
}

/// The least and the greatest of the usual times. The slowest fifth of the batches is left out, because a
/// single interruption is common, and does not move the median.
pub fn usual_range(times: &[f64]) -> Option<[f64; 2]> {
    let times = sorted(times);
    (times.len() > 1).then(|| [times[0], times[times.len() - 1 - times.len() / 5]])
}

/// The width of the usual range, as a share of the median.
pub fn spread(times: &[f64]) -> Option<f64> {
    let [least, greatest] = usual_range(times)?;
    Some((greatest - least) / median(times))
}

/// Whether noise could explain the ratio between two figures, or could have halved or doubled it.
/// Two steady figures that are nearly equal are not noisy: they show that the ratio is about 1.
fn is_swamped(ours: &Record, theirs: &Record) -> bool {
    let (Some(ours), Some(theirs)) = (
        usual_range(&ours.batches_us),
        usual_range(&theirs.batches_us),
    ) else {
        return false;
    };
    let lowest = theirs[0] / ours[1];
    let highest = theirs[1] / ours[0];
    let width = highest / lowest;
    let could_be_equal = lowest <= 1.0 && 1.0 <= highest;
    width >= 2.0 || could_be_equal && width > (1.0 + STEADY).powi(2)
}

/// Compares the figures of one call. Each of ours gets its ratio to the library called `other`, if that is among
/// them. Without it, each figure is held against the first, only to see whether noise swamps their difference.
pub fn add_ratios(records: &mut [Record], other: &str) {
    let theirs = records.iter().position(|record| record.library == other);
    let index = theirs.unwrap_or(0);
    let Some(reference) = records.get(index).cloned() else {
        return;
    };
    for (_, record) in records.iter_mut().enumerate().filter(|it| it.0 != index) {
        record.ratio = theirs.map(|_| reference.time_us / record.time_us);
        record.noisy = is_swamped(record, &reference);
    }
}

/// The geometric mean of a library's ratios.
pub fn mean_ratio(records: &[Record], library: &str) -> Option<f64> {
    let own = records.iter().filter(|record| record.library == library);
    let logarithms = Vec::from_iter(own.filter_map(|record| Some(record.ratio?.ln())));
    let sum: f64 = logarithms.iter().sum();
    (!logarithms.is_empty()).then(|| (sum / logarithms.len() as f64).exp())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compared(ours: [f64; 5], theirs: [f64; 5]) -> Record {
        let record = |library: &str, times: [f64; 5]| Record {
            library: library.into(),
            time_us: median(&times),
            batches_us: times.into(),
            ..Record::default()
        };
        let mut records = [record("ringfold", ours), record("nccl", theirs)];
        add_ratios(&mut records, "nccl");
        assert_eq!(records[1].ratio, None);
        records[0].clone()
    }

    #[test]
    fn noise_is_flagged_only_if_it_swamps_the_ratio() {
        let steady = [1.0, 1.01, 0.99, 1.02, 9.0];
        let equal = compared(steady, steady);
        assert_eq!((equal.ratio, equal.noisy), (Some(1.0), false));
        assert!(!compared(steady, [3.0, 3.3, 3.6, 3.9, 4.0]).noisy);
        assert!(compared(steady, [0.9, 1.1, 1.2, 1.3, 1.4]).noisy);
        assert!(compared(steady, [3.0, 9.0, 13.0, 14.0, 20.0]).noisy);
        assert_eq!(spread(&[2.0, 1.0, 50.0, 2.0, 3.0]), Some(1.0));
        assert_eq!(spread(&[2.0]), None);
    }
}
