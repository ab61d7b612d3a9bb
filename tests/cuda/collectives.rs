//! Results: against the independent reference, and against the host bit for bit.

use ringfold::cudarc::driver::CudaContext;
use ringfold::raw::{Buffers, ElementType, Factor, Format, Reduction};
use ringfold::{Algorithm, Collective, Custom, Memory, Operator, Plain, Sum, View};

use crate::common::matrix::{Arena, Case, Kind, algorithms, cases, collectives};
use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{assert_same, bf16, f16, hash, in_order, reduced, samples};
use crate::support::{self, Gpu, LONG, core, in_rounds, one_gpu, paths, some_host_slots, spread};

fn local(size: usize) -> Ranks {
    Ranks::new(size, Links::Shared).with(spread)
}

#[test]
fn threads_agree_with_the_reference_on_every_path() {
    paths(3)
        .into_iter()
        .for_each(|ranks| _ = ranks.threads(core));
}

#[test]
fn processes_agree_with_the_reference_on_every_path() {
    paths(3).into_iter().for_each(|ranks| ranks.processes(core));
}

#[test]
fn processes_agree_with_the_reference_behind_stream_waits() {
    paths(2)[0].with(in_rounds).processes(core);
    paths(2)[2].with(in_rounds).processes(core);
}

/// A short message's flag wraps after 64 messages. The words that the first messages leave untouched still hold
/// zeros then, and must not pass for the data of a longer one.
#[test]
fn short_messages_stay_right_when_their_flags_wrap() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        for salt in 0..70 {
            let count = if salt < 64 { 1 } else { 1024 };
            let mut values = gpu.put(&samples::<f32>(comm.rank(), count, salt));
            comm.all_reduce(&mut values, Sum).unwrap();
            assert_same(
                &gpu.get(&values),
                &reduced(Operator::Sum, 2, count, salt),
                salt,
            );
        }
    });
}

#[test]
fn a_link_between_hosts_may_have_several_sockets() {
    paths(2)[2]
        .with(|rank, config| {
            spread(rank, config);
            config.set("RINGFOLD_SOCKETS", "3").unwrap();
        })
        .processes(core);
}

#[test]
fn ranks_can_share_one_gpu() {
    local(2).with(one_gpu).processes(core);
    local(3).with(one_gpu).threads(core);
}

#[test]
fn one_world_can_mix_all_paths() {
    Ranks::new(5, Links::Hosts(3))
        .with(some_host_slots)
        .threads(|mut comm| {
            let gpu = Gpu::of(&mut comm);
            cases(&[Kind::of::<i32>()], 300, 3)
                .iter()
                .for_each(|case| case.check(&mut comm, &gpu));
            Case::new(
                Collective::AllReduce,
                Kind::of::<i32>(),
                Operator::Sum,
                2 * LONG,
                4,
            )
            .check(&mut comm, &gpu);
        });
}

#[test]
fn every_type_and_operator_agrees_with_the_reference() {
    for size in [1, 3] {
        local(size).threads(|mut comm| {
            let gpu = Gpu::of(&mut comm);
            for (kind, seed) in Kind::all().into_iter().zip(0..) {
                for operator in kind.all_operators() {
                    Case::new(Collective::AllReduce, kind, operator, 70, seed)
                        .check(&mut comm, &gpu);
                }
            }
        });
    }
}

/// Each number of ranks meets each algorithm in every collective. The link, the type, the operator and the
/// allocator take turns.
#[test]
fn the_matrix_holds_for_one_to_nine_ranks() {
    // Without it each world would pay for a new context.
    let _kept = CudaContext::new(0).unwrap();
    let kinds = Kind::all();
    for (size, (nth, algorithm)) in
        (1..=9).flat_map(|size| algorithms().enumerate().map(move |a| (size, a)))
    {
        let turn = size + nth;
        Ranks::new(size, Links::ALL[turn % 3])
            .with(spread)
            .by(algorithm)
            .threads(|mut comm| {
                let gpu = Gpu::of(&mut comm);
                for (at, collective) in collectives().enumerate() {
                    let kind = kinds[(5 * size + nth + at) % kinds.len()];
                    let seed = (99 * turn + at) as u64;
                    let operators = kind.all_operators();
                    let case = Case::new(
                        collective,
                        kind,
                        operators[turn % operators.len()],
                        40,
                        seed,
                    );
                    match (size + at) % 2 {
                        0 => case.check(&mut comm, &gpu),
                        _ => case.check(&mut comm, &support::Plain(&gpu)),
                    }
                }
            });
    }
}

#[test]
fn every_algorithm_runs_on_many_tiles() {
    for (algorithm, size) in algorithms().zip([2, 4, 5].into_iter().cycle()) {
        let links = if algorithm == Some(Algorithm::Hierarchical) {
            Links::Hosts(2)
        } else {
            Links::Shared
        };
        Ranks::new(size, links)
            .with(spread)
            .by(algorithm)
            .threads(|mut comm| {
                let gpu = Gpu::of(&mut comm);
                Case::new(
                    Collective::AllReduce,
                    Kind::of::<i64>(),
                    Operator::Sum,
                    LONG / 2,
                    1,
                )
                .check(&mut comm, &gpu);
            });
    }
}

#[test]
fn more_ranks_than_one_step_takes_keep_the_order() {
    local(11).by(Some(Algorithm::Direct)).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        for (operator, seed) in [Operator::Mean, Operator::PreMulSum, Operator::Max]
            .into_iter()
            .zip(0..)
        {
            Case::new(
                Collective::AllReduce,
                Kind::of::<bf16>(),
                operator,
                400,
                seed,
            )
            .check(&mut comm, &gpu);
        }
        Case::new(
            Collective::Broadcast,
            Kind::of::<u8>(),
            Operator::Sum,
            99,
            3,
        )
        .check(&mut comm, &gpu);
    });
}

/// Arbitrary bits hold NaNs, infinities, subnormals and both zeros. Trees send partial results.
#[test]
fn arbitrary_bits_reduce_as_on_the_host() {
    local(3).by(Some(Algorithm::Tree)).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        for kind in Kind::all()
            .into_iter()
            .filter(|kind| kind.format.kind() != ElementType::Bool)
        {
            let format = kind.format;
            let count = 515;
            let bytes =
                Vec::from_iter((0..count * format.size()).map(|at| hash(comm.rank(), at, 9) as u8));
            for operator in kind.all_operators() {
                let how = match operator {
                    Operator::PreMulSum => Reduction::PreMulSum(
                        Factor::from_bytes(format, &bytes[..format.size()]).unwrap(),
                    ),
                    operator => Reduction::Builtin(operator),
                };
                let mut reduce = |address, memory| {
                    // SAFETY: the address is that of a copy of `bytes`, which lives until the call has run.
                    let view = unsafe { View::from_raw(address, count, format, memory) };
                    comm.all_reduce(Buffers::in_place(view), &how)
                        .and_then(|()| comm.synchronize())
                        .unwrap();
                };
                let mut on_host = bytes.clone();
                let mut on_gpu = bytes.clone();
                reduce(on_host.as_mut_ptr() as usize, Memory::Host);
                gpu.hold(&mut on_gpu, &mut |address| reduce(address, Memory::Device));
                for (at, (host, gpu)) in on_host
                    .chunks(format.size())
                    .zip(on_gpu.chunks(format.size()))
                    .enumerate()
                {
                    let both_nan = is_nan(format, host) && is_nan(format, gpu);
                    assert!(
                        host == gpu || both_nan,
                        "{operator} of {format} at {at}: {host:x?} and {gpu:x?}"
                    );
                }
            }
        }
    });
}

fn is_nan(format: Format, bytes: &[u8]) -> bool {
    let bits = bytes
        .iter()
        .rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match format.kind() {
        ElementType::F8E4M3 => bits & 0x7f == 0x7f,
        ElementType::F8E5M2 => bits & 0x7f > 0x7c,
        ElementType::F16 => f16::from_bits(bits as u16).is_nan(),
        ElementType::Bf16 => bf16::from_bits(bits as u16).is_nan(),
        ElementType::F32 => f32::from_bits(bits as u32).is_nan(),
        ElementType::F64 => f64::from_bits(bits).is_nan(),
        _ => false,
    }
}

#[test]
fn a_factor_on_the_device_is_read_when_the_work_runs() {
    let body = |mut comm: ringfold::Communicator| {
        let gpu = Gpu::of(&mut comm);
        let mut factor = gpu.put(&[f16::ZERO]);
        let mut values = gpu.put(&[1.0, 2.0, 3.0].map(f16::from_f32));
        gpu.0
            .memcpy_htod(&[f16::from_f32(2.0 + comm.rank() as f32)], &mut factor)
            .unwrap();
        // SAFETY: `factor` outlives the call.
        let factor = unsafe {
            Factor::on_device(
                Format::of(ElementType::F16).unwrap(),
                gpu.address(&factor) as u64,
            )
        };
        comm.all_reduce(&mut values, Reduction::PreMulSum(factor))
            .unwrap();
        comm.synchronize().unwrap();
        assert_eq!(gpu.get(&values), [5.0, 10.0, 15.0].map(f16::from_f32));
    };
    local(2).threads(body);
    local(2).with(one_gpu).threads(body);
}

/// The map x ↦ scale·x + shift. Composition does not commute.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Affine {
    scale: u32,
    shift: u32,
    terms: u32,
}

impl Plain for Affine {}
// SAFETY: it is plain data, laid out as the snippet's struct.
unsafe impl ringfold::cudarc::driver::DeviceRepr for Affine {}

#[test]
fn custom_reducers_reduce_structs_and_numbers_in_rank_order() {
    let compose = |a: Affine, b: Affine| Affine {
        scale: a.scale.wrapping_mul(b.scale),
        shift: a.shift.wrapping_mul(b.scale).wrapping_add(b.shift),
        terms: a.terms + b.terms,
    };
    // SAFETY: the snippet only computes with its operands.
    let composition = unsafe {
        Custom::cuda_ordered(
        "struct T { unsigned scale, shift, terms; };
         T combine(T a, T b) { return {a.scale * b.scale, a.shift * b.scale + b.shift, a.terms + b.terms}; }",
    )
    };
    let lopsided = Custom::ordered(|a: f16, b: f16| f16::from_f32(a.to_f32() * 0.3 + b.to_f32()));
    // SAFETY: the snippet only computes with its operands.
    let lopsided =
        unsafe { lopsided.with_cuda("__device__ T combine(T a, T b) { return a * 0.3f + b; }") };
    local(3).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let map = |rank, at| Affine {
            scale: hash(rank, at, 1) as u32,
            shift: hash(rank, at, 2) as u32,
            terms: 1,
        };
        let mut maps = gpu.put(&Vec::from_iter((0..100).map(|at| map(comm.rank(), at))));
        comm.all_reduce(&mut maps.slice_mut(..36), &composition)
            .unwrap();
        comm.all_reduce(&mut maps.slice_mut(36..37), &composition)
            .unwrap();
        comm.all_reduce(&mut maps.slice_mut(37..), &composition)
            .unwrap();
        let mut on_host = samples::<f16>(comm.rank(), 77, 5);
        let mut on_gpu = gpu.put(&on_host);
        comm.all_reduce(&mut on_gpu, &lopsided).unwrap();
        comm.all_reduce(&mut on_host, &lopsided).unwrap();
        comm.synchronize().unwrap();
        let expected = (0..100).map(|at| in_order(&[0, 1, 2], &|rank| map(rank, at), &compose));
        assert_eq!(gpu.get(&maps), Vec::from_iter(expected));
        assert_same(&gpu.get(&on_gpu), &on_host, "a custom reducer");
    });
}

#[test]
#[ignore = "it needs 8 GiB of device memory, and the stand-in would take minutes"]
fn counts_may_pass_two_to_the_32() {
    local(2).threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let count = (1 << 32) + 1001;
        let mut values = gpu.0.alloc_zeros::<u8>(count).unwrap();
        let marks = [0, (1 << 31) + 5, (1 << 32) - 2, count - 4];
        for (at, mark) in marks.into_iter().zip(1..) {
            gpu.0
                .memcpy_htod(
                    &[mark, 2, 3, comm.rank() as u8],
                    &mut values.slice_mut(at..at + 4),
                )
                .unwrap();
        }
        comm.all_reduce(&mut values, Sum)
            .and_then(|()| comm.synchronize())
            .unwrap();
        for (at, mark) in marks.into_iter().zip(1..) {
            assert_eq!(
                gpu.0.clone_dtoh(&values.slice(at..at + 4)).unwrap(),
                [2 * mark, 4, 6, 1]
            );
        }
    });
}
