//! The rest of NCCL's exports. Clients need them to load, and each says that it is not supported.
//!
//! None reads its arguments, and in the C calling convention the caller removes those, so none declares them.

use std::ffi::c_int;

use crate::nccl::exports::queries::Team;
use crate::nccl::group;
use crate::nccl::status::{self, Failure};

fn refusal(feature: &str) -> Failure {
    Failure::usage(format_args!("Ringfold does not support {feature}"))
}

macro_rules! refuse {
    ($($feature:literal: $($name:ident)*;)*) => {$($(
        api!(fn $name() { Err::<(), _>(refusal($feature)) });
    )*)*};
}

refuse! {
    "NCCL's device API":
        ncclDevCommCreate ncclDevCommDestroy ncclGetCftDeviceLeInfo ncclGetLsaDevicePointer
        ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetMultimemDevicePointer
        ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer ncclGinBarrierCreateRequirement
        ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement
        ncclLsaBarrierCreateRequirement;
    "one-sided communication": ncclPutSignal ncclSignal ncclWaitSignal ncclWinGetUserPtr;
    "suspending a communicator, nor its memory statistics": ncclCommSuspend ncclCommResume ncclCommMemStats;
    "NCCL's parameter registry":
        ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter ncclParamGetStr
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

api!(
    /// It closes its level of the group, as the real one does, and nothing in that group runs.
    fn ncclGroupSimulateEnd() {
        group::abandon(refusal("estimating a group's time"))
    }
);

/// For functions that have no result code: they set the last error, and return a value that means "none".
macro_rules! refuse_without_code {
    ($($feature:literal: $($name:ident)* -> $type:ty = $none:expr;)*) => {$($(
        c_function!(fn $name() -> $type {
            status::answer::<()>(stringify!($name), || Err(refusal($feature)));
            $none
        });
    )*)*};
}

refuse_without_code! {
    "NCCL's device API": ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail -> Team = Team::default();
    "NCCL's device API": ncclTeamRankToLsa ncclLLA2ACalcSlots -> c_int = -1;
    "NCCL's parameter registry": ncclParamDumpAll -> () = ();
    "reading NCCL_DEBUG again": ncclResetDebugInit ncclResetDebugInitInternal -> () = ();
}
