//! Weakens a module's fences, acquires and releases, so that a test can show that each is needed.

use super::syntax::{Instruction, Module, Statement};
use crate::counters;

const ORDERS: [&str; 3] = ["acquire", "release", "acq_rel"];

/// The value of `STAND_IN_WEAKEN`.
#[derive(Clone)]
pub struct Mutation {
    target: Target,
    /// Whether to narrow the scope to the device. Otherwise the ordering is removed.
    narrows: bool,
}

#[derive(Clone)]
enum Target {
    /// Counted from 1, in the order of the text.
    Nth(usize),
    /// All those on lines that contain this text, which is in lower case.
    Marked(String),
}

impl Mutation {
    pub fn parse(text: &str) -> Option<Self> {
        let narrowed = text.strip_suffix(":gpu");
        let text = narrowed.unwrap_or(text);
        let target = match text.parse() {
            Ok(0) => return None,
            Ok(nth) => Target::Nth(nth),
            Err(_) => Target::Marked(text.into()),
        };
        Some(Self {
            target,
            narrows: narrowed.is_some(),
        })
    }

    fn weaken(&self, opcode: &str) -> String {
        let modifiers = opcode.split('.').map(|modifier| match modifier {
            "sys" if self.narrows => "gpu",
            _ if self.narrows => modifier,
            // A fence of a block's own scope orders nothing for other blocks.
            "sys" | "gpu" | "gl" if is_fence(opcode) => "cta",
            _ if ORDERS.contains(&modifier) && !is_fence(opcode) => "relaxed",
            _ => modifier,
        });
        modifiers.collect::<Vec<_>>().join(".")
    }
}

fn is_fence(opcode: &str) -> bool {
    opcode.starts_with("fence.") || opcode.starts_with("membar.")
}

fn collect_orderings<'a>(body: &'a mut [Statement], found: &mut Vec<&'a mut Instruction>) {
    for statement in body {
        match statement {
            Statement::Scope(body) => collect_orderings(body, found),
            Statement::Instruction(instruction) => {
                let mut modifiers = instruction.opcode.split('.');
                if is_fence(&instruction.opcode) || modifiers.any(|m| ORDERS.contains(&m)) {
                    found.push(instruction);
                }
            }
            _ => {}
        }
    }
}

impl Module {
    /// Counts the orderings of the module, whose source is `text`, and applies the mutation if there is one.
    pub fn mutate(&mut self, text: &str, mutation: Option<&Mutation>) {
        let mut orderings = Vec::new();
        for function in self.functions.values_mut() {
            collect_orderings(&mut function.body, &mut orderings);
        }
        counters::raise("orderings", orderings.len() as u64);
        let Some(mutation) = mutation else { return };
        orderings.sort_by_key(|instruction| instruction.line);
        let lines: Vec<_> = text.lines().collect();
        for (instruction, number) in orderings.into_iter().zip(1..) {
            let line = instruction.line;
            let chosen = match &mutation.target {
                Target::Nth(nth) => number == *nth,
                Target::Marked(mark) => lines[line - 1].to_lowercase().contains(mark),
            };
            let weaker = mutation.weaken(&instruction.opcode);
            if chosen && weaker != instruction.opcode {
                eprintln!(
                    "stand-in: PTX line {line}: {} is now {weaker}",
                    instruction.opcode
                );
                instruction.opcode = weaker;
                instruction.weakened = true;
            }
        }
    }
}
