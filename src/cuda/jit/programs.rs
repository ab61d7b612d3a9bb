//! The programs in `kernels/`: which one a reduction needs, and its source.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::cache;
use super::nvrtc::Image;
use crate::types::element::{ElementType, Format, Operator, Reduction};
use crate::types::error::{Error, Result};

const STEP: &str = include_str!("../../../kernels/step.cu");
const COPY: &str = include_str!("../../../kernels/copy.cu");
const ARITHMETIC: &str = include_str!("../../../kernels/arithmetic.cu");
const FOLD: &str = include_str!("../../../kernels/fold.cu");

/// What is compiled as one module.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Program {
    Copy,
    Builtin(ElementType, Operator),
    Custom(Format, String),
}

impl Program {
    /// The reduction for a reduction that suits `format`. Reductions that compute alike share one.
    pub fn fold(format: Format, reduction: &Reduction) -> Result<Self> {
        let Reduction::Custom(custom) = reduction else {
            return Ok(Self::builtin(format.kind(), reduction.operator()));
        };
        let snippet = custom.cuda.clone().ok_or_else(|| {
            Error::Invalid(
                "this custom reducer cannot fold device buffers; give it CUDA source with `with_cuda`".into(),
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
        match (operator, kind) {
            (Sum | Max, Bool) => Self::Builtin(U8, BitOr),
            (Product | Min, Bool) => Self::Builtin(U8, BitAnd),
            (Product | BitOr | BitAnd | BitXor, _) => Self::Builtin(unsigned, operator),
            (Min | Max, _) => Self::Builtin(kind, operator),
            _ => Self::Builtin(kind, Sum),
        }
    }

    pub fn image(&self, architecture: u32) -> Result<Arc<Image>> {
        let target = format!("--gpu-architecture=sm_{architecture}");
        let options = [
            &target,
            "--std=c++17",
            "--fmad=false",
            "-default-device",
            "--ptxas-options=--verbose",
        ];
        cache::compile(&self.source(), &options.map(String::from))
    }

    fn source(&self) -> String {
        let choice = match self {
            Self::Copy => return [STEP, COPY].concat(),
            Self::Builtin(kind, operator) => format!("typedef {} A;", arithmetic(*kind, *operator)),
            Self::Custom(format, snippet) => custom(*format, snippet),
        };
        format!("{STEP}{ARITHMETIC}{choice}\n#line 1 \"fold.cu\"\n{FOLD}")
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
        Opaque => ("reducer::T", None),
    };
    (
        bits,
        converted.map_or_else(|| format!("Same<{bits}>"), String::from),
    )
}

fn arithmetic(kind: ElementType, operator: Operator) -> String {
    let ((bits, format), max) = (types(kind), operator == Operator::Max);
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
fn custom(format: Format, snippet: &str) -> String {
    let (size, (_, conversion)) = (format.size(), types(format.kind()));
    let (given, alignment) = match format.kind() {
        ElementType::Opaque => (String::new(), 1),
        _ => (format!("typedef {conversion}::Value T;"), size),
    };
    format!(
        "namespace reducer {{ {given}\n#line 1 \"reducer\"\n{snippet}\n#line 1 \"after the reducer\"\n}}\n\
         struct Apply {{ static INLINE reducer::T apply(reducer::T a, reducer::T b) {{ return reducer::combine(a, b); }} }};\n\
         typedef Custom<{conversion}, Apply, {alignment}> A;\n\
         static_assert(sizeof(A::Element) == {size}, \"T must have {size} bytes, as the buffer's elements do\");"
    )
}

/// One of the built-in programs, compiled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelReport {
    /// What it computes.
    pub name: String,
    /// The size of its machine code.
    pub cubin_bytes: usize,
    /// What the compiler and the assembler said, with the registers and spills of each kernel.
    pub log: String,
}

/// Compiles every built-in kernel for a compute capability (90 for 9.0) into the cache on disk, so that no
/// first call has to. It needs NVRTC, but no GPU or driver.
pub fn precompile(architecture: u32) -> Result<Vec<KernelReport>> {
    let mut programs = vec![("copy".to_owned(), Program::Copy)];
    let mut seen = BTreeSet::new();
    for format in ElementType::ALL.iter().filter_map(|&kind| Format::of(kind)) {
        for &operator in Operator::ALL
            .iter()
            .filter(|&&operator| Reduction::Builtin(operator).check(format).is_ok())
        {
            if let program @ Program::Builtin(kind, operator) =
                Program::builtin(format.kind(), operator)
                && seen.insert((kind as u8, operator as u8))
            {
                programs.push((format!("{operator} of {kind}"), program));
            }
        }
    }
    let report = |(name, program): (String, Program)| {
        let image = program.image(architecture)?;
        Ok(KernelReport {
            name,
            cubin_bytes: image.cubin.len(),
            log: image.log.clone(),
        })
    };
    programs.into_iter().map(report).collect()
}
