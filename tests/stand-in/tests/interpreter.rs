//! What NVRTC makes of ordinary CUDA C computes the same as Rust does.
#![cfg(target_os = "linux")]

mod support;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use half::{bf16, f16};
use support::Gpu;

const THREADS: usize = 4000;
const BLOCK: usize = 80;

/// Edge cases of each type in all pairs, then random bits.
fn operands() -> Vec<[u64; 2]> {
    let integers = [
        0,
        1,
        31,
        32,
        0x80,
        0x7c00,
        0x8000,
        0xffff_ffff,
        1 << 63,
        u64::MAX,
    ];
    let floats = [
        1.0,
        -0.0,
        2.5,
        -3.5,
        65519.9,
        65520.0,
        3e-8,
        6.1e-5,
        1e-40,
        3.4e38,
        f64::INFINITY,
        f64::NAN,
    ];
    let floats = floats
        .into_iter()
        .flat_map(|x| [x.to_bits(), (x as f32).to_bits().into()]);
    let edges: Vec<u64> = integers.into_iter().chain(floats).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let pairs = edges
        .iter()
        .flat_map(|&a| edges.iter().map(move |&b| [a, b]));
    pairs
        .chain(std::iter::repeat_with(|| [random.u64(..), random.u64(..)]))
        .take(THREADS)
        .collect()
}

const PRELUDE: &str = r#"
typedef unsigned long long u64; typedef long long i64; typedef unsigned u32; typedef unsigned short u16;
struct Table { u64 values[5]; };
__device__ float f(u64 a) { return __uint_as_float(a); }
__device__ double d(u64 a) { return __longlong_as_double(a); }
__device__ u64 bits(float x) { return isnan(x) ? 1 : __float_as_uint(x); }
__device__ u64 bits(double x) { return isnan(x) ? 1 : __double_as_longlong(x); }
"#;
const TABLE: [u64; 5] = [11, 22, 33, 44, 55];

#[repr(C)]
struct Table([u64; 5]);

// SAFETY: it has the layout of the kernels' `Table`.
unsafe impl cudarc::driver::DeviceRepr for Table {}

/// Evaluates each expression in `a` and `b` for all operands, and returns a column for each.
fn evaluate(arch: &'static str, helpers: &str, expressions: &[&str]) -> Vec<u64> {
    let store = |(k, expression)| format!("out[{k} * {THREADS} + i] = ({expression});\n");
    let stores: String = expressions.iter().enumerate().map(store).collect();
    let source = format!(
        r#"{PRELUDE} {helpers}
        extern "C" __global__ void kernel(u64 *out, const ulonglong2 *__restrict__ in, const __grid_constant__ Table table) {{
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            ulonglong2 pair = in[i];
            u64 a = pair.x, b = pair.y;
            {stores}
        }}"#
    );
    let gpu = Gpu::new(0);
    let kernel = gpu.compile(&source, arch);
    let input = gpu.stream.clone_htod(operands().as_flattened()).unwrap();
    let mut output = gpu
        .stream
        .alloc_zeros::<u64>(THREADS * expressions.len())
        .unwrap();
    let grid_dim = ((THREADS / BLOCK) as u32, 1, 1);
    let block_dim = (BLOCK as u32, 1, 1);
    let config = LaunchConfig {
        grid_dim,
        block_dim,
        shared_mem_bytes: 8 * BLOCK as u32,
    };
    // SAFETY: these are the kernel's parameters, and the buffers cover the grid.
    unsafe {
        gpu.stream
            .launch_builder(&kernel)
            .arg(&mut output)
            .arg(&input)
            .arg(&Table(TABLE))
            .launch(config)
    }
    .unwrap();
    gpu.stream.clone_dtoh(&output).unwrap()
}

type Case = (&'static str, fn(u64, u64) -> u64);

const ARCHES: [&str; 3] = ["compute_75", "compute_90", "compute_120"];

fn agree(arches: &[&'static str], helpers: &str, cases: &[Case]) {
    let expressions: Vec<_> = cases.iter().map(|case| case.0).collect();
    for arch in arches {
        for (column, (expression, reference)) in evaluate(arch, helpers, &expressions)
            .chunks(THREADS)
            .zip(cases)
        {
            for (&value, [a, b]) in column.iter().zip(operands()) {
                assert_eq!(
                    value,
                    reference(a, b),
                    "{expression} on {arch} with a = {a:#x}, b = {b:#x}"
                );
            }
        }
    }
}

fn f(a: u64) -> f32 {
    f32::from_bits(a as u32)
}

fn d(a: u64) -> f64 {
    f64::from_bits(a)
}

fn single(x: f32) -> u64 {
    if x.is_nan() { 1 } else { x.to_bits().into() }
}

fn double(x: f64) -> u64 {
    if x.is_nan() { 1 } else { x.to_bits() }
}

#[test]
fn integers() {
    let cases: &[Case] = &[
        ("a * b - a", |a, b| a.wrapping_mul(b).wrapping_sub(a)),
        ("(i64)(int)a * (int)b", |a, b| {
            (i64::from(a as i32) * i64::from(b as i32)) as u64
        }),
        ("__umul64hi(a, b)", |a, b| {
            ((u128::from(a) * u128::from(b)) >> 64) as u64
        }),
        ("__mulhi(a, b)", |a, b| {
            ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u64
        }),
        ("a / (b >> 40 | 1) + a % 7", |a, b| {
            (a / (b >> 40 | 1)).wrapping_add(a % 7)
        }),
        ("(int)a % (short)(b << 2 | 2)", |a, b| {
            (a as i32 % i32::from((b << 2 | 2) as i16)) as u64
        }),
        ("(int)a / 10", |a, _| (a as i32 / 10) as u64),
        ("min((int)(signed char)a, (int)(signed char)b)", |a, b| {
            (a as i8).min(b as i8) as u64
        }),
        ("max((u32)a, (u32)b)", |a, b| {
            (a as u32).max(b as u32).into()
        }),
        ("(i64)a < (i64)b != (u16)a >= (u16)b", |a, b| {
            (((a as i64) < b as i64) != (a as u16 >= b as u16)).into()
        }),
        ("(int)a >> (b & 31)", |a, b| (a as i32 >> (b & 31)) as u64),
        ("~a << (b & 63) ^ a >> 13 & 0x7ff", |a, b| {
            !a << (b & 63) ^ a >> 13 & 0x7ff
        }),
        ("(i64)(a << 20) >> 50", |a, _| {
            ((a << 20) as i64 >> 50) as u64
        }),
        ("abs((int)(short)a)", |a, _| {
            (a as i16).unsigned_abs().into()
        }),
        ("__popcll(a) + 100 * __clz(b)", |a, b| {
            (a.count_ones() + 100 * (b as u32).leading_zeros()).into()
        }),
        ("__ffs(a)", |a, _| {
            (((a as u32).trailing_zeros() + 1) % 33).into()
        }),
        ("__funnelshift_l(a, a, b)", |a, b| {
            (a as u32).rotate_left(b as u32).into()
        }),
        ("__byte_perm(a, b, 0x0145)", |a, b| {
            u64::from((a as u16).swap_bytes()) << 16 | u64::from((b as u16).swap_bytes())
        }),
        ("select(a, b, a >> 32)", |a, b| {
            (a & b | !a & a >> 32) & 0xffff_ffff
        }),
        ("chain(a, b)", |a, b| {
            a.wrapping_add(b).wrapping_sub(b.rotate_left(32))
        }),
        ("insert(a, b)", |a, b| b & !0xfff0 | (a & 0xfff) << 4),
    ];
    let helpers = r#"
        __device__ u32 select(u32 a, u32 b, u32 c) { asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(a) : "r"(b), "r"(c)); return a; }
        __device__ u64 chain(u64 a, u64 b) {
            asm("{ .reg .u32 x, y, p, q; mov.b64 {x, y}, %0; mov.b64 {p, q}, %1; add.cc.u32 x, x, p; addc.u32 y, y, q;"
                "sub.cc.u32 x, x, q; subc.u32 y, y, p; mov.b64 %0, {x, y}; }" : "+l"(a) : "l"(b));
            return a;
        }
        __device__ u64 insert(u64 a, u64 b) { asm("bfi.b64 %0, %0, %1, 4, 12;" : "+l"(a) : "l"(b)); return a; }"#;
    agree(&ARCHES, helpers, cases);
}

#[test]
fn floats() {
    let cases: &[Case] = &[
        ("bits(f(a) + f(b))", |a, b| single(f(a) + f(b))),
        ("bits(__fmul_rn(f(a), f(b)))", |a, b| single(f(a) * f(b))),
        ("bits(f(a) / f(b))", |a, b| single(f(a) / f(b))),
        ("bits(fmaf(f(a), f(b), f(a >> 32)))", |a, b| {
            single(f(a).mul_add(f(b), f(a >> 32)))
        }),
        ("bits(sqrtf(fabsf(f(a))))", |a, _| single(f(a).abs().sqrt())),
        ("bits(copysignf(f(a), f(b)))", |a, b| {
            single(f(a).copysign(f(b)))
        }),
        ("bits(fmaxf(f(a), f(b)) + 0.0f)", |a, b| {
            single(f(a).max(f(b)) + 0.0)
        }),
        ("bits(fmin(d(a), d(b)) + 0.0)", |a, b| {
            double(d(a).min(d(b)) + 0.0)
        }),
        ("bits(fma(d(a), d(b), -d(a)))", |a, b| {
            double(d(a).mul_add(d(b), -d(a)))
        }),
        ("bits(d(a) / 3 - d(b))", |a, b| double(d(a) / 3.0 - d(b))),
        ("(f(a) < f(b)) + 2 * (d(a) != d(b))", |a, b| {
            u64::from(f(a) < f(b)) + 2 * u64::from(d(a) != d(b))
        }),
        ("bits((float)d(a))", |a, _| single(d(a) as f32)),
        ("bits(__double2float_ru(d(a)))", |a, _| {
            let nearest = d(a) as f32;
            single(if f64::from(nearest) < d(a) {
                nearest.next_up()
            } else {
                nearest
            })
        }),
        ("bits((float)(i64)a)", |a, _| single(a as i64 as f32)),
        ("bits((double)a)", |a, _| double(a as f64)),
        ("__float2int_rz(f(a))", |a, _| f(a) as i32 as u64),
        ("llrint(1e6 * sin(1e18 * (a % 50)))", |a, _| {
            (1e6 * (1e18 * (a % 50) as f64).sin()).round() as i64 as u64
        }),
        ("bits(rintf(f(a)))", |a, _| single(f(a).round_ties_even())),
        ("bits(floor(d(a)))", |a, _| double(d(a).floor())),
        ("1e4f * logf(expf(a % 20 * 0.5f)) + 0.5f", |a, _| {
            a % 20 * 5000
        }),
        (
            "1e4 * pow(tanh(atanh(0.5)) * (a % 9), 2.0) + sin(d(b & ~(1ull << 62))) / 4 + 0.5",
            |a, _| (a % 9).pow(2) * 2500,
        ),
    ];
    agree(&ARCHES, "", cases);
}

#[test]
fn sixteen_bit_floats() {
    fn h(a: u64) -> f16 {
        f16::from_bits(a as u16)
    }
    fn narrow(x: f32, bits: u16) -> u64 {
        if x.is_nan() { 0x7fff } else { bits.into() }
    }
    fn half(x: f32) -> u64 {
        narrow(x, f16::from_f32(x).to_bits())
    }
    fn brain(x: f32) -> u64 {
        narrow(x, bf16::from_f32(x).to_bits())
    }
    let helpers = r#"
        #define CVT(name, To, to, From, from, text) \
            __device__ To name(From a) { To r; asm(text : "=" to(r) : from(a)); return r; }
        CVT(half, u16, "h", float, "f", "cvt.rn.f16.f32 %0, %1;")
        CVT(brain, u16, "h", float, "f", "cvt.rn.bf16.f32 %0, %1;")
        CVT(high, float, "f", u32, "r", "{ .reg.f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }")
        CVT(twice, u32, "r", u32, "r", "add.f16x2 %0, %1, %1;")
        CVT(both, u32, "r", float, "f", "{ .reg .f32 low; neg.f32 low, %1; cvt.rn.bf16x2.f32 %0, %1, low; }")"#;
    let cases: &[Case] = &[
        ("half(f(a))", |a, _| half(f(a))),
        ("half(high(a) * high(b))", |a, b| {
            half(h(a >> 16).to_f32() * h(b >> 16).to_f32())
        }),
        ("brain(f(a))", |a, _| brain(f(a))),
        ("twice(a)", |a, _| {
            half(2.0 * h(a >> 16).to_f32()) << 16 | half(2.0 * h(a).to_f32())
        }),
        ("both(f(a))", |a, _| brain(f(a)) << 16 | brain(-f(a))),
    ];
    agree(&ARCHES[1..], helpers, cases);
}

#[test]
fn calls_branches_and_state_spaces() {
    let helpers = r#"
        __constant__ int primes[4] = {2, 3, -5, 7};
        __device__ __noinline__ u64 steps(u32 n) { u64 k = 0; for (; n > 1; k++) n = n & 1 ? 3 * n + 1 : n / 2; return k; }
        __device__ __noinline__ Table shifted(Table t, u64 by) { for (u64 &v : t.values) v += by; return t; }
        __device__ __noinline__ u64 at(const u64 *p, u64 i) { return p[i]; }
        __device__ u64 scratch(u64 a, u64 b) { u64 v[9]; for (int k = 0; k < 9; k++) v[k] = a >> k; return at(v, b % 9); }
        __device__ u64 choose(u32 k, u64 b) {
            asm("{ t: .branchtargets x, y; brx.idx %1, t; x: add.u64 %0, %0, 5; y: xor.b64 %0, %0, 1; }" : "+l"(b) : "r"(k));
            return b;
        }"#;
    let cases: &[Case] = &[
        ("steps(a % 100)", |a, _| {
            let next = |&n: &u64| (n > 1).then_some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
            std::iter::successors(Some(a % 100), next).count() as u64 - 1
        }),
        ("table.values[a % 5] + at(table.values, b % 5)", |a, b| {
            TABLE[(a % 5) as usize] + TABLE[(b % 5) as usize]
        }),
        ("shifted(table, b).values[a % 5]", |a, b| {
            TABLE[(a % 5) as usize].wrapping_add(b)
        }),
        ("primes[a & 3]", |a, _| {
            [2, 3, -5_i64, 7][(a & 3) as usize] as u64
        }),
        ("scratch(a, b)", |a, b| a >> (b % 9)),
        ("choose(a & 1, b) ^ choose(1, a)", |a, b| {
            b.wrapping_add(5 * (!a & 1)) ^ a
        }),
    ];
    agree(&ARCHES, helpers, cases);
}

#[test]
fn threads_cooperate_through_barriers_atomics_and_shuffles() {
    let helpers = r#"
        __device__ u64 mirrored(u64 a) {
            extern __shared__ u64 row[];
            row[threadIdx.x] = a;
            __syncthreads();
            return row[blockDim.x - 1 - threadIdx.x];
        }
        __device__ u64 total(u32 a) {
            __shared__ u32 sum;
            if (threadIdx.x == 70) sum = 0;
            __syncthreads();
            atomicAdd(&sum, a);
            __threadfence_system();
            __syncthreads();
            return *(volatile u32 *)&sum;
        }"#;
    let expressions = [
        "mirrored(a)",
        "total(a)",
        "__shfl_xor_sync(threadIdx.x < 64 ? ~0u : 0xffff, a, 1)",
    ];
    let a: Vec<u64> = operands().iter().map(|pair| pair[0]).collect();
    let mirrored = a
        .chunks(BLOCK)
        .flat_map(|block| block.iter().rev().copied());
    let totals = a
        .chunks(BLOCK)
        .flat_map(|block| [block.iter().map(|a| a % (1 << 32)).sum::<u64>() % (1 << 32); BLOCK]);
    let expected: Vec<_> = mirrored
        .chain(totals)
        .chain((0..THREADS).map(|i| a[i ^ 1]))
        .collect();
    for arch in ARCHES {
        assert!(
            evaluate(arch, helpers, &expressions) == expected,
            "on {arch}"
        );
    }
}
