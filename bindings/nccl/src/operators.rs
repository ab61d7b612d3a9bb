//! `ncclRedOp_t`: the five built-in operators, and those that a program creates.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ringfold::Operator;
use ringfold::raw::{CustomReduction, Factor, Format, Reduction};

use crate::abi::{self, Out};
use crate::gpu;
use crate::handle::{Comm, Handle};
use crate::status::{Failure, Outcome};

const BUILT_IN: [Operator; 5] = [
    Operator::Sum,
    Operator::Product,
    Operator::Max,
    Operator::Min,
    Operator::Mean,
];
const BITWISE: [Operator; 3] = [Operator::BitAnd, Operator::BitOr, Operator::BitXor];

/// A created operator, and the one type that it suits, if there is one.
type Created = (Reduction, Option<Format>);

/// A call's operator, in a form that fits in registers.
pub enum Found {
    BuiltIn(Operator),
    Created(Box<Reduction>),
}

impl Found {
    #[inline(always)]
    pub fn reduction(self) -> Reduction {
        match self {
            Self::BuiltIn(operator) => Reduction::Builtin(operator),
            Self::Created(reduction) => *reduction,
        }
    }
}

/// The operators created on one communicator.
#[derive(Default)]
pub struct Operators(Mutex<BTreeMap<c_int, Created>>);

impl Operators {
    /// A copy of an operator, so that it may be destroyed while work that uses it is queued.
    #[inline(always)]
    pub fn find(&self, op: c_int, format: Format) -> Outcome<Found> {
        match BUILT_IN.get(op as usize) {
            Some(&operator) => Ok(Found::BuiltIn(operator)),
            None => self.find_created(op, format).map(Found::Created),
        }
    }

    fn find_created(&self, op: c_int, format: Format) -> Outcome<Box<Reduction>> {
        let (reduction, own) = self.table().get(&op).cloned().ok_or_else(|| unknown(op))?;
        if let Some(own) = own.filter(|&own| own != format) {
            return Err(Failure::argument(format_args!(
                "the operator was created for {own}, not {format}"
            )));
        }
        reduction.check(format)?;
        Ok(reduction.into())
    }

    pub fn clear(&self) {
        self.table().clear();
    }

    fn add(&self, out: Out<c_int>, created: Created) -> Outcome {
        // Numbers run through the whole process, so that one from another communicator is not found.
        static CREATED: AtomicU64 = AtomicU64::new(0);
        const FIRST: u64 = BUILT_IN.len() as u64;
        let next =
            || (FIRST + CREATED.fetch_add(1, Relaxed) % (c_int::MAX as u64 - FIRST)) as c_int;
        let (out, mut table) = (abi::given("op", out)?, self.table());
        let mut op = next();
        while table.contains_key(&op) {
            op = next();
        }
        table.insert(*out.write(op), created);
        Ok(())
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

/// `ringfoldHostReducer_t`.
type HostReducer = unsafe extern "C" fn(
    left: *mut c_void,
    right: *const c_void,
    count: usize,
    context: *mut c_void,
);

api!(
    fn ncclRedOpCreatePreMulSum(
        op: Out<c_int>,
        scalar: *const u8,
        datatype: c_int,
        residence: c_int,
        comm: Comm,
    ) {
        let (handle, format) = (Handle::usable(comm)?.0, abi::format(datatype)?);
        abi::given("scalar", (!scalar.is_null()).then_some(()))?;
        let factor = match residence {
            // SAFETY: NCCL's contract: the scalar stays there while work that uses the operator runs.
            0 => unsafe {
                Factor::on_device(
                    format,
                    gpu::scalar_address(handle.traits.device, scalar as usize)?,
                )
            },
            // SAFETY: it points to one element, which is copied at once.
            1 => Factor::from_bytes(format, unsafe {
                abi::array("scalar", scalar, format.size())
            }?)?,
            _ => {
                return Err(Failure::argument(format_args!(
                    "{residence} is not an ncclScalarResidence_t"
                )));
            }
        };
        handle
            .operators
            .add(op, (Reduction::PreMulSum(factor), Some(format)))
    }

    fn ringfoldRedOpCreateBitwise(op: Out<c_int>, kind: c_int, comm: Comm) {
        let unknown = || Failure::argument(format_args!("{kind} is not a ringfoldBitwise_t"));
        let operator = *BITWISE.get(kind as usize).ok_or_else(unknown)?;
        Handle::usable(comm)?
            .0
            .operators
            .add(op, (Reduction::Builtin(operator), None))
    }

    fn ringfoldRedOpCreateHost(
        op: Out<c_int>,
        function: Option<HostReducer>,
        context: *mut c_void,
        datatype: c_int,
        commutative: c_int,
        comm: Comm,
    ) {
        let (function, context) = (abi::given("function", function)?, context as usize);
        let format = abi::format(datatype)?;
        let reduction = CustomReduction::new(commutative != 0).with_host(move |left, right| {
            let count = left.len() / format.size();
            // SAFETY: both arrays hold `count` elements of the type that the function was given for.
            unsafe {
                function(
                    left.as_mut_ptr().cast(),
                    right.as_ptr().cast(),
                    count,
                    context as *mut _,
                )
            }
        });
        Handle::usable(comm)?
            .0
            .operators
            .add(op, (reduction.into(), Some(format)))
    }

    fn ncclRedOpDestroy(op: c_int, comm: Comm) {
        if BUILT_IN.get(op as usize).is_some() {
            return Err(Failure::argument("a built-in operator cannot be destroyed"));
        }
        Handle::open(comm)?
            .operators
            .table()
            .remove(&op)
            .map(drop)
            .ok_or_else(|| unknown(op))
    }
);
