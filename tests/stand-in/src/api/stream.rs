//! Streams, events and host functions.

use std::ffi::c_void;

use super::{Out, context, put};
use crate::capture::Node;
use crate::driver::{Driver, Locked};
use crate::handles::{Device, Handle};
use crate::host_functions::HostFunction;
use crate::queues::{Mark, reached};
use crate::status::{Result, Status, require};
use crate::stream::{Event, Record, Role, Stream};
use crate::work::Work;

const DISABLE_TIMING: u32 = 2;
const EXTERNAL: u32 = 1;

/// What must happen on a device before a stream or an event counts as complete.
struct Pending(Device, Vec<Mark>);

impl Pending {
    fn query(self, driver: &mut Locked) -> Result {
        driver.wait_for_context_lock(self.0);
        driver.release_held_work();
        driver.healthy(self.0)?;
        self.1
            .iter()
            .all(reached)
            .then_some(())
            .ok_or(Status::NotReady)
    }

    fn synchronise(self, driver: &mut Locked) -> Result {
        driver.wait_for_context_lock(self.0);
        driver.wait_for(self.1);
        driver.healthy(self.0).map(drop)
    }
}

impl Driver {
    fn create_stream(&mut self, flags: u32) -> Result<Handle> {
        require!(flags <= 1, InvalidValue, "unknown stream flags {flags:#x}");
        let stream = Stream::new(
            self.current()?,
            if flags == 1 {
                Role::NonBlocking
            } else {
                Role::Blocking
            },
        );
        Ok(self.streams.add(stream))
    }

    fn pending_on_stream(&mut self, stream: Handle) -> Result<Pending> {
        let stream = self.stream(stream)?;
        self.forbid_during_capture()?;
        Ok(Pending(
            self.streams[&stream].device,
            self.predecessors(stream)?,
        ))
    }

    fn pending_on_event(&mut self, event: Handle) -> Result<Pending> {
        let Event { device, record, .. } = self.events.find(event)?;
        let device = *device;
        let record = record.clone();
        let marks = match record {
            Record::Never => Vec::new(),
            Record::Queued(mark) => vec![mark],
            Record::Captured(position) => {
                return Err(self.invalidate(
                    position.capture,
                    Status::CapturedEvent,
                    "a captured event never ends",
                ));
            }
        };
        self.forbid_during_capture()?;
        Ok(Pending(device, marks))
    }

    fn milliseconds_between(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut time = |event| match self.events.find(event)? {
            Event {
                timed: true,
                record: Record::Queued(mark),
                ..
            } => mark.get().map(|(time, _)| *time).ok_or(Status::NotReady),
            _ => Err(Status::InvalidHandle.because("the event is not timed, or was not recorded")),
        };
        let start = time(start)?;
        let end = time(end)?;
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}

entry_points! {
    fn cuStreamCreate(driver, stream: Out<Handle>, flags: u32) {
        put(stream, driver.create_stream(flags)?)
    }

    fn cuStreamCreateWithPriority(driver, stream: Out<Handle>, flags: u32, _priority: i32) {
        put(stream, driver.create_stream(flags)?)
    }

    /// Work that is queued still runs.
    fn cuStreamDestroy_v2(driver, stream: Handle) {
        driver.streams.take(stream).map(drop)
    }

    fn cuStreamGetCtx(driver, stream: Handle, context: Out<Handle>) {
        let stream = driver.stream(stream)?;
        put(context, context::handle_of(driver.streams[&stream].device))
    }

    fn cuStreamGetFlags(driver, stream: Handle, flags: Out<u32>) {
        let stream = driver.stream(stream)?;
        put(flags, (driver.streams[&stream].role == Role::NonBlocking).into())
    }

    fn cuStreamGetId(driver, stream: Handle, id: Out<u64>) {
        put(id, driver.stream(stream)? as u64)
    }

    fn cuStreamQuery(driver, stream: Handle) {
        driver.pending_on_stream(stream)?.query(driver)
    }

    fn cuStreamSynchronize(driver, stream: Handle) {
        driver.pending_on_stream(stream)?.synchronise(driver)
    }

    fn cuStreamWaitEvent(driver, stream: Handle, event: Handle, flags: u32) {
        let stream = driver.stream(stream)?;
        if flags == EXTERNAL {
            driver.capture(stream, Node::Wait(event))
        } else {
            driver.wait_event(stream, event)
        }
    }

    fn cuLaunchHostFunc(driver, stream: Handle, function: Option<extern "C" fn(*mut c_void)>, data: usize) {
        let function = function.ok_or(Status::InvalidValue)?;
        let stream = driver.stream(stream)?;
        driver.submit(stream, Work::Host(HostFunction { function, data }))
    }

    fn cuEventCreate(driver, event: Out<Handle>, flags: u32) {
        require!(flags < 4, NotSupported, "event flags {flags:#x}: events are not shared between processes");
        let device = driver.current()?;
        let timed = flags & DISABLE_TIMING == 0;
        put(event, driver.events.add(Event { device, timed, record: Record::Never }))
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        driver.events.take(event).map(drop)
    }

    fn cuEventRecord(driver, event: Handle, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.record_event(event, stream)
    }

    fn cuEventRecordWithFlags(driver, event: Handle, stream: Handle, flags: u32) {
        let stream = driver.stream(stream)?;
        if flags == EXTERNAL {
            driver.capture(stream, Node::Record(event))
        } else {
            driver.record_event(event, stream)
        }
    }

    fn cuEventQuery(driver, event: Handle) {
        driver.pending_on_event(event)?.query(driver)
    }

    fn cuEventSynchronize(driver, event: Handle) {
        driver.pending_on_event(event)?.synchronise(driver)
    }

    fn cuEventElapsedTime(driver, milliseconds: Out<f32>, start: Handle, end: Handle) {
        put(milliseconds, driver.milliseconds_between(start, end)?)
    }

    fn cuEventElapsedTime_v2(driver, milliseconds: Out<f32>, start: Handle, end: Handle) {
        put(milliseconds, driver.milliseconds_between(start, end)?)
    }
}
