//! What depends on the processor: copies, instruction sets and the floating-point mode.

use super::reference::{assert_same, hash, samples};
use super::trial::Buffer;
use crate::host::reduce::*;
use crate::types::element::{Custom, Element, Operator, Reducer};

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
        prefetches: false,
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
