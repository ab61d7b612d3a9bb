//! The built-in operators give the promised bits.

use super::reference::{
    Sample, assert_same, bf16, f16, for_each_type, hash, in_order, reduced, samples,
};
use super::trial::{Buffer, check, operators};
use crate::host::reduce::*;
use crate::types::element::{Element, F8E4M3, F8E5M2, Operator};

#[test]
fn any_length_and_number_of_ranks_gives_the_promised_bits() {
    fn run<T: Sample>() {
        let shapes =
            (1..=9).flat_map(|ranks| [0, 1, 2, 7, 33, 255, 256, 391].map(|count| (ranks, count)));
        let more = [
            (2, 4500),
            (3, 4099),
            (13, 300),
            (16, 70),
            (17, 70),
            (33, 70),
            (100, 67),
            (300, 65),
        ];
        for (seed, (ranks, count)) in (0..).zip(shapes.chain(more)) {
            let inputs: Vec<_> = (0..ranks)
                .map(|rank| samples::<T>(rank, count, seed))
                .collect();
            operators::<T>().for_each(|operator| {
                check(
                    operator,
                    &inputs,
                    hash(operator as usize, size_of::<T>(), seed),
                )
            });
        }
    }
    for_each_type!(run());
}

/// Zeros, extremes, subnormals, infinities and NaNs, whichever type reads them.
fn edges<T: Sample>() -> Vec<T> {
    let bits = 8 * size_of::<T>() as u32;
    let runs = (0..=11.min(bits - 1)).map(|ones| ((1_u64 << ones) - 1) << (bits - 1 - ones));
    let near = runs.flat_map(|run| [run, run + 1, run.wrapping_sub(1)]);
    near.flat_map(|word| [word, word ^ 1 << (bits - 1)])
        .map(T::with_bits)
        .collect()
}

#[test]
fn special_values_give_the_promised_bits() {
    fn run<T: Sample>() {
        let values = if size_of::<T>() == 1 {
            (0..256).map(T::with_bits).collect()
        } else {
            edges::<T>()
        };
        let left = values
            .iter()
            .flat_map(|&value| vec![value; values.len()])
            .collect();
        let pairs = [left, values.repeat(values.len())];
        let edges = edges::<T>();
        let pick = |rank| {
            (0..999)
                .map(|index| edges[hash(rank, index, 0) as usize % edges.len()])
                .collect()
        };
        let fives: Vec<Vec<T>> = (0..5).map(pick).collect();
        for operator in operators::<T>() {
            check(operator, &pairs, 1);
            check(operator, &fives, 2);
            check(operator, &fives[..1], 3);
        }
    }
    for_each_type!(run());
}

/// The result of converting one operand with each set of instructions.
fn converted<T: Sample, From: Element>(
    operator: Operator,
    ranks: usize,
    partials: &[From],
    expected: &[T],
) {
    for (name, simd) in Simd::available() {
        let reducer =
            HostReducer::using(simd, T::FORMAT, &Reduction::Builtin(operator), ranks).unwrap();
        let mut buffer = Buffer {
            form: Form::Partial,
            ..Buffer::input(partials, 0)
        };
        // SAFETY: the sink starts at the operand, which is at least as wide.
        unsafe {
            reducer.reduce(
                &[buffer.operand()],
                &[buffer.ptr()],
                partials.len(),
                Form::Complete,
                false,
            )
        };
        let context = format_args!("{operator} of {ranks} × {} with {name}", T::FORMAT);
        assert_same(&buffer.values::<T>(partials.len()), expected, context);
    }
}

#[test]
fn narrowing_rounds_every_tie_and_keeps_every_nan() {
    let lows = [
        0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff,
    ];
    let wide: Vec<f32> = (0..=0xffff)
        .flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)))
        .collect();
    fn run<T: Sample>(wide: &[f32], narrow: fn(f32) -> T) {
        converted(
            Operator::Sum,
            2,
            wide,
            &wide.iter().copied().map(narrow).collect::<Vec<_>>(),
        );
    }
    run(&wide, f16::from_f32);
    run(&wide, bf16::from_f32);
    run(&wide, F8E4M3::from_f32);
    run(&wide, F8E5M2::from_f32);
}

#[test]
fn an_integer_mean_truncates_for_any_number_of_ranks() {
    fn run<T: Sample + Into<i128>>() {
        let sums: Vec<T> = (0..256)
            .map(T::with_bits)
            .chain(edges())
            .chain(samples(0, 200, 0))
            .collect();
        for ranks in (1..=260).chain([641, 1000, 32767, 32768, 32769, 65535, 65536, 65537]) {
            let quotient = |&sum: &T| T::with_bits((sum.into() / ranks as i128) as u64);
            converted(
                Operator::Mean,
                ranks,
                &sums,
                &sums.iter().map(quotient).collect::<Vec<_>>(),
            );
        }
    }
    for_each_type!(@ run() i8, u8, i16, u16, i32, u32, i64, u64);
}

#[test]
fn the_promises_hold_on_worked_examples() {
    assert_eq!(
        f32::reference(Operator::Sum, &[1e8, 1.0, -1e8, 1.0, 3.0]),
        3.0
    );
    assert_eq!(f16::reference(Operator::Mean, &[f16::MAX; 3]), f16::MAX);
    assert_eq!(
        f16::reference(Operator::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32)).to_f32(),
        2050.0
    );
    assert_eq!(
        f32::reference(Operator::Min, &[0.0, f32::NAN, -0.0]).to_bits(),
        1 << 31
    );
    assert_eq!(i8::reference(Operator::Mean, &[100, 100, 0]), -18);
    let tree = in_order(&[0, 1, 2, 3, 4, 5, 6], &|rank| rank.to_string(), &|a, b| {
        format!("({a}+{b})")
    });
    assert_eq!(tree, "(((0+1)+(2+3))+((4+5)+6))");
}

#[test]
fn samples_show_the_order_and_keep_products_finite() {
    let in_line = (0..100).map(|index| (0..4).map(|rank| f32::sample(rank, index, 0)).sum::<f32>());
    assert!(
        in_line
            .zip(reduced::<f32>(Operator::Sum, 4, 100, 0))
            .filter(|(a, b)| a != b)
            .count()
            > 10
    );
    assert!(
        reduced::<f16>(Operator::Product, 101, 1000, 0)
            .iter()
            .all(|product| product.is_normal())
    );
}

#[test]
fn the_most_operands_are_reduced_in_order() {
    for ranks in [4097, 65535, 65536] {
        let mut inputs: Vec<_> = (0..ranks).map(|rank| samples::<f32>(rank, 67, 0)).collect();
        let operand = |input: &mut Vec<f32>| Operand {
            ptr: input.as_ptr().cast(),
            form: Form::Term,
            factor: None,
            prefetches: false,
        };
        let operands: Vec<_> = inputs.iter_mut().map(operand).collect();
        let expected = reduced(Operator::Sum, ranks, 67, 0);
        for (name, simd) in Simd::available() {
            let reducer =
                HostReducer::using(simd, f32::FORMAT, &Reduction::Builtin(Operator::Sum), ranks)
                    .unwrap();
            let mut sum = [0.0_f32; 67];
            // SAFETY: every array has 67 elements.
            unsafe {
                reducer.reduce(
                    &operands,
                    &[sum.as_mut_ptr().cast()],
                    67,
                    Form::Complete,
                    false,
                )
            };
            assert_same(&sum, &expected, name);
        }
    }
}
