//! Takes the place of `gpu.rs` in a build without CUDA. Its GPU can never be made.

use std::ops::Range;

use crate::cli::failure::{Failure, Result};

fn missing<T>() -> Result<T> {
    Err(Failure::new(
        "this build has no CUDA; enable the feature `cuda`, or use --memory host",
    ))
}

pub fn count() -> Result<usize> {
    missing()
}

pub enum Gpu {}

pub type Graph = Gpu;

macro_rules! never_called {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
        pub fn $name(&self, $(_: $argument),*) -> $result {
            match *self {}
        }
    )*};
}

impl Gpu {
    pub fn new(_ordinal: usize, _len: usize) -> Result<Self> {
        missing()
    }

    never_called! {
        name() -> Result<String>;
        ordinal() -> usize;
        address() -> usize;
        raw_stream() -> usize;
        attach(&mut ringfold::Communicator) -> ();
        bind() -> Result<()>;
        write(usize, &[u8]) -> Result<()>;
        read(Range<usize>) -> Result<Vec<u8>>;
        wait() -> Result<()>;
        begin_capture() -> Result<()>;
        end_capture() -> Result<Graph>;
        launch() -> Result<()>;
    }
}
