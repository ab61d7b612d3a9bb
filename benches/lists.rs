//! What a list costs beside one buffer, and saves beside separate calls. The ranks are two threads.
//!
//!     cargo bench --bench lists

mod timing;

use std::time::Instant;

use ringfold::{Communicator, Config, Max, Result, Sum};

/// The lengths of the 161 parameter tensors of a ResNet-50.
fn resnet_50() -> Vec<usize> {
    // A convolution's weights, and the scale and shift of the batch normalisation after it.
    let layer = |inputs: usize, outputs: usize, side: usize| {
        [inputs * outputs * side * side, outputs, outputs]
    };
    let mut lengths = layer(3, 64, 7).to_vec();
    let mut channels = 64;
    for (blocks, width) in [(3, 64), (4, 128), (6, 256), (3, 512)] {
        for block in 0..blocks {
            lengths.extend(
                [
                    layer(channels, width, 1),
                    layer(width, width, 3),
                    layer(width, 4 * width, 1),
                ]
                .concat(),
            );
            lengths.extend(
                (block == 0)
                    .then(|| layer(channels, 4 * width, 1))
                    .into_iter()
                    .flatten(),
            );
            channels = 4 * width;
        }
    }
    lengths.extend([channels * 1000, 1000]);
    assert_eq!((lengths.len(), lengths.iter().sum()), (161, 25_557_032));
    lengths
}

type Tensors = Vec<Vec<f32>>;
type Way = fn(&mut Communicator, &mut Tensors) -> Result<()>;

const LIST: Way = |comm, tensors| comm.all_reduce_list(tensors, Sum);
const CALLS: Way = |comm, tensors| {
    tensors
        .iter_mut()
        .try_for_each(|tensor| comm.all_reduce(tensor, Sum))
};

const ROUNDS: usize = 21;

/// The median seconds that the slower rank takes for each of two ways, which take turns.
fn race(comm: &mut Communicator, ways: [(Way, &[usize]); 2]) -> Result<[f64; 2]> {
    let fill = |&len: &usize| Vec::from_iter((0..len).map(|at| (at % 7) as f32));
    let mut tensors = ways.map(|(_, lengths)| Tensors::from_iter(lengths.iter().map(fill)));
    let mut times = timing::median_seconds(ROUNDS, |way, start| {
        comm.barrier()?;
        *start = Instant::now();
        ways[way].0(comm, &mut tensors[way])
    })?;
    let is_right = |(at, &sum): (usize, &f32)| sum == ((at % 7) << ROUNDS) as f32;
    assert!(
        tensors
            .iter()
            .flatten()
            .all(|tensor| tensor.iter().enumerate().all(is_right))
    );
    comm.all_reduce(&mut times, Max)?;
    Ok(times)
}

fn rank(mut comm: Communicator, link: &str) -> Result<()> {
    let resnet = resnet_50();
    let total = [resnet.iter().sum()];
    let small = [64; 1000];
    let cases = [
        ("ResNet-50", &resnet[..], "one buffer", &total[..]),
        ("1,000 × 64", &small, "1,000 calls", &small),
    ];
    for (name, lengths, rival, rival_lengths) in cases {
        let [list, other] = race(&mut comm, [(LIST, lengths), (CALLS, rival_lengths)])?
            .map(|seconds| seconds * 1e3);
        if comm.rank() == 0 {
            println!(
                "{link:13}  {name:10}  list {list:7.3} ms  {rival:11} {other:7.3} ms  ratio {:.3}",
                list / other
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    for (link, shared_memory) in [("shared memory", true), ("TCP", false)] {
        let mut config = Config::from_env()?;
        config.shared_memory = shared_memory;
        let ranks = Communicator::join_all(&[config.clone(), config])?;
        let threads = Vec::from_iter(
            ranks
                .into_iter()
                .map(|comm| std::thread::spawn(move || rank(comm, link))),
        );
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a rank panicked"))?;
    }
    Ok(())
}
