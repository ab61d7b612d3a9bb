//! Memory on the current GPU.

use std::ffi::c_void;

use ringfold::cuda;

use crate::nccl::abi::{self, Out};

api!(
    fn ncclMemAlloc(out: Out<*mut c_void>, size: usize) {
        let out = abi::given("ptr", out)?.write(std::ptr::null_mut());
        if size > 0 {
            *out = cuda::allocate(cuda::current_device()?.unwrap_or(0), size)? as *mut c_void;
        }
        Ok(())
    }

    fn ncclMemFree(pointer: *mut c_void) {
        if !pointer.is_null() {
            cuda::free(pointer as usize)?;
        }
        Ok(())
    }
);
