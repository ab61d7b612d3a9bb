//! Turns an instruction into closures, so that nothing is looked up while a kernel runs.
//!
//! Each decoder takes the modifiers that it understands. One that is left over is an error.

mod compare;
mod convert;
mod float;
mod integer;
mod memory;
mod warp;

use super::kernel::Action;
use super::lanes::{Lanes, Mask, Register, WARP, lanes};
use super::lexer::Result;
use super::number::{Rounding, Type};

pub enum Argument {
    Value(Register),
    Not(Register),
    Address(Register, u64),
    List(Vec<Register>),
}

impl Argument {
    pub fn value(&self) -> Result<Register> {
        match self {
            Argument::Value(register) => Ok(*register),
            _ => Err("expected a register or a constant".into()),
        }
    }

    /// A predicate that may be negated, and the value of its register for which it holds.
    fn predicate(&self) -> Result<(Register, bool)> {
        match self {
            Argument::Not(register) => Ok((*register, false)),
            other => Ok((other.value()?, true)),
        }
    }

    /// The registers of a list, or a lone one.
    fn values(&self) -> Result<Vec<Register>> {
        match self {
            Argument::List(registers) if !registers.is_empty() => Ok(registers.clone()),
            _ => Ok(vec![self.value()?]),
        }
    }
}

struct Decoder<'a> {
    name: &'a str,
    modifiers: Vec<&'a str>,
    arguments: Vec<Argument>,
}

type Decoded = Result<Vec<Action>>;

pub fn decode(opcode: &str, arguments: Vec<Argument>) -> Decoded {
    let mut parts = opcode.split('.');
    let mut decoder = Decoder {
        name: parts.next().unwrap_or_default(),
        modifiers: parts.collect(),
        arguments,
    };
    let actions = match decoder.name {
        "exit" => vec![Action::Exit],
        "nanosleep" => decoder.take_type().map(|_| vec![Action::Sleep])?,
        "trap" => vec![Action::Trap("the kernel trapped".into())],
        "ld" | "ldu" | "st" | "atom" | "red" | "cvta" | "isspacep" | "membar" | "fence" => {
            decoder.memory()?
        }
        "bar" | "barrier" | "shfl" | "vote" | "redux" | "activemask" => decoder.warp()?,
        "mov" | "selp" => decoder.moves()?,
        "cvt" => decoder.convert()?,
        "setp" | "set" => decoder.compare()?,
        _ => match decoder.take_type()? {
            Type::Int(int) => decoder.integer(int)?,
            Type::Float(format) => decoder.float(format, false)?,
            Type::Pair(format) => decoder.float(format, true)?,
        },
    };
    match decoder.modifiers.first() {
        Some(modifier) => Err(format!("`.{modifier}` is not supported here")),
        None => Ok(actions),
    }
}

fn unknown<T>() -> Result<T> {
    Err("this instruction is not supported".into())
}

/// The action that sets `target` to a function of `sources`, lane by lane.
fn lanewise<const N: usize>(
    target: Register,
    sources: [Register; N],
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Action {
    Action::Compute(Box::new(move |registers: &mut [Lanes], mask| {
        let inputs = sources.map(|source| &registers[source]);
        let mut output = [0; WARP];
        for (lane, output) in output.iter_mut().enumerate() {
            *output = function(std::array::from_fn(|i| inputs[i][lane]));
        }
        write_lanes(&mut registers[target], &output, mask);
    }))
}

fn write_lanes(target: &mut Lanes, values: &Lanes, mask: Mask) {
    if mask == Mask::MAX {
        *target = *values
    } else {
        lanes(mask).for_each(|lane| target[lane] = values[lane])
    }
}

impl<'a> Decoder<'a> {
    fn take_if<T>(&mut self, recognise: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) = self
            .modifiers
            .iter()
            .enumerate()
            .find_map(|(i, m)| Some((i, recognise(m)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_if(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    fn take_type(&mut self) -> Result<Type> {
        self.take_if(Type::named).map_or_else(unknown, Ok)
    }

    /// `.rn`, `.rz`, `.rm` or `.rp`, followed by `suffix`.
    fn take_rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take_if(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::TowardZero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    fn argument(&self, index: usize) -> Result<&Argument> {
        self.arguments
            .get(index)
            .ok_or_else(|| "too few operands".into())
    }

    /// The arguments after the first, which must be `N` registers.
    fn sources<const N: usize>(&self) -> Result<[Register; N]> {
        let sources: Vec<_> = self
            .arguments
            .iter()
            .skip(1)
            .map(Argument::value)
            .collect::<Result<_>>()?;
        sources
            .try_into()
            .map_err(|_| format!("expected {} operands", N + 1))
    }

    /// An instruction of the usual form: its first operand is a function of the rest.
    fn map<const N: usize>(
        &self,
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Decoded {
        Ok(vec![lanewise(
            self.argument(0)?.value()?,
            self.sources()?,
            function,
        )])
    }

    fn moves(&mut self) -> Decoded {
        let int = self.take_type()?.storage();
        let width = |parts: &[Register]| int.bits / parts.len().max(1) as u32;
        match &self.arguments[..] {
            [Argument::List(parts), Argument::Value(whole)] => {
                let width = width(parts);
                let part = |(&part, i)| lanewise(part, [*whole], move |[a]| a >> (i * width));
                Ok(parts.iter().zip(0..).map(part).collect())
            }
            [Argument::Value(whole), Argument::List(parts)] => {
                let width = width(parts);
                let pack = move |parts: &[u64]| {
                    parts.iter().rfold(0, |whole: u64, part| {
                        whole.wrapping_shl(width) | part & u64::MAX >> (64 - width)
                    })
                };
                match parts[..] {
                    [a] => Ok(vec![lanewise(*whole, [a], |[a]| a)]),
                    [a, b] => Ok(vec![lanewise(*whole, [a, b], move |parts| pack(&parts))]),
                    [a, b, c, d] => Ok(vec![lanewise(*whole, [a, b, c, d], move |parts| {
                        pack(&parts)
                    })]),
                    _ => unknown(),
                }
            }
            _ if self.name == "selp" => self.map(|[a, b, p]| if p & 1 == 1 { a } else { b }),
            _ => self.map(|[a]| a),
        }
    }
}
