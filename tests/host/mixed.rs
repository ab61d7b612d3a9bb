//! One world whose ranks are different builds, on different systems and processors.

use ringfold::{Collective, Communicator, Operator};

use crate::common::matrix::{Case, Host, Kind, cases};
use crate::common::reference::{Sample, for_each_type, samples};

/// Each rank reduces with its own vector instructions, and then sees what the others got.
fn results_agree<T: Sample>(comm: &mut Communicator) {
    // Each rank reduces all of a short buffer, and only its share of a long one.
    for (&operator, count) in T::OPERATORS
        .iter()
        .flat_map(|operator| [(operator, 37), (operator, 20_011)])
    {
        let mut values = samples::<T>(comm.rank(), count, 5);
        comm.all_reduce(&mut values, operator).unwrap();
        let ours = Vec::from_iter(values.into_iter().map(T::bits));
        let mut all = vec![0_u64; count * comm.size()];
        comm.all_gather((&ours, &mut all)).unwrap();
        assert!(
            all.chunks(count).all(|theirs| theirs == ours),
            "{count} of {:?}, {operator:?}",
            T::FORMAT
        );
    }
}

#[test]
#[ignore = "one rank of three, which scripts/cross-test starts"]
fn two_linux_ranks_and_a_windows_rank_get_the_same_bits() {
    let mut comm = Communicator::from_env().unwrap();
    let hosts = Vec::from_iter(comm.members().iter().map(|member| member.host));
    assert_eq!(
        hosts,
        [0, 0, 1],
        "the Linux ranks share memory, and reach the third by TCP"
    );
    let system = [
        ("x86_64", "linux"),
        ("aarch64", "linux"),
        ("x86_64", "windows"),
    ][comm.rank()];
    assert_eq!((std::env::consts::ARCH, std::env::consts::OS), system);

    let long = Case::new(
        Collective::AllReduce,
        Kind::of::<f32>(),
        Operator::Sum,
        300_007,
        1,
    );
    cases(&Kind::all(), 2000, 3)
        .iter()
        .chain([&long])
        .for_each(|case| case.check(&mut comm, &Host));
    for_each_type!(results_agree(&mut comm));
}
