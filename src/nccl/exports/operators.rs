//! The exported calls that create and destroy operators.

use std::ffi::{c_int, c_void};

use ringfold::Operator;
use ringfold::raw::{CustomReduction, Factor, Format, Reduction};

use crate::nccl::abi::{self, Out};
use crate::nccl::gpu;
use crate::nccl::handle::{Comm, Handle};
use crate::nccl::operators::Operand;
use crate::nccl::status::{Failure, Outcome};

/// `ringfoldBitwise_t`.
const BITWISE: [Operator; 3] = [Operator::BitAnd, Operator::BitOr, Operator::BitXor];

/// `ncclScalarResidence_t`.
const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

/// `ringfoldHostReducer_t`.
type HostReducer = unsafe extern "C" fn(
    left: *mut c_void,
    right: *const c_void,
    count: usize,
    context: *mut c_void,
);

/// A reduction that calls a C function on arrays of `element`.
fn host_reduction(
    function: Option<HostReducer>,
    context: *mut c_void,
    element: Format,
    commutative: c_int,
) -> Outcome<Reduction> {
    let function = abi::given("function", function)?;
    let context = context as usize;
    let reduction = CustomReduction::new(commutative != 0).with_host(move |left, right| {
        let count = left.len() / element.size();
        // SAFETY: both arrays hold `count` of the elements that the function was given for.
        unsafe {
            function(
                left.as_mut_ptr().cast(),
                right.as_ptr().cast(),
                count,
                context as *mut _,
            )
        }
    });
    Ok(reduction.into())
}

api!(
    fn ncclRedOpCreatePreMulSum(
        op: Out<c_int>,
        scalar: *const u8,
        datatype: c_int,
        residence: c_int,
        comm: Comm,
    ) {
        let (handle, _) = Handle::usable(comm)?;
        let format = abi::format(datatype)?;
        abi::given("scalar", (!scalar.is_null()).then_some(()))?;
        let factor = match residence {
            SCALAR_ON_DEVICE => {
                let address = gpu::scalar_address(handle.attributes.device, scalar as usize)?;
                // SAFETY: NCCL's contract: the scalar stays there while work that uses the operator runs.
                unsafe { Factor::on_device(format, address) }
            }
            SCALAR_ON_HOST => {
                // SAFETY: it points to one element, which is copied at once.
                let bytes = unsafe { abi::array("scalar", scalar, format.size()) }?;
                Factor::from_bytes(format, bytes)?
            }
            _ => {
                return Err(Failure::argument(format_args!(
                    "{residence} is not an ncclScalarResidence_t"
                )));
            }
        };
        let reduction = Reduction::PreMulSum(factor);
        handle.operators.add(op, reduction, Operand::Type(format))
    }

    fn ringfoldRedOpCreateBitwise(op: Out<c_int>, kind: c_int, comm: Comm) {
        let (handle, _) = Handle::usable(comm)?;
        let unknown = || Failure::argument(format_args!("{kind} is not a ringfoldBitwise_t"));
        let reduction = Reduction::Builtin(*BITWISE.get(kind as usize).ok_or_else(unknown)?);
        handle.operators.add(op, reduction, Operand::AnyType)
    }

    fn ringfoldRedOpCreateHost(
        op: Out<c_int>,
        function: Option<HostReducer>,
        context: *mut c_void,
        datatype: c_int,
        commutative: c_int,
        comm: Comm,
    ) {
        let (handle, _) = Handle::usable(comm)?;
        let format = abi::format(datatype)?;
        let reduction = host_reduction(function, context, format, commutative)?;
        handle.operators.add(op, reduction, Operand::Type(format))
    }

    fn ringfoldRedOpCreateRecord(
        op: Out<c_int>,
        function: Option<HostReducer>,
        context: *mut c_void,
        size: usize,
        commutative: c_int,
        comm: Comm,
    ) {
        let (handle, _) = Handle::usable(comm)?;
        let record = Format::opaque(size)?;
        let reduction = host_reduction(function, context, record, commutative)?;
        handle.operators.add(op, reduction, Operand::Record(record))
    }

    fn ncclRedOpDestroy(op: c_int, comm: Comm) {
        Handle::open(comm)?.operators.remove(op)
    }
);
