//! Generated plans: whatever the checker accepts must give the right sums on the GPU, with the host's bits.

use ringfold::{Communicator, Operation, Sum};

use crate::common::generated;
use crate::common::reference::{assert_same, bf16, hash};
use crate::support::{Gpu, LONG, paths};

fn generated_plans_agree(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let size = comm.size();
    let proofs = Vec::from_iter((0..16).filter_map(|seed| generated::proof(size, seed)));
    assert!(proofs.len() >= 4, "the checker accepted {}", proofs.len());
    for (proof, count) in proofs.iter().zip([37, LONG, 3000, 500].into_iter().cycle()) {
        generated::check_run(&mut comm, &gpu, proof, count);

        // Magnitudes that lie far apart make the order of the sum show in its bits.
        let value =
            |bits: u64| bf16::from_f32(f32::from(bits as i8) * 2_f32.powi((bits >> 8 & 31) as i32));
        let mut on_host = Vec::from_iter((0..999).map(|at| value(hash(comm.rank(), at, 0))));
        let mut on_gpu = gpu.put(&on_host);
        comm.run(Operation::all_reduce(&mut on_host, Sum).by(proof))
            .unwrap();
        comm.run(Operation::all_reduce(&mut on_gpu, Sum).by(proof))
            .unwrap();
        comm.synchronize().unwrap();
        assert_same(&gpu.get(&on_gpu), &on_host, "the GPU's bits");
    }
}

#[test]
fn generated_plans_give_the_same_bits_on_both_executors() {
    paths(4)[0].processes(generated_plans_agree);
    paths(3)[2].processes(generated_plans_agree);
    paths(5)[0].threads(generated_plans_agree);
}
