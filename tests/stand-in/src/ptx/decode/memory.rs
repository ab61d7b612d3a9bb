//! Loads, stores, atomics, fences and conversions between state spaces.

use super::float::Mode;
use super::{Argument, Decoded, Decoder, unknown};
use crate::ptx::kernel::{Access, Action, Kind, Update};
use crate::ptx::lexer::Result;
use crate::ptx::number::{F32, Type};
use crate::ptx::order::{Order, Scope};
use crate::ptx::spaces::{GLOBAL, LOCAL, SHARED, SPACE, STATICS};

/// Modifiers that change nothing here, most of which choose a way of caching.
const HINTS: [&str; 11] = [
    "weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz", "mmio",
];

fn space(name: &str) -> Option<u64> {
    match name.split("::").next()? {
        // The address of a parameter is always generic.
        "global" | "param" => Some(GLOBAL),
        "local" => Some(LOCAL),
        "shared" => Some(SHARED),
        "const" => Some(STATICS),
        _ => None,
    }
}

impl Decoder<'_> {
    pub(super) fn memory(&mut self) -> Decoded {
        let is_hint =
            |m: &str| HINTS.contains(&m) || m.starts_with("L1::") || m.starts_with("L2::");
        self.modifiers.retain(|modifier| !is_hint(modifier));
        let order = self.take_order();
        let space = self.take_if(space).unwrap_or(GLOBAL);
        let keep = if space == GLOBAL {
            u64::MAX
        } else {
            u32::MAX.into()
        };
        match self.name {
            "membar" | "fence" => return Ok(vec![Action::Fence(order)]),
            "isspacep" => return self.map(move |[a]| (a & SPACE == space).into()),
            _ => {}
        }
        let element = self.take_type()?;
        let name = self.name;
        let (address, kind) = match name {
            "cvta" if self.take("to") => return self.map(move |[a]| a & keep),
            "cvta" => return self.map(move |[a]| a & keep | space),
            "ld" | "ldu" => (1, Kind::Load(self.vector(0)?)),
            "st" => (0, Kind::Store(self.vector(1)?)),
            _ => {
                let address = usize::from(name == "atom");
                let old = (name == "atom")
                    .then(|| self.argument(0)?.value())
                    .transpose()?;
                let first = self.argument(address + 1)?.value()?;
                let second = self
                    .arguments
                    .get(address + 2)
                    .map_or(Ok(first), Argument::value)?;
                (
                    address,
                    Kind::Atomic {
                        old,
                        operands: [first, second],
                        update: self.update(element, space)?,
                    },
                )
            }
        };
        let &Argument::Address(base, offset) = self.argument(address)? else {
            return Err("expected an address".into());
        };
        match element.storage() {
            element if element.bits < 8 => unknown(),
            element => Ok(vec![Action::Access(Access {
                base,
                offset,
                keep,
                space,
                element,
                kind,
                order,
            })]),
        }
    }

    fn take_order(&mut self) -> Order {
        let scope = self.take_if(Scope::named);
        let orders = ["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"];
        let (semantics, default_scope) = match (self.take_any(&orders), self.name) {
            (Some(semantics), "atom" | "red") => (semantics, Scope::Device),
            (Some(semantics), _) => (semantics, Scope::System),
            (None, "atom" | "red") => ("relaxed", Scope::Device),
            (None, "membar" | "fence") => ("acq_rel", Scope::System),
            (None, _) => return Order::WEAK,
        };
        Order {
            scope: Some(scope.unwrap_or(default_scope)),
            acquires: matches!(semantics, "acquire" | "acq_rel" | "sc"),
            releases: matches!(semantics, "release" | "acq_rel" | "sc"),
        }
    }

    fn vector(&mut self, index: usize) -> Result<Vec<usize>> {
        let len = self
            .take_any(&["v2", "v4", "v8"])
            .map_or(1, |name| usize::from(name.as_bytes()[1] - b'0'));
        let values = self.argument(index)?.values()?;
        if values.len() == len {
            Ok(values)
        } else {
            Err(format!("expected {len} registers"))
        }
    }

    fn update(&mut self, element: Type, space: u64) -> Result<Update> {
        let operations = [
            "add", "and", "or", "xor", "exch", "cas", "min", "max", "inc", "dec",
        ];
        Ok(
            match (self.take_any(&operations).unwrap_or_default(), element) {
                ("add", Type::Float(format)) => {
                    let mode = Mode::plain(format).flushing(format == F32 && space != SHARED);
                    Box::new(move |old, a, _| mode.write(mode.read(old) + mode.read(a)))
                }
                ("add", Type::Int(_)) => Box::new(|old, a, _| old.wrapping_add(a)),
                ("and", _) => Box::new(|old, a, _| old & a),
                ("or", _) => Box::new(|old, a, _| old | a),
                ("xor", _) => Box::new(|old, a, _| old ^ a),
                ("exch", _) => Box::new(|_, a, _| a),
                ("cas", Type::Int(int)) => {
                    Box::new(move |old, a, b| if int.rank(old) == int.rank(a) { b } else { old })
                }
                ("min", Type::Int(int)) => {
                    Box::new(move |old, a, _| if int.rank(a) < int.rank(old) { a } else { old })
                }
                ("max", Type::Int(int)) => {
                    Box::new(move |old, a, _| if int.rank(a) > int.rank(old) { a } else { old })
                }
                ("inc", Type::Int(int)) => {
                    Box::new(move |old, a, _| if old >= int.extend(a) { 0 } else { old + 1 })
                }
                ("dec", Type::Int(int)) => Box::new(move |old, a, _| {
                    if old == 0 || old > int.extend(a) {
                        a
                    } else {
                        old - 1
                    }
                }),
                _ => return unknown(),
            },
        )
    }
}
