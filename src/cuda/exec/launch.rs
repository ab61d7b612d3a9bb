//! Launching the kernel of `kernels/run.cu`, and the state that it keeps on the device between launches.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::program::Program;
use super::steps::append;
use super::task::ordering_queue_count;
use crate::cuda::control_block::wait_until;
use crate::cuda::driver::api::call;
use crate::cuda::driver::device::{Function, Grid};
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::programs::{Arithmetic, Module};
use crate::cuda::jit::utilities::Utilities;
use crate::cuda::layout::{Cursor, Launch, PROGRAM_WORDS};
use crate::cuda::resources::{GrowingBuffer, Resources};
use crate::types::error::Result;

/// How long the first use of a reduction waits for the rank's earlier calls, so that it can load its kernel.
const OWN_WORK_LIMIT: Duration = Duration::from_millis(100);
/// If that wait runs out, calls go on without one for this long.
const OWN_WORK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Launcher {
    pub resources: Arc<Resources>,
    pub utilities: Utilities,
    /// What every launch has in common. Each launch overwrites the rest.
    argument: Box<Launch>,
    kernels: HashMap<Vec<Arithmetic>, Function>,
    has_general: bool,
    /// When a wait for the rank's own work last ran out.
    waited_in_vain: Option<Instant>,
    scratch: GrowingBuffer,
    long_program: GrowingBuffer,
}

impl Launcher {
    /// Sets up the device's state, and waits until that is done.
    pub fn new(resources: Arc<Resources>, utilities: Utilities) -> Result<Self> {
        let links = &resources.links;
        let ordering_queues = ordering_queue_count(links.by_peer.len());
        let mut state = Vec::new();
        let ends = append(&mut state, &links.queue_ends());
        let cursors = append(
            &mut state,
            &vec![Cursor::zeroed(); links.geometry.stripes() * ordering_queues],
        );
        let replays = append(&mut state, &vec![0_u32; ordering_queues]);
        let failed = append(&mut state, &[0_u32]);
        let bytes = size_of_val(&state[..]);
        let address = resources.allocate(bytes)?;
        resources.device.within(|| {
            Stream::temporary(|stream| {
                // SAFETY: both sides have `bytes`, and `state` outlives the wait.
                unsafe {
                    call!(cuMemcpyHtoDAsync_v2(
                        address,
                        state.as_ptr().cast(),
                        bytes,
                        stream.raw()
                    ))
                }?;
                stream.wait()
            })
        })?;
        let argument = Launch {
            ends: address + u64::from(ends),
            cursors: address + u64::from(cursors),
            replays: address + u64::from(replays),
            failed: address + u64::from(failed),
            reports: resources.reports.address,
            control_block: resources.control.address(),
            slot_bytes: links.geometry.slot_bytes() as u32,
            queue_stripes: links.geometry.stripes() as u32,
            ..Zeroable::zeroed()
        };
        Ok(Self {
            resources,
            utilities,
            argument: Box::new(argument),
            kernels: HashMap::new(),
            has_general: false,
            waited_in_vain: None,
            scratch: GrowingBuffer::default(),
            long_program: GrowingBuffer::default(),
        })
    }

    /// The kernel that has these arithmetics. Its first use may compile it, and may wait for the GPU.
    pub fn kernel(&mut self, arithmetics: &[Arithmetic]) -> Result<Function> {
        if let Some(&function) = self.kernels.get(arithmetics) {
            return Ok(function);
        }
        let function = Module::Run(arithmetics).function(&self.resources.device, c"run")?;
        self.kernels.insert(arithmetics.into(), function);
        Ok(function)
    }

    /// Loads the kernels that must be at hand while work waits for a peer. A load waits for the GPU to drain,
    /// and the peer may be waiting for the very call that needs the kernel.
    pub fn preload(&mut self) -> Result<()> {
        for arithmetic in Arithmetic::COMMON {
            self.kernel(&[arithmetic])?;
        }
        if self.resources.control.enqueues_waits() {
            self.load_general()?;
        }
        Ok(())
    }

    /// Loads the [general kernel](Self::general_kernel_if_needed), before any work of this rank can wait for a peer.
    pub fn load_general(&mut self) -> Result<()> {
        if !self.has_general && self.resources.links.iter().next().is_some() {
            Module::General.function(&self.resources.device, c"run")?;
            self.has_general = true;
        }
        Ok(())
    }

    /// The slower kernel with [all](Arithmetic::all_builtin) built-in arithmetics, if the one for `arithmetics`
    /// would have to be loaded while work on this GPU may be waiting for a peer.
    pub fn general_kernel_if_needed(
        &mut self,
        arithmetics: &[Arithmetic],
    ) -> Result<Option<Function>> {
        let device = &self.resources.device;
        let is_needed = !self.kernels.contains_key(arithmetics)
            && arithmetics
                .iter()
                .all(|it| matches!(it, Arithmetic::Builtin(..)))
            && Module::General.is_loaded(device)
            && !Module::Run(arithmetics).is_loaded(device)
            && self.is_gpu_held_up();
        is_needed
            .then(|| Module::General.function(&self.resources.device, c"run"))
            .transpose()
    }

    /// Whether work is pending on this GPU. It first waits briefly for the rank's own work, because a caller that
    /// always has work pending would otherwise never load its specialised kernel.
    fn is_gpu_held_up(&mut self) -> bool {
        let control = &self.resources.control;
        let others = control.others_on_this_gpu();
        if others.iter().any(|other| other.is_pending()) {
            return true;
        }
        if (self.waited_in_vain).is_some_and(|at| at.elapsed() < OWN_WORK_INTERVAL) {
            return control.is_pending();
        }
        let is_drained = wait_until(OWN_WORK_LIMIT, || !control.is_pending());
        self.waited_in_vain = (!is_drained).then(Instant::now);
        !is_drained
    }

    /// Makes sure that each stripe has `bytes` of scratch memory.
    pub fn reserve_scratch(&mut self, bytes: usize) -> Result<()> {
        if bytes as u64 > self.argument.scratch_stride {
            let stripes = self.resources.links.geometry.stripes().next_power_of_two();
            self.argument.scratch = self.scratch.reserve(&self.resources, bytes * stripes)?;
            self.argument.scratch_stride = (self.scratch.bytes / stripes) as u64;
        }
        Ok(())
    }

    /// Enqueues a program. The context is current, and the stream follows the rank's earlier launches.
    ///
    /// # Safety
    /// When the stream gets there, the program's addresses hold what its jobs say, and nothing else uses those
    /// that it writes. Its steps come from plans that the checker accepts. `kernel` has the jobs' arithmetics,
    /// and their scratch memory has been reserved.
    pub unsafe fn launch(
        &mut self,
        kernel: Function,
        program: Program,
        stream: &Stream,
        is_captured: bool,
    ) -> Result<()> {
        let is_numbered = program.uses_queues && !is_captured;
        let Some(program) = program.finish() else {
            return Ok(());
        };
        let argument = &mut *self.argument;
        if program.words.len() <= PROGRAM_WORDS && !program.has_counters {
            argument.program[..program.words.len()].copy_from_slice(&program.words);
            argument.program_words = program.words.len() as u32;
            argument.long_program = 0;
        } else {
            argument.program_words = 0;
            argument.long_program = self
                .long_program
                .reserve(&self.resources, size_of_val(&program.words[..]))?;
            // SAFETY: the buffer has room, and the launches that used it before are ahead in the stream.
            unsafe {
                self.utilities
                    .upload(stream, &program.words, argument.long_program)
            }?;
        }
        argument.ordering_queues = program.ordering_queues;
        argument.ordering_queue_count = program.ordering_queue_count as u32;
        argument.number = if is_numbered {
            self.resources.control.number_launch(program.blocks)
        } else {
            0
        };
        // SAFETY: the caller's promise. The argument's other addresses are those of the resources, which are
        // kept until the rank's work and its graphs are done.
        unsafe { kernel.launch(stream, Grid::new(program.blocks, program.threads), argument) }
    }
}
