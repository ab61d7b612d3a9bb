//! Stream capture and graphs.

use std::sync::Arc;

use super::{Out, put};
use crate::capture::{RELAXED, THREAD_MODE};
use crate::driver::{Driver, Handle};
use crate::status::{Result, Status, require};

impl Driver {
    /// Stores a stream's `CUstreamCaptureStatus` and, if it is capturing, the capture's id.
    fn capture_status(&mut self, stream: Handle, status: Out<u32>, id: Out<u64>) -> Result {
        let stream = self.stream(stream)?;
        let Some(position) = &self.streams[&stream].capture else {
            return put(status, 0);
        };
        if let Some(id) = id {
            id.write(position.capture as u64);
        }
        put(
            status,
            1 + u32::from(self.captures[&position.capture].invalidated.get()),
        )
    }
}

entry_points! {
    fn cuStreamBeginCapture_v2(driver, stream: Handle, mode: u32) {
        require!(mode <= RELAXED, InvalidValue, "unknown capture mode {mode}");
        let stream = driver.stream(stream)?;
        driver.begin_capture(stream, mode)
    }

    fn cuStreamEndCapture(driver, stream: Handle, graph: Out<Handle>) {
        let stream = driver.stream(stream)?;
        let captured = driver.end_capture(stream).map(|graph| driver.graphs.add(Arc::new(graph)));
        put(graph, captured.unwrap_or(0)).and(captured.map(drop))
    }

    fn cuThreadExchangeStreamCaptureMode(_driver, mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::InvalidValue)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamIsCapturing(driver, stream: Handle, status: Out<u32>) {
        driver.capture_status(stream, status, None)
    }

    fn cuStreamGetCaptureInfo_v2(
        driver, stream: Handle, status: Out<u32>, id: Out<u64>, graph: usize, nodes: usize, count: usize,
    ) {
        require!(graph | nodes | count == 0, NotSupported, "a capture shows only its status and id");
        driver.capture_status(stream, status, id)
    }

    fn cuStreamGetCaptureInfo_v3(
        driver, stream: Handle, status: Out<u32>, id: Out<u64>, graph: usize, nodes: usize, edges: usize,
        count: usize,
    ) {
        require!(graph | nodes | edges | count == 0, NotSupported, "a capture shows only its status and id");
        driver.capture_status(stream, status, id)
    }

    fn cuGraphInstantiateWithFlags(driver, executable: Out<Handle>, graph: Handle, _flags: u64) {
        driver.current()?;
        let graph = driver.graphs.find(graph)?.clone();
        put(executable, driver.executables.add((graph, None)))
    }

    fn cuGraphUpload(driver, executable: Handle, stream: Handle) {
        driver.stream(stream)?;
        driver.executables.find(executable).map(drop)
    }

    fn cuGraphLaunch(driver, executable: Handle, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.launch_graph(executable, stream)
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        driver.graphs.take(graph).map(drop)
    }

    fn cuGraphExecDestroy(driver, executable: Handle) {
        driver.executables.take(executable).map(drop)
    }
}
