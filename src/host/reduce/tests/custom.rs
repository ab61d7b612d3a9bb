//! Custom reducers on the host.

use super::reference::{hash, in_order, reduced, samples};
use super::trial::{Buffer, Trial};
use crate::host::reduce::*;
use crate::types::element::{
    Custom, CustomReduction, Element, ElementType, Factor, Operator, Reducer,
};

#[test]
fn a_custom_reducer_sees_the_one_order() {
    fn run<const N: usize>(count: usize)
    where
        [u8; N]: Element + bytemuck::Pod,
    {
        let combine = |a: [u8; N], b: [u8; N]| {
            std::array::from_fn(|i| a[i].wrapping_mul(3) ^ b[N - 1 - i].rotate_left(1))
        };
        let reduction = Custom::ordered(combine).reduction();
        for ranks in 1..=11 {
            let element = |rank, index| std::array::from_fn(|i| hash(rank, index, i as u64) as u8);
            let inputs: Vec<Vec<[u8; N]>> = (0..ranks)
                .map(|rank| (0..count).map(|index| element(rank, index)).collect())
                .collect();
            let terms = |index| {
                inputs
                    .iter()
                    .map(|input: &Vec<_>| input[index])
                    .collect::<Vec<_>>()
            };
            let expected: Vec<_> = (0..count)
                .flat_map(|index| in_order(&terms(index), &|term| term, &combine))
                .collect();
            let format = <[u8; N]>::FORMAT;
            let reductions = vec![reduction.clone(); ranks];
            let mut trial = Trial {
                simd: Simd::best(),
                format,
                reductions,
                count,
                seed: ranks as u64,
            };
            let parts = trial.operands(&inputs, 0, 0);
            assert!(
                trial
                    .reduce(0, parts, Form::Complete)
                    .iter()
                    .all(|sink| sink.bytes() == expected)
            );
        }
    }
    run::<1>(5000);
    run::<12>(700);
    run::<4096>(3);
}

#[test]
fn a_function_on_bytes_gets_aligned_arrays_and_cannot_break_a_bool() {
    let reduction = CustomReduction::new(true).with_host(|left, right| {
        assert!((left.as_ptr().addr() | right.as_ptr().addr()).is_multiple_of(16));
        left.iter_mut()
            .zip(right)
            .for_each(|(left, right)| *left += right);
    });
    let inputs: Vec<_> = (0..5).map(|rank| samples::<bool>(rank, 5000, 0)).collect();
    let mut trial = Trial {
        simd: Simd::best(),
        format: bool::FORMAT,
        reductions: vec![reduction.into(); 5],
        count: 5000,
        seed: 0,
    };
    let parts = inputs
        .iter()
        .enumerate()
        .map(|(rank, input)| Buffer::input(input, 4 * rank))
        .collect();
    let sinks = trial.reduce(0, parts, Form::Complete);
    assert_eq!(
        sinks[0].values::<bool>(5000),
        reduced::<bool>(Operator::BitOr, 5, 5000, 0)
    );
}

#[test]
fn what_only_a_gpu_can_do_is_refused() {
    let refusal = |reduction| {
        HostReducer::new(f32::FORMAT, &reduction, 2)
            .err()
            .unwrap()
            .to_string()
    };
    // SAFETY: the snippet is never compiled.
    let for_the_gpu = unsafe { Custom::<f32>::cuda_ordered("…") };
    assert!(refusal(for_the_gpu.reduction()).contains("only CUDA source"));
    // SAFETY: no work runs.
    let factor = unsafe { Factor::on_device(Format::of(ElementType::F32).unwrap(), 0x1000) };
    assert!(refusal(Reduction::PreMulSum(factor)).contains("device memory"));
}
