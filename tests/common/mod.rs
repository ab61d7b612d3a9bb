//! What the integration tests share.

#![allow(dead_code, reason = "each test binary uses only a part")]

pub mod generated;
pub mod matrix;
pub mod ranks;
pub mod reference;
