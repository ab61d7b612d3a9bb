//! Stream capture and graphs.

use std::ffi::c_void;
use std::sync::Arc;

use super::{Out, put};
use crate::capture::{RELAXED, THREAD_MODE};
use crate::driver::Driver;
use crate::handles::Handle;
use crate::host_functions::{HostFunction, UserObject};
use crate::status::{Result, Status, require};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

impl Driver {
    /// Takes some of the caller's references to a user object.
    fn take_references(&mut self, object: Handle, count: u32) -> Result<Vec<Arc<UserObject>>> {
        let references = self.user_objects.find(object)?;
        let held = references.len();
        require!(
            count as usize <= held,
            InvalidValue,
            "the caller holds {held} references, not {count}"
        );
        Ok(references.split_off(held - count as usize))
    }

    /// Stores a stream's `CUstreamCaptureStatus` and, if it is capturing, the capture's id and graph.
    fn capture_status(
        &mut self,
        stream: Handle,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<Handle>,
    ) -> Result {
        let stream = self.stream(stream)?;
        let Some(position) = &self.streams[&stream].capture else {
            return put(status, 0);
        };
        if let Some(id) = id {
            id.write(position.capture as u64);
        }
        if let Some(graph) = graph {
            graph.write(position.capture);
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
        let captured = driver.end_capture(stream);
        put(graph, captured.unwrap_or(0)).and(captured.map(drop))
    }

    fn cuThreadExchangeStreamCaptureMode(_driver, mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::InvalidValue)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamIsCapturing(driver, stream: Handle, status: Out<u32>) {
        driver.capture_status(stream, status, None, None)
    }

    fn cuStreamGetCaptureInfo_v2(
        driver, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, nodes: usize, count: usize,
    ) {
        require!(nodes | count == 0, NotSupported, "a capture does not show its nodes");
        driver.capture_status(stream, status, id, graph)
    }

    fn cuStreamGetCaptureInfo_v3(
        driver, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, nodes: usize, edges: usize,
        count: usize,
    ) {
        require!(nodes | edges | count == 0, NotSupported, "a capture does not show its nodes");
        driver.capture_status(stream, status, id, graph)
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

    fn cuUserObjectCreate(
        driver, object: Out<Handle>, data: usize, destructor: Option<extern "C" fn(*mut c_void)>,
        references: u32, flags: u32,
    ) {
        require!(flags == NO_DESTRUCTOR_SYNC && references > 0, InvalidValue, "bad flags, or no reference");
        let function = destructor.ok_or(Status::InvalidValue)?;
        let created = Arc::new(UserObject(HostFunction { function, data }));
        put(object, driver.user_objects.add(vec![created; references as usize]))
    }

    fn cuUserObjectRelease(driver, object: Handle, count: u32) {
        driver.take_references(object, count).map(drop)
    }

    fn cuGraphRetainUserObject(driver, graph: Handle, object: Handle, count: u32, flags: u32) {
        require!(flags <= MOVE, InvalidValue, "unknown flags {flags:#x}");
        let reference = driver.user_objects.find(object)?.first().cloned().ok_or(Status::InvalidValue)?;
        let graph = match driver.captures.get_mut(&graph) {
            Some(capture) => Some(&mut capture.graph),
            None => Arc::get_mut(driver.graphs.find(graph)?),
        };
        let refuse = || Status::NotSupported.because("the graph has been instantiated");
        graph.ok_or_else(refuse)?.objects.push(reference);
        if flags == MOVE {
            driver.take_references(object, count)?;
        }
        Ok(())
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        driver.graphs.take(graph).map(drop)
    }

    fn cuGraphExecDestroy(driver, executable: Handle) {
        driver.executables.take(executable).map(drop)
    }
}
