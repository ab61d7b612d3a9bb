//! Runs the blocks of one launch in a random order, as far as its device has room for them.

use std::sync::Arc;

use super::block::{Block, Turn};
use super::happens_before::LaunchId;
use super::kernel::Launch;
use super::machine::Machine;
use super::spaces::{GridMemory, Reach};
use crate::counters;
use crate::handles::Device;
use crate::races::Footprint;
use crate::status::Fault;

/// Beyond this many resident blocks, another starts only when they all spin. That bounds the memory of
/// a large grid.
const EAGER_BLOCKS: usize = 8;

pub struct Grid {
    pub launch: Arc<Launch>,
    blocks: u64,
    /// Blocks start in the order of their indices, as GPUs do in practice.
    started: u64,
    resident: Vec<Block>,
    memory: GridMemory,
    /// Present if memory is weak.
    id: Option<LaunchId>,
    instructions: u64,
}

impl Grid {
    pub fn new(launch: Arc<Launch>, device: Device, machine: &mut Machine) -> Self {
        let blocks = launch.grid.iter().map(|&n| u64::from(n)).product();
        counters::add("launches", 1);
        counters::add("blocks", blocks);
        counters::raise("largest_grid", blocks);
        let detector = machine.detector.as_mut();
        Self {
            blocks,
            started: 0,
            resident: Vec::new(),
            memory: GridMemory::new(&launch, device),
            id: detector.map(|detector| detector.start_launch(&launch.kernel.name, device)),
            instructions: 0,
            launch,
        }
    }

    pub fn resident_blocks(&self) -> usize {
        self.resident.len()
    }

    pub fn wake(&mut self) {
        self.resident.iter_mut().for_each(Block::wake);
    }

    /// Runs one block for a while. `has_room` says whether the device can hold another.
    pub fn turn(
        &mut self,
        machine: &mut Machine,
        has_room: bool,
        reach: Reach,
    ) -> Result<Turn, Fault> {
        let awake = self.resident.iter().filter(|block| !block.is_idle).count();
        let eager = self.resident.len() < EAGER_BLOCKS && machine.random.bool();
        if has_room && self.started < self.blocks && (awake == 0 || eager) {
            let detector = machine.detector.as_mut().zip(self.id);
            let history = detector.map(|(detector, id)| detector.start_block(id, self.started));
            self.resident
                .push(Block::new(&self.launch, self.started, history));
            self.started += 1;
            return Ok(Turn::Progressed);
        }
        if awake == 0 {
            return Ok(Turn::Idle);
        }
        let mut awake_blocks = self
            .resident
            .iter_mut()
            .enumerate()
            .filter(|(_, block)| !block.is_idle);
        let (position, block) = awake_blocks
            .nth(machine.random.usize(..awake))
            .expect("they were counted");
        let fuel = machine.fuel;
        let turn = block.turn(&self.launch, machine, &mut self.memory, reach);
        self.instructions += fuel - machine.fuel;
        match turn {
            Ok(Turn::Ended) => {
                self.resident.swap_remove(position);
                let last = self.resident.is_empty() && self.started == self.blocks;
                Ok(if last { Turn::Ended } else { Turn::Progressed })
            }
            Ok(Turn::Idle) => {
                block.is_idle = true;
                Ok(Turn::Computed)
            }
            Ok(turn) => Ok(turn),
            Err(Fault(status, reason)) => {
                let name = &self.launch.kernel.name;
                Err(Fault(
                    status,
                    format!("kernel {name}, block {}, {reason}", block.index),
                ))
            }
        }
    }

    /// Ends the launch, whether or not it is complete, and returns what it touched.
    pub fn finish(self, machine: &mut Machine) -> Footprint {
        if let Some((detector, id)) = machine.detector.as_mut().zip(self.id) {
            detector.end_launch(id);
        }
        counters::add("instructions", self.instructions);
        self.memory.traffic.count();
        self.memory.footprint
    }

    /// Says what each block waits for, on a line of its own.
    pub fn describe_spins(&self) -> String {
        let mut lines: Vec<_> = self.resident.iter().map(Block::describe_spin).collect();
        if self.started < self.blocks {
            lines.push(format!(
                "{} more blocks wait for room on the device",
                self.blocks - self.started
            ));
        }
        format!(
            "kernel {}:\n    {}\n   ",
            self.launch.kernel.name,
            lines.join("\n    ")
        )
    }
}
