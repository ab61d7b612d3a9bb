//! XGBoost's job: growing a regression tree from histograms, with the rows spread over ranks. The same code,
//! run as one process on all the rows, finds the same splits.
//!
//!     cargo run --example xgboost_histogram_tree

mod common;

use std::collections::BTreeMap;

use common::{Outcome, noise};
use ringfold::{BitOr, Communicator, Custom, Plain, Sum};

const ROWS: usize = 4000;
const FEATURES: usize = 6;
const BINS: usize = 32;

struct Row {
    /// Feature 5 is always zero.
    values: [f32; FEATURES],
    /// In fixed point, so that sums do not depend on how the rows are spread.
    gradient: i64,
    /// The tree's node that holds the row. The children of `n` are `2n` and `2n + 1`.
    node: usize,
}

fn row(at: usize) -> Row {
    let values: [f32; FEATURES] =
        std::array::from_fn(|feature| if feature < 5 { noise(at, feature) } else { 0.0 });
    let step = |feature: usize, threshold| f32::from(values[feature] > threshold);
    let label = 4.0 * step(2, 0.25) + 2.0 * step(0, -0.5) + values[3] + 0.1 * noise(at, FEATURES);
    Row {
        values,
        gradient: (-label * 1e6) as i64,
        node: 1,
    }
}

/// A quantile sketch: how many values fall in each narrow bucket. It grows with the data's range.
type Sketch = BTreeMap<i32, u64>;

const BUCKET: f32 = 1.0 / 1024.0;

fn merge(mut left: Vec<Sketch>, right: Vec<Sketch>) -> Vec<Sketch> {
    for (left, right) in left.iter_mut().zip(right) {
        right
            .into_iter()
            .for_each(|(bucket, count)| *left.entry(bucket).or_default() += count);
    }
    left
}

/// The thresholds that divide a feature into bins of about equal weight.
fn cuts(sketch: &Sketch) -> Vec<f32> {
    let total = sketch.values().sum::<u64>();
    let mut seen = 0;
    let bin = |seen| seen * BINS as u64 / (total + 1);
    let mut ends_a_bin = |count: u64| {
        seen += count;
        bin(seen) > bin(seen - count)
    };
    sketch
        .iter()
        .filter(|(_, count)| ends_a_bin(**count))
        .map(|(bucket, _)| (bucket + 1) as f32 * BUCKET)
        .collect()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Split {
    gain: f64,
    feature: u32,
    threshold: f32,
}

impl Plain for Split {}

/// The first of the best. It does not commute, but ranks hold features in order, and keep it in the reduction.
fn better(first: Split, second: Split) -> Split {
    if second.gain > first.gain {
        second
    } else {
        first
    }
}

/// The best split of one feature, from each bin's sum of gradients and count of rows.
fn best_split(feature: usize, cuts: &[f32], bins: &[[i64; 2]]) -> Split {
    let score = |bins: &[[i64; 2]]| {
        let [gradient, rows] =
            [0, 1].map(|field| bins.iter().map(|bin| bin[field]).sum::<i64>() as f64);
        (gradient / 1e6).powi(2) / (rows + 1.0)
    };
    let split = |(at, &threshold): (usize, &f32)| {
        let gain = score(&bins[..=at]) + score(&bins[at + 1..]) - score(bins);
        Split {
            gain,
            feature: feature as u32,
            threshold,
        }
    };
    cuts.iter()
        .enumerate()
        .map(split)
        .fold(Split::default(), better)
}

/// The splits of the tree's inner nodes, level by level.
fn grow(comm: &mut Communicator) -> Outcome<Vec<Split>> {
    let rank = comm.rank();
    let size = comm.size();
    let mut rows = Vec::from_iter((rank..ROWS).step_by(size).map(row));

    // Only rank 0 has read the settings.
    let mut settings = if rank == 0 {
        "max_depth=3".to_owned()
    } else {
        String::new()
    };
    comm.broadcast_value(&mut settings, 0)?;
    let depth: usize = settings.trim_start_matches("max_depth=").parse()?;

    // A bit for each feature that any row has, and a sketch of each feature's values.
    let mut present = [0_u32];
    let mut sketches = vec![Sketch::new(); FEATURES];
    for (feature, value) in rows
        .iter()
        .flat_map(|row| row.values.into_iter().enumerate())
    {
        present[0] |= u32::from(value != 0.0) << feature;
        *sketches[feature]
            .entry((value / BUCKET).floor() as i32)
            .or_default() += 1;
    }
    comm.all_reduce(&mut present, BitOr)?;
    let cuts = Vec::from_iter(comm.all_reduce_value(sketches, merge)?.iter().map(cuts));
    let ours = (rank * FEATURES / size..(rank + 1) * FEATURES / size)
        .filter(|feature| present[0] >> feature & 1 == 1);

    let mut tree = Vec::new();
    for first in (0..depth).map(|level| 1 << level) {
        let mut histograms = vec![[[[0_i64; 2]; BINS]; FEATURES]; first];
        for row in &rows {
            for (feature, value) in row.values.iter().enumerate() {
                let bin = &mut histograms[row.node - first][feature]
                    [cuts[feature].partition_point(|cut| cut <= value)];
                *bin = [bin[0] + row.gradient, bin[1] + 1];
            }
        }
        comm.all_reduce(bytemuck::cast_slice_mut::<_, i64>(&mut histograms), Sum)?;

        // Each rank searches some of the features.
        let search = |node: &[[_; BINS]; FEATURES]| {
            ours.clone()
                .map(|feature| best_split(feature, &cuts[feature], &node[feature]))
                .fold(Split::default(), better)
        };
        let mut splits = Vec::from_iter(histograms.iter().map(search));
        comm.all_reduce(&mut splits, Custom::ordered(better))?;
        for row in &mut rows {
            let Split {
                feature, threshold, ..
            } = splits[row.node - first];
            row.node = 2 * row.node + usize::from(row.values[feature as usize] >= threshold);
        }
        tree.extend(splits);
    }
    Ok(tree)
}

fn main() -> Outcome {
    common::launch(4, |_| {
        let mut comm = Communicator::from_env()?;
        let mut alone = common::alone()?;
        let tree = grow(&mut comm)?;
        assert!(!alone.is_distributed());
        assert_eq!(tree, grow(&mut alone)?);
        // The tree has found the two steps that the labels were made from.
        for (split, (feature, threshold)) in tree.iter().zip([(2, 0.25), (0, -0.5), (0, -0.5)]) {
            assert!(
                split.feature == feature && (split.threshold - threshold).abs() < 0.06,
                "{split:?}"
            );
        }
        if comm.rank() == 0 {
            println!(
                "{} ranks, the first on {}, found the splits of one process:",
                comm.size(),
                comm.host_name()
            );
            for (
                node,
                Split {
                    gain,
                    feature,
                    threshold,
                },
            ) in (1..).zip(tree)
            {
                println!("  node {node}: feature {feature} < {threshold:+.3}, gain {gain:.1}");
            }
        }
        Ok(())
    })
}
