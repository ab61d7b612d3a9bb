//! Every type and operator, with each set of instructions that this CPU has, against a scalar reference.

#[path = "../../../tests/common/reference.rs"]
mod reference;

use std::ptr;

use super::*;
use crate::types::element::{
    Custom, CustomReduction, Element, ElementType, F8E4M3, F8E5M2, Factor, Operator, Reducer,
};
use reference::{Sample, assert_same, bf16, f16, for_each_type, hash, in_order, reduced, samples};

const GUARD: u8 = 0xa5;

/// Bytes at a chosen distance past a cache line, between guards that are checked on every read.
struct Buffer {
    memory: Vec<u8>,
    start: usize,
    len: usize,
    form: Form,
    factor: Option<u64>,
}

impl Buffer {
    fn new(len: usize, form: Form, shift: usize) -> Self {
        let memory = vec![GUARD; len + 256];
        let start = 64 + memory.as_ptr().align_offset(64) + shift % 64;
        Self {
            memory,
            start,
            len,
            form,
            factor: None,
        }
    }

    fn input<T: Element>(values: &[T], shift: usize) -> Self {
        let mut buffer = Self::new(size_of_val(values), Form::Term, shift);
        // SAFETY: the buffer has room for the values, which have no padding.
        unsafe {
            ptr::copy_nonoverlapping(values.as_ptr().cast(), buffer.ptr(), size_of_val(values))
        };
        buffer
    }

    fn ptr(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn operand(&mut self) -> Operand {
        Operand {
            ptr: self.ptr(),
            form: self.form,
            factor: self.factor,
        }
    }

    fn bytes(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (bytes, after) = rest.split_at(self.len);
        assert!(
            before.iter().chain(after).all(|&byte| byte == GUARD),
            "a write out of bounds"
        );
        bytes
    }

    fn values<T: Sample>(&self, count: usize) -> Vec<T> {
        let value = |bytes: &[u8]| {
            let value = T::with_bits(
                bytes
                    .iter()
                    .rfold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            );
            assert_eq!(value.bits() as u8, bytes[0], "not a value of the type");
            value
        };
        self.bytes()
            .chunks(size_of::<T>())
            .take(count)
            .map(value)
            .collect()
    }
}

/// One reduction, carried out as a plan might: in several steps, through buffers at random alignments.
struct Trial {
    simd: Simd,
    format: Format,
    /// Each rank's.
    reductions: Vec<Reduction>,
    count: usize,
    seed: u64,
}

impl Trial {
    fn below(&mut self, bound: usize) -> usize {
        self.seed = hash(0, 0, self.seed);
        self.seed as usize % bound
    }

    fn shift(&mut self) -> usize {
        [0, self.below(8) * 8, self.below(64)][self.below(3)]
    }

    fn reducer(&self, rank: usize) -> HostReducer {
        HostReducer::using(
            self.simd,
            self.format,
            &self.reductions[rank],
            self.reductions.len(),
        )
        .unwrap()
    }

    /// Reduces on `rank` into up to three sinks, of which one may be an operand, and returns them.
    fn reduce(&mut self, rank: usize, mut parts: Vec<Buffer>, form: Form) -> Vec<Buffer> {
        let reduction = self.reductions[rank].clone();
        let len = self.count * reduction.width(self.format, form);
        let operands: Vec<_> = parts.iter_mut().map(Buffer::operand).collect();
        let mut sinks: Vec<_> = (0..1 + self.below(3))
            .map(|_| Buffer::new(len, form, self.shift()))
            .collect();
        let reused = self.below(2 * parts.len());
        if parts.get(reused).is_some_and(|part| part.len >= len) {
            let at = self.below(sinks.len());
            sinks[at] = Buffer {
                form,
                factor: None,
                ..parts.swap_remove(reused)
            };
        }
        let pointers: Vec<_> = sinks.iter_mut().map(Buffer::ptr).collect();
        let reducer = self.reducer(rank);
        // SAFETY: each buffer holds `count` elements of its form, and a reused one is at least as wide.
        unsafe { reducer.reduce(&operands, &pointers, self.count, form, self.below(2) == 0) };
        sinks
    }

    /// Operands for the ranks from `first` on: runs of `2^k` ranks, each reduced beforehand or sent as a term.
    fn operands<T: Element>(
        &mut self,
        inputs: &[Vec<T>],
        first: usize,
        here: usize,
    ) -> Vec<Buffer> {
        let run = if self.below(2) == 0 {
            1
        } else {
            1 << self.below(inputs.len().ilog2() as usize + 1)
        };
        let run = if run == inputs.len() { 1 } else { run };
        let operand = |(index, inputs): (usize, &[Vec<T>])| {
            let rank = first + index * run;
            if let [input] = inputs {
                let input = Buffer {
                    factor: self.reducer(rank).factor(),
                    ..Buffer::input(input, self.shift())
                };
                // A term that scaling would widen travels unscaled.
                let is_unscaled =
                    self.reductions[rank].width(self.format, Form::Term) > self.format.size();
                return if rank == here || is_unscaled {
                    input
                } else {
                    self.reduce(rank, vec![input], Form::Term).remove(0)
                };
            }
            let parts = self.operands(inputs, rank, rank);
            self.reduce(rank, parts, Form::Partial).remove(0)
        };
        inputs.chunks(run).enumerate().map(operand).collect()
    }
}

/// Checks the reduction of `inputs`, one for each rank, on every set of instructions.
fn check<T: Sample>(operator: Operator, inputs: &[Vec<T>], seed: u64) {
    let ranks = inputs.len();
    let count = inputs[0].len();
    let factors = samples::<T>(0, ranks, !seed);
    let reduction = |factor: &T| match operator {
        Operator::PreMulSum => {
            let bytes = &factor.bits().to_le_bytes()[..size_of::<T>()];
            Reduction::PreMulSum(Factor::from_bytes(T::FORMAT, bytes).unwrap())
        }
        _ => Reduction::Builtin(operator),
    };
    let expect = |index| {
        let terms: Vec<T> = inputs.iter().map(|input| input[index]).collect();
        match operator {
            Operator::PreMulSum => T::reference_premul(&terms, &factors),
            _ => T::reference(operator, &terms),
        }
    };
    let expected: Vec<T> = (0..count).map(expect).collect();
    for (name, simd) in Simd::available() {
        let mut trial = Trial {
            simd,
            format: T::FORMAT,
            reductions: factors.iter().map(reduction).collect(),
            count,
            seed,
        };
        let here = trial.below(ranks);
        let parts = trial.operands(inputs, 0, here);
        for sink in trial.reduce(here, parts, Form::Complete) {
            let context = format_args!(
                "{operator} of {ranks} × {} with {name}, seed {seed}",
                T::FORMAT
            );
            assert_same(&sink.values::<T>(count), &expected, context);
        }
    }
}

fn operators<T: Sample>() -> impl Iterator<Item = Operator> {
    T::OPERATORS
        .iter()
        .copied()
        .chain((T::FORMAT != bool::FORMAT).then_some(Operator::PreMulSum))
}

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

#[test]
fn a_copy_reaches_every_sink_and_nothing_else() {
    for bytes in (0..300).chain([2048, 2049, 5000, 70_001]) {
        let data = samples::<u8>(0, bytes, 0);
        for case in 0..16 {
            let mut source = Buffer::input(&data, hash(bytes, case, 0) as usize);
            let mut sinks: Vec<_> = (0..case % 4)
                .map(|sink| {
                    Buffer::new(
                        bytes,
                        Form::Term,
                        hash(bytes, case, sink as u64 + 1) as usize,
                    )
                })
                .collect();
            let mut pointers: Vec<_> = sinks.iter_mut().map(Buffer::ptr).collect();
            if case & 4 != 0 {
                pointers.insert(bytes % (pointers.len() + 1), source.ptr());
            }
            // SAFETY: every buffer has `bytes` bytes, and they are apart or equal to the source.
            unsafe { copy(source.ptr(), &pointers, bytes, case & 8 != 0) };
            assert!(
                sinks
                    .iter()
                    .chain([&source])
                    .all(|sink| sink.bytes() == data),
                "{bytes} bytes, case {case}"
            );
        }
    }
}

/// The other tests use every set that the CPU has. This one says which those were, whether or not output is
/// captured, and checks that none was overlooked.
#[test]
fn the_tests_say_which_instruction_sets_they_cover() {
    use std::io::Write;
    let covered = Vec::from_iter(Simd::available().map(|(name, _)| name));
    let mut expected = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        expected.extend(is_x86_feature_detected!("avx512vbmi").then_some("AVX-512"));
        expected.extend(is_x86_feature_detected!("avx2").then_some("AVX2"));
    }
    expected.extend(cfg!(target_arch = "aarch64").then_some("NEON"));
    expected.push("portable");
    writeln!(
        std::io::stderr(),
        "reductions are tested with: {}",
        covered.join(", ")
    )
    .unwrap();
    assert_eq!(covered, expected);
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn the_thread_s_floating_point_mode_changes_no_bit_and_is_restored() {
    use float_mode::register;
    // Flush subnormals, and round towards zero.
    let unusual = if cfg!(target_arch = "x86_64") {
        0xe040
    } else {
        0x01c0_0000
    };
    let tiny = Vec::from_iter((1..300).map(f32::from_bits));
    let inputs = [0, 1].map(|rank| [tiny.clone(), samples::<f32>(rank, 300, 1)].concat());
    let expected = Vec::from_iter(inputs[0].iter().zip(&inputs[1]).map(|(a, b)| a + b));
    let operands = inputs.each_ref().map(|input| Operand {
        ptr: input.as_ptr().cast(),
        form: Form::Term,
        factor: None,
    });
    let custom = Custom::commutative(|a: f32, b: f32| a + b).reduction();
    for reduction in [Reduction::Builtin(Operator::Sum), custom] {
        for (name, simd) in Simd::available() {
            let reducer = HostReducer::using(simd, f32::FORMAT, &reduction, 2).unwrap();
            let mut sums = vec![0.0_f32; expected.len()];
            let usual = register::read();
            // SAFETY: nothing but the reduction computes in the unusual mode, and all arrays have one length.
            let afterwards = unsafe {
                register::write(usual | unusual);
                reducer.reduce(
                    &operands,
                    &[sums.as_mut_ptr().cast()],
                    sums.len(),
                    Form::Complete,
                    false,
                );
                let afterwards = register::read();
                register::write(usual);
                afterwards
            };
            assert_eq!(afterwards & register::MODE, register::DEFAULT | unusual);
            assert_same(&sums, &expected, name);
        }
    }
}
