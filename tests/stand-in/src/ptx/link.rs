//! Flattens a kernel into steps: resolves names scope by scope, lays out variables and inlines calls.

use std::collections::HashMap;

use super::decode::{self, Argument};
use super::kernel::{Action, Kernel, Label, Special, Step};
use super::lanes::{CARRY, Register, WARP};
use super::lexer::Result;
use super::spaces::{DYNAMIC_SHARED, LOCAL, PARAMETERS, STATICS};
use super::syntax::{Function, Instruction, Module, Operand, Statement, Variable};
use crate::counters;

const CLOCKS: [&str; 4] = ["%globaltimer", "%globaltimer_lo", "%clock", "%clock64"];

#[derive(Clone)]
enum Binding {
    /// It gets a number when it is first used.
    Register(Option<Register>),
    Address(u64),
    Label(Label),
    Targets(Vec<String>),
}

type Scope = HashMap<String, Binding>;

struct Linker<'a> {
    module: &'a Module,
    kernel: Kernel,
    /// The innermost is last.
    scopes: Vec<Scope>,
    constants: HashMap<u64, Register>,
    /// Shared variables have one address, however often their function is inlined.
    shared: HashMap<&'a str, u64>,
    /// The end of each function that is being inlined.
    returns: Vec<Label>,
    local_top: usize,
}

impl Module {
    /// Links the entry function `name`, if there is one.
    pub fn kernel(&self, name: &str) -> Option<Result<Kernel>> {
        let function = self
            .functions
            .get(name)
            .filter(|function| function.is_entry)?;
        let max_threads = function.max_threads;
        let statics = self.statics.clone();
        let linker = Linker {
            module: self,
            kernel: Kernel {
                name: name.into(),
                max_threads,
                statics,
                registers: CARRY + 1,
                ..Kernel::default()
            },
            scopes: Vec::new(),
            constants: HashMap::new(),
            shared: HashMap::new(),
            returns: Vec::new(),
            local_top: 0,
        };
        Some(linker.entry(function))
    }
}

/// Makes room for a variable after `top`, and returns where it starts.
fn place(top: &mut usize, variable: &Variable) -> usize {
    let start = top.next_multiple_of(variable.align);
    *top = start + variable.size;
    start
}

fn special(name: &str) -> Option<Special> {
    let Some((name, axis)) = name.split_once('.') else {
        return match name {
            "%laneid" => Some(Special::Lane),
            "%warpid" => Some(Special::Warp),
            _ => None,
        };
    };
    let axis = ["x", "y", "z"].iter().position(|&other| other == axis)?;
    match name {
        "%tid" => Some(Special::Thread(axis)),
        "%ntid" => Some(Special::BlockSize(axis)),
        "%ctaid" => Some(Special::Block(axis)),
        "%nctaid" => Some(Special::GridSize(axis)),
        _ => None,
    }
}

impl<'a> Linker<'a> {
    fn entry(mut self, function: &'a Function) -> Result<Kernel> {
        let mut scope = Scope::new();
        let mut top = 0;
        for parameter in &function.parameters {
            let start = place(&mut top, parameter);
            self.kernel.parameters.push(start..top);
            scope.insert(
                parameter.name.clone(),
                Binding::Address(PARAMETERS + start as u64),
            );
        }
        self.inline(function, scope)?;
        self.kernel.steps.push(Step {
            guard: None,
            action: Action::Exit,
            line: 0,
        });
        Ok(self.kernel)
    }

    fn inline(&mut self, function: &'a Function, parameters: Scope) -> Result<()> {
        if self.returns.len() > 16 {
            return Err("recursion is not supported".into());
        }
        let end = self.new_label();
        self.returns.push(end);
        let callers = std::mem::replace(&mut self.scopes, vec![parameters]);
        self.scope(&function.body)?;
        self.scopes = callers;
        self.returns.pop();
        self.kernel.labels[end] = self.kernel.steps.len();
        Ok(())
    }

    fn scope(&mut self, body: &'a [Statement]) -> Result<()> {
        let mut scope = Scope::new();
        let local_top = self.local_top;
        for statement in body {
            match statement {
                Statement::Label(name) => {
                    drop(scope.insert(name.clone(), Binding::Label(self.new_label())))
                }
                Statement::Targets(name, labels) => {
                    drop(scope.insert(name.clone(), Binding::Targets(labels.clone())))
                }
                Statement::Declare(variable) => self.declare(variable, &mut scope),
                _ => {}
            }
        }
        self.scopes.push(scope);
        for statement in body {
            match statement {
                Statement::Scope(body) => self.scope(body)?,
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.kernel.labels[label] = self.kernel.steps.len();
                }
                Statement::Instruction(instruction) => {
                    self.instruction(instruction).map_err(|reason| {
                        format!(
                            "line {}: `{}`: {reason}",
                            instruction.line, instruction.opcode
                        )
                    })?
                }
                _ => {}
            }
        }
        self.scopes.pop();
        self.local_top = local_top;
        Ok(())
    }

    fn declare(&mut self, variable: &'a Variable, scope: &mut Scope) {
        let binding = match variable.space.as_str() {
            ".reg" => Binding::Register(None),
            ".shared" => Binding::Address(self.shared_address(variable)),
            space => {
                // The parameters of a call live in local memory. `ld.param` takes generic addresses.
                let start = place(&mut self.local_top, variable) as u64;
                self.kernel.local_size = self
                    .kernel
                    .local_size
                    .max(self.local_top.next_multiple_of(16));
                Binding::Address(if space == ".param" {
                    LOCAL + start
                } else {
                    start
                })
            }
        };
        match variable.numbered {
            Some(count) => {
                scope.extend((0..count).map(|i| (format!("{}{i}", variable.name), binding.clone())))
            }
            None => drop(scope.insert(variable.name.clone(), binding)),
        }
    }

    fn shared_address(&mut self, variable: &'a Variable) -> u64 {
        let top = &mut self.kernel.shared_size;
        let fresh = || {
            if variable.size == 0 {
                DYNAMIC_SHARED
            } else {
                place(top, variable) as u64
            }
        };
        *self.shared.entry(&variable.name).or_insert_with(fresh)
    }

    fn instruction(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction {
            guard,
            opcode,
            operands,
            line,
            weakened,
        } = instruction;
        let guard = match guard {
            Some((name, wanted)) => Some((self.register(name)?, *wanted)),
            None => None,
        };
        let mut actions = match (opcode.trim_end_matches(".uni"), &operands[..]) {
            ("call", _) => return self.call(guard, operands, *line),
            ("ret", []) => vec![Action::Branch(self.returns[self.returns.len() - 1])],
            ("bra", [Operand::Name(target, 0)]) => vec![Action::Branch(self.label(target)?)],
            ("brx.idx", [Operand::Name(index, 0), Operand::Name(targets, 0)]) => {
                let Binding::Targets(targets) = self.look_up(targets)? else {
                    return Err(format!("`{targets}` is not a list of labels"));
                };
                let targets = targets
                    .iter()
                    .map(|target| self.label(target))
                    .collect::<Result<_>>()?;
                vec![Action::BranchIndexed(self.register(index)?, targets)]
            }
            (_, [Operand::Name(target, 0), Operand::Name(source, 0)])
                if opcode.starts_with("mov.") && CLOCKS.contains(&source.as_str()) =>
            {
                vec![Action::Clock(self.register(target)?)]
            }
            _ => decode::decode(
                opcode,
                operands
                    .iter()
                    .map(|o| self.argument(o))
                    .collect::<Result<_>>()?,
            )?,
        };
        if *weakened {
            let count = |_: &mut [_], _| _ = counters::add("weakened", 1);
            actions.push(Action::Compute(Box::new(count)));
        }
        self.kernel
            .steps
            .extend(actions.into_iter().map(|action| Step {
                guard,
                action,
                line: *line,
            }));
        Ok(())
    }

    fn call(
        &mut self,
        guard: Option<(Register, bool)>,
        operands: &[Operand],
        line: usize,
    ) -> Result<()> {
        let (results, rest) = match operands {
            [Operand::List(results), rest @ ..] => (&results[..], rest),
            _ => (&[][..], operands),
        };
        let (name, arguments) = match rest {
            [Operand::Name(name, 0)] => (name, &[][..]),
            [Operand::Name(name, 0), Operand::List(arguments)] => (name, &arguments[..]),
            _ => return Err("indirect calls are not supported".into()),
        };
        let Some(function) = self.module.functions.get(name) else {
            let action = Action::Trap(format!("called the external function `{name}`"));
            self.kernel.steps.push(Step {
                guard,
                action,
                line,
            });
            return Ok(());
        };
        let mut scope = Scope::new();
        for (formal, actual) in function
            .results
            .iter()
            .zip(results)
            .chain(function.parameters.iter().zip(arguments))
        {
            let Operand::Name(actual, 0) = actual else {
                return Err("an argument is not a variable".into());
            };
            scope.insert(formal.name.clone(), self.look_up(actual)?);
        }
        let after = self.new_label();
        if let Some((predicate, wanted)) = guard {
            self.kernel.steps.push(Step {
                guard: Some((predicate, !wanted)),
                action: Action::Branch(after),
                line,
            });
        }
        self.inline(function, scope)?;
        self.kernel.labels[after] = self.kernel.steps.len();
        Ok(())
    }

    fn argument(&mut self, operand: &Operand) -> Result<Argument> {
        Ok(match operand {
            Operand::Bits(bits) => Argument::Value(self.constant(*bits)),
            Operand::Not(name) => Argument::Not(self.register(name)?),
            Operand::Name(name, offset) => Argument::Value(match self.look_up(name)? {
                Binding::Address(address) => self.constant(address.wrapping_add(*offset)),
                Binding::Register(Some(register)) if *offset == 0 => register,
                _ => return Err(format!("`{name}` is not a value")),
            }),
            Operand::Address(inner) => match &**inner {
                Operand::Name(name, offset) => Argument::Address(self.register(name)?, *offset),
                other => Argument::Address(self.argument(other)?.value()?, 0),
            },
            Operand::List(items) => Argument::List(
                items
                    .iter()
                    .map(|item| self.argument(item)?.value())
                    .collect::<Result<_>>()?,
            ),
        })
    }

    fn look_up(&mut self, name: &str) -> Result<Binding> {
        if let Some(binding) = self
            .scopes
            .iter_mut()
            .rev()
            .find_map(|scope| scope.get_mut(name))
        {
            if let Binding::Register(number @ None) = binding {
                *number = Some(self.kernel.new_register());
            }
            return Ok(binding.clone());
        }
        let binding = if let Some(offset) = self.module.offsets.get(name) {
            Binding::Address(STATICS + *offset as u64)
        } else if let Some(variable) = self
            .module
            .shared
            .iter()
            .find(|variable| variable.name == name)
        {
            Binding::Address(self.shared_address(variable))
        } else if let Some(special) = special(name) {
            let register = self.kernel.new_register();
            self.kernel.specials.push((register, special));
            Binding::Register(Some(register))
        } else {
            Binding::Register(Some(match name {
                "_" => self.kernel.new_register(),
                "WARP_SZ" => self.constant(WARP as u64),
                _ => return Err(format!("`{name}` is not declared")),
            }))
        };
        self.scopes[0].insert(name.into(), binding.clone());
        Ok(binding)
    }

    fn register(&mut self, name: &str) -> Result<Register> {
        self.argument(&Operand::Name(name.into(), 0))?.value()
    }

    fn constant(&mut self, bits: u64) -> Register {
        *self.constants.entry(bits).or_insert_with(|| {
            let register = self.kernel.new_register();
            self.kernel.constants.push((register, bits));
            register
        })
    }

    fn label(&mut self, name: &str) -> Result<Label> {
        match self.look_up(name)? {
            Binding::Label(label) => Ok(label),
            _ => Err(format!("`{name}` is not a label")),
        }
    }

    fn new_label(&mut self) -> Label {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }
}

impl Kernel {
    fn new_register(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }
}
