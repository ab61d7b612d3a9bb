//! `ncclRedOp_t`: the five built-in operators, and a communicator's table of created ones.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ringfold::Operator;
use ringfold::raw::{Format, Reduction};

use crate::nccl::abi::{self, Out};
use crate::nccl::status::{Failure, Outcome};

const BUILT_IN: [Operator; 5] = [
    Operator::Sum,
    Operator::Product,
    Operator::Max,
    Operator::Min,
    Operator::Mean,
];

/// An operator that the program has created.
#[derive(Clone)]
pub struct Created {
    reduction: Reduction,
    operand: Operand,
}

/// What a created operator works on.
#[derive(Clone, Copy)]
pub enum Operand {
    /// Elements of the call's type, whichever that is.
    AnyType,
    /// Elements of this type, which calls must name.
    Type(Format),
    /// Records of this size. The call's type only gives the unit of its counts.
    Record(Format),
}

/// A call's operator, in a form that fits in registers.
pub enum CallOperator {
    BuiltIn(Operator),
    Created(Box<Created>),
}

impl CallOperator {
    #[inline(always)]
    pub fn record(&self) -> Option<Format> {
        match self {
            Self::Created(created) => match created.operand {
                Operand::Record(record) => Some(record),
                Operand::AnyType | Operand::Type(_) => None,
            },
            Self::BuiltIn(_) => None,
        }
    }

    #[inline(always)]
    pub fn reduction(self) -> Reduction {
        match self {
            Self::BuiltIn(operator) => Reduction::Builtin(operator),
            Self::Created(created) => created.reduction,
        }
    }
}

/// The operators created on one communicator.
#[derive(Default)]
pub struct Operators(Mutex<BTreeMap<c_int, Created>>);

impl Operators {
    /// A copy of an operator, so that it may be destroyed while work that uses it is queued.
    #[inline(always)]
    pub fn find(&self, op: c_int, datatype: Format) -> Outcome<CallOperator> {
        match BUILT_IN.get(op as usize) {
            Some(&operator) => Ok(CallOperator::BuiltIn(operator)),
            None => self.find_created(op, datatype).map(CallOperator::Created),
        }
    }

    fn find_created(&self, op: c_int, datatype: Format) -> Outcome<Box<Created>> {
        let created = self.table().get(&op).cloned().ok_or_else(|| unknown(op))?;
        match created.operand {
            Operand::Type(own) if own != datatype => {
                return Err(Failure::argument(format_args!(
                    "the operator was created for {own}, not {datatype}"
                )));
            }
            Operand::Record(record) => created.reduction.check(record)?,
            Operand::Type(_) | Operand::AnyType => created.reduction.check(datatype)?,
        }
        Ok(created.into())
    }

    pub fn clear(&self) {
        self.table().clear();
    }

    pub fn add(&self, out: Out<c_int>, reduction: Reduction, operand: Operand) -> Outcome {
        // All communicators share the counter, so an operator of one is never found on another.
        static CREATED: AtomicU64 = AtomicU64::new(0);
        const FIRST: u64 = BUILT_IN.len() as u64;
        let next =
            || (FIRST + CREATED.fetch_add(1, Relaxed) % (c_int::MAX as u64 - FIRST)) as c_int;
        let out = abi::given("op", out)?;
        let mut table = self.table();
        let mut op = next();
        while table.contains_key(&op) {
            op = next();
        }
        table.insert(op, Created { reduction, operand });
        out.write(op);
        Ok(())
    }

    pub fn remove(&self, op: c_int) -> Outcome {
        if BUILT_IN.get(op as usize).is_some() {
            return Err(Failure::argument("a built-in operator cannot be destroyed"));
        }
        let removed = self.table().remove(&op);
        removed.map(drop).ok_or_else(|| unknown(op))
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<c_int, Created>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unknown(op: c_int) -> Failure {
    Failure::argument(format_args!(
        "{op} is not an operator that exists on this communicator"
    ))
}
