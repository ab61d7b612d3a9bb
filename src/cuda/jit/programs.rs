//! The programs in `kernels/`: which one a call needs, its source, and loading it.

use std::ffi::CStr;
use std::fmt::Write;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use super::cache;
use super::nvrtc::{Image, nvrtc};
use crate::cuda::driver::api::{call, driver, sys};
use crate::cuda::driver::device::{Device, Function};
use crate::cuda::layout::{
    ARITHMETIC_SOURCE, LAYOUT_SOURCE, MEMORY_SOURCE, QUEUE_SOURCE, REDUCE_SOURCE, RUN_SOURCE,
    UTILITIES_SOURCE,
};
use crate::types::element::{ElementType, Format, Operator, Reduction};
use crate::types::error::{Error, Result};

/// How a kernel combines two elements. Reductions that compute alike share one arithmetic.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    Builtin(ElementType, Operator),
    Custom(Format, String),
}

impl Arithmetic {
    /// The sums that training uses. They are loaded at join, and the first also serves calls that only copy.
    pub const COMMON: [Self; 3] = [
        Self::Builtin(ElementType::F32, Operator::Sum),
        Self::Builtin(ElementType::Bf16, Operator::Sum),
        Self::Builtin(ElementType::F16, Operator::Sum),
    ];

    /// The arithmetic of a reduction that suits `format`.
    pub fn new(format: Format, reduction: &Reduction) -> Result<Self> {
        let Reduction::Custom(custom) = reduction else {
            return Ok(Self::builtin(format.kind(), reduction.operator()));
        };
        let snippet = custom.cuda.clone().ok_or_else(|| {
            Error::Invalid(
                "this custom reducer cannot reduce device buffers; give it CUDA source with `with_cuda`".into(),
            )
        })?;
        Ok(Self::Custom(format, snippet))
    }

    fn builtin(kind: ElementType, operator: Operator) -> Self {
        use {ElementType::*, Operator::*};
        let unsigned = match kind {
            I8 | Bool => U8,
            I16 => U16,
            I32 => U32,
            I64 => U64,
            other => other,
        };
        match operator.combining(kind) {
            operator @ (Product | BitOr | BitAnd | BitXor) => Self::Builtin(unsigned, operator),
            operator => Self::Builtin(kind, operator),
        }
    }

    /// Every built-in arithmetic, once.
    pub fn all_builtin() -> &'static [Self] {
        static ALL: LazyLock<Vec<Arithmetic>> = LazyLock::new(|| {
            let mut all = Vec::new();
            for format in ElementType::ALL.iter().filter_map(|&kind| Format::of(kind)) {
                for &operator in Operator::ALL {
                    let arithmetic = Arithmetic::builtin(format.kind(), operator);
                    if Reduction::Builtin(operator).check(format).is_ok()
                        && !all.contains(&arithmetic)
                    {
                        all.push(arithmetic);
                    }
                }
            }
            all
        });
        &ALL
    }

    /// C++ that defines it as the type `A{index}`.
    fn definition(&self, index: usize) -> String {
        match self {
            Self::Builtin(kind, operator) => {
                format!("typedef {} A{index};\n", builtin_type(*kind, *operator))
            }
            Self::Custom(format, snippet) => custom_definition(*format, snippet, index),
        }
    }
}

/// What is compiled as one module.
#[derive(Clone, Copy)]
pub(crate) enum Module<'a> {
    /// `kernels/utilities.cu`.
    Utilities,
    /// `kernels/run.cu`, for jobs with these arithmetics. Only a group that mixes reductions has several.
    Run(&'a [Arithmetic]),
    /// The same with [all](Arithmetic::all_builtin) built-in arithmetics. It reduces one element at a time,
    /// which keeps it small enough to compile.
    General,
}

impl Module<'_> {
    /// The source that is generated for it, which also tells it from other modules.
    fn generated_source(self) -> String {
        let (arithmetics, reduce) = match self {
            Self::Utilities => return String::new(),
            Self::Run(arithmetics) => (arithmetics, "reduce"),
            Self::General => (Arithmetic::all_builtin(), "reduce_by_elements"),
        };
        let definitions = arithmetics
            .iter()
            .enumerate()
            .map(|(index, it)| it.definition(index));
        let mut source = String::from_iter(definitions);
        source += "INLINE void reduce_by(u32 arithmetic, const Pass& pass) {\n";
        for index in 1..arithmetics.len() {
            let _ = writeln!(
                source,
                "if (arithmetic == {index}) return {reduce}<A{index}>(pass);"
            );
        }
        source + reduce + "<A0>(pass);\n}\n"
    }

    fn image(self, architecture: u32) -> Result<Arc<Image>> {
        let generated = self.generated_source();
        let source = || match self {
            Self::Utilities => [LAYOUT_SOURCE, MEMORY_SOURCE, UTILITIES_SOURCE].concat(),
            Self::Run(_) | Self::General => [
                LAYOUT_SOURCE,
                MEMORY_SOURCE,
                ARITHMETIC_SOURCE,
                REDUCE_SOURCE,
                &generated,
                QUEUE_SOURCE,
                RUN_SOURCE,
            ]
            .concat(),
        };
        let target = format!("--gpu-architecture=sm_{architecture}");
        let mut options = vec![
            &target,
            "--std=c++17",
            "--fmad=false",
            "-default-device",
            "--ptxas-options=--verbose",
        ];
        // From 12.9 NVRTC has a cache of its own, and a hit in it returns no assembler log.
        if nvrtc()?.version >= (12, 9) {
            options.push("--no-cache");
        }
        cache::compile(
            &generated,
            source,
            &Vec::from_iter(options.into_iter().map(String::from)),
        )
    }

    /// One of its kernels, compiled and loaded if this is the module's first use on the device.
    pub fn function(self, device: &Device, name: &CStr) -> Result<Function> {
        let why = "meanwhile its process is loading a kernel for the first use of a reduction, and CUDA holds a \
                   load back until the GPU is idle; use a custom reducer once before any receive is left waiting";
        let load = || self.load(device);
        device.behind_pending_work(why, || {
            device.function(&self.generated_source(), name, load)
        })
    }

    pub fn is_loaded(self, device: &Device) -> bool {
        device.has_module(&self.generated_source())
    }

    fn load(self, device: &Device) -> Result<sys::CUmodule> {
        let compiler = nvrtc()?;
        let image = self.image(compiler.nearest(device.architecture()?))?;
        let mut module = null_mut();
        // SAFETY: the images are what NVRTC made: a cubin, and PTX with its terminating zero.
        let mut load =
            |image: &[u8]| unsafe { call!(cuModuleLoadData(&mut module, image.as_ptr().cast())) };
        let Err(error) = load(&image.cubin).or_else(|_| load(&image.ptx)) else {
            return Ok(module);
        };
        let supported = driver()?.version as u32 / 1000;
        let found = compiler.version.0;
        if found <= supported {
            return Err(error);
        }
        Err(error.with_cuda_note(&format!(
            "; NVRTC {found} is newer than the driver, so update the driver or use NVRTC {supported}"
        )))
    }
}

/// The C++ type that holds an element's bits, and its format in `arithmetic.cu`.
fn types(kind: ElementType) -> (&'static str, String) {
    use ElementType::*;
    let (bits, converted) = match kind {
        I8 => ("signed char", None),
        I16 => ("short", None),
        I32 => ("int", None),
        I64 => ("long long", None),
        U8 => ("u8", None),
        U16 => ("u16", None),
        U32 => ("u32", None),
        U64 => ("u64", None),
        F16 => ("u16", Some("F16")),
        Bf16 => ("u16", Some("Bf16")),
        F32 => ("u32", Some("Same<float>")),
        F64 => ("u64", Some("Same<double>")),
        F8E4M3 => ("u8", Some("F8E4M3")),
        F8E5M2 => ("u8", Some("F8E5M2")),
        Bool => ("u8", Some("Bool")),
        Opaque => ("T", None),
    };
    (
        bits,
        converted.map_or_else(|| format!("Same<{bits}>"), String::from),
    )
}

fn builtin_type(kind: ElementType, operator: Operator) -> String {
    let (bits, format) = types(kind);
    let max = operator == Operator::Max;
    match operator {
        Operator::Min | Operator::Max if kind.is_float() => {
            format!(
                "FloatExtreme<{bits}, {}ull, {max}>",
                kind.nans_of_each_sign()
            )
        }
        Operator::Min | Operator::Max => format!("Extreme<{bits}, {max}>"),
        Operator::BitOr => format!("Or<{bits}>"),
        Operator::BitAnd => format!("And<{bits}>"),
        Operator::BitXor => format!("Xor<{bits}>"),
        Operator::Product => format!("Product<{format}>"),
        _ => format!("Sum<{format}>"),
    }
}

/// Sets a caller's snippet in a namespace of its own, with line numbers of its own.
fn custom_definition(format: Format, snippet: &str, index: usize) -> String {
    let size = format.size();
    let (_, conversion) = types(format.kind());
    let (given, alignment) = match format.kind() {
        ElementType::Opaque => (String::new(), 1),
        _ => (format!("typedef ::{conversion}::Value T;"), size),
    };
    format!(
        "namespace reducer{index} {{ {given}\n#line 1 \"reducer\"\n{snippet}\n#line 1 \"after the reducer\"\n}}\n\
         namespace apply{index} {{ typedef reducer{index}::T T;\n\
         struct Apply {{ static INLINE T apply(T a, T b) {{ return reducer{index}::combine(a, b); }} }};\n\
         typedef Custom<{conversion}, Apply, {alignment}> A; }}\n\
         typedef apply{index}::A A{index};\n\
         static_assert(sizeof(A{index}::Element) == {size}, \"T must have {size} bytes, as the buffer's elements do\");\n"
    )
}

/// One of the built-in programs, compiled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelReport {
    /// What it computes, such as "sum of f32".
    pub name: String,
    /// The size of its machine code.
    pub cubin_bytes: usize,
    /// Its machine code, which `cuobjdump -sass` can list.
    pub cubin: Vec<u8>,
    /// What the compiler and the assembler said, with the registers and spills of each kernel.
    pub log: String,
}

/// Compiles every built-in kernel for a compute capability (90 for 9.0) into the cache on disk, so that no
/// first call has to. It needs NVRTC, but no GPU or driver.
pub fn precompile(architecture: u32) -> Result<Vec<KernelReport>> {
    precompile_where(architecture, |_| true)
}

/// Like [`precompile`], for the kernels whose [name](KernelReport::name) `is_wanted`.
pub fn precompile_where(
    architecture: u32,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<KernelReport>> {
    let mut reports = Vec::new();
    let mut compile = |name: String, module: Module| {
        if is_wanted(&name) {
            let image = module.image(architecture)?;
            reports.push(KernelReport {
                name,
                cubin_bytes: image.cubin.len(),
                cubin: image.cubin.clone(),
                log: image.log.clone(),
            });
        }
        Ok::<_, Error>(())
    };
    compile("utilities".into(), Module::Utilities)?;
    compile("general".into(), Module::General)?;
    for arithmetic in Arithmetic::all_builtin() {
        if let Arithmetic::Builtin(kind, operator) = arithmetic {
            compile(
                format!("{operator} of {kind}"),
                Module::Run(std::slice::from_ref(arithmetic)),
            )?;
        }
    }
    Ok(reports)
}
