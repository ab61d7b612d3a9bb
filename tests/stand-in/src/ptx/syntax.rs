//! The syntax of PTX, and its parser.

use std::collections::HashMap;
use std::sync::Arc;

use super::buffer::Buffer;
use super::lexer::{Result, Tokens};
use super::number::Type;

#[derive(Default)]
pub struct Module {
    pub version: (u32, u32),
    pub(super) functions: HashMap<String, Function>,
    pub(super) shared: Vec<Variable>,
    /// The `.global` and `.const` variables: where each starts, and the bytes of all.
    pub(super) offsets: HashMap<String, usize>,
    pub(super) statics: Arc<Buffer>,
}

pub struct Function {
    pub is_entry: bool,
    pub results: Vec<Variable>,
    pub parameters: Vec<Variable>,
    pub max_threads: Option<u32>,
    pub body: Vec<Statement>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub space: String,
    pub align: usize,
    /// Zero for an array whose size is given at launch.
    pub size: usize,
    /// `%r<3>` declares `%r0`, `%r1` and `%r2`.
    pub numbered: Option<u64>,
    initial: Vec<u8>,
}

pub enum Statement {
    Scope(Vec<Statement>),
    Declare(Variable),
    Label(String),
    /// A name for a list of labels.
    Targets(String, Vec<String>),
    Instruction(Instruction),
}

pub struct Instruction {
    pub guard: Option<(String, bool)>,
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub line: usize,
    /// Whether a mutation has changed it.
    pub weakened: bool,
}

pub enum Operand {
    /// A register, variable or label, plus an offset.
    Name(String, u64),
    Not(String),
    Bits(u64),
    /// `[base+offset]`
    Address(Box<Operand>),
    /// `{a, b}`, `(a, b)` or `a|b`
    List(Vec<Operand>),
}

impl Module {
    pub fn parse(text: &str) -> Result<Self> {
        let mut tokens = Tokens::new(text);
        module(&mut tokens).map_err(|reason| format!("line {}: {reason}", tokens.line()))
    }
}

fn module(tokens: &mut Tokens) -> Result<Module> {
    tokens.expect(".version")?;
    let version = tokens
        .next()?
        .split_once('.')
        .and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
    let mut module = Module {
        version: version.ok_or("a malformed version")?,
        ..Module::default()
    };
    let mut statics = Vec::new();
    loop {
        match tokens.peek() {
            "" => {
                module.statics = Arc::new(Buffer::holding(&statics));
                return Ok(module);
            }
            ".visible" | ".weak" | ".extern" | ".common" => drop(tokens.next()),
            ".pragma" => tokens.skip_through(";")?,
            ".section" => tokens.skip_through("}")?,
            ".entry" | ".func" => module.functions.extend(function(tokens)?),
            ".shared" => module.shared.extend(declaration(tokens)?),
            ".global" | ".const" => {
                for variable in declaration(tokens)? {
                    let offset = statics.len().next_multiple_of(variable.align);
                    statics.resize(offset, 0);
                    statics.extend(variable.initial);
                    statics.resize(offset + variable.size, 0);
                    module.offsets.insert(variable.name, offset);
                }
            }
            other => return Err(format!("unexpected `{other}`")),
        }
    }
}

/// A definition; `None` for a declaration.
fn function(tokens: &mut Tokens) -> Result<Option<(String, Function)>> {
    let is_entry = tokens.next()? == ".entry";
    let signature = |tokens: &mut Tokens| match tokens.eat("(") {
        true => tokens.list(")", |tokens| {
            attributes(tokens).and_then(|element| declarator(tokens, &element))
        }),
        false => Ok(Vec::new()),
    };
    let results = signature(tokens)?;
    let name = tokens.next()?;
    let parameters = signature(tokens)?;
    let mut max_threads = None;
    loop {
        match tokens.next()? {
            ";" => return Ok(None),
            "{" => break,
            ".pragma" => tokens.skip_through(";")?,
            ".maxntid" | ".reqntid" => {
                let mut threads = tokens.integer()?;
                while tokens.eat(",") {
                    threads *= tokens.integer()?;
                }
                max_threads = Some(threads as u32);
            }
            _ => {} // hints to the assembler
        }
    }
    Ok(Some((
        name.into(),
        Function {
            is_entry,
            results,
            parameters,
            max_threads,
            body: scope(tokens)?,
        },
    )))
}

/// The directives before a name, as a nameless variable of one element.
fn attributes(tokens: &mut Tokens) -> Result<Variable> {
    let space = tokens.next()?.into();
    let mut size = 1;
    let mut align = None;
    let mut is_pointer = false;
    while let Some(directive) = tokens.peek().strip_prefix('.') {
        tokens.next()?;
        match directive {
            // After `.ptr`, the space and the alignment are those of the target.
            "ptr" | "global" | "const" | "shared" | "local" => is_pointer = true,
            "align" if is_pointer => drop(tokens.integer()?),
            "align" => align = Some(tokens.integer()?.max(1) as usize),
            _ => {
                size = Type::named(directive)
                    .ok_or(format!("unknown type `{directive}`"))?
                    .bytes()
            }
        }
    }
    Ok(Variable {
        name: String::new(),
        space,
        align: align.unwrap_or(size),
        size,
        numbered: None,
        initial: Vec::new(),
    })
}

fn declarator(tokens: &mut Tokens, element: &Variable) -> Result<Variable> {
    let mut variable = Variable {
        name: tokens.next()?.into(),
        ..element.clone()
    };
    if tokens.eat("<") {
        variable.numbered = Some(tokens.integer()?);
        tokens.expect(">")?;
    }
    while tokens.eat("[") {
        variable.size *= tokens.list("]", Tokens::integer)?.pop().unwrap_or(0) as usize;
    }
    if tokens.eat("=") {
        let values = if tokens.eat("{") {
            tokens.list("}", Tokens::integer)?
        } else {
            vec![tokens.integer()?]
        };
        variable.initial = values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(element.size))
            .collect();
        variable.size = variable.size.max(variable.initial.len());
    }
    Ok(variable)
}

fn declaration(tokens: &mut Tokens) -> Result<Vec<Variable>> {
    let element = attributes(tokens)?;
    tokens.list(";", |tokens| declarator(tokens, &element))
}

/// The statements up to the closing brace.
fn scope(tokens: &mut Tokens) -> Result<Vec<Statement>> {
    let mut body = Vec::new();
    while !tokens.eat("}") {
        match tokens.peek() {
            ".reg" | ".local" | ".shared" | ".param" => {
                body.extend(declaration(tokens)?.into_iter().map(Statement::Declare));
            }
            ".pragma" | ";" => tokens.skip_through(";")?,
            _ => body.push(statement(tokens)?),
        }
    }
    Ok(body)
}

fn statement(tokens: &mut Tokens) -> Result<Statement> {
    if tokens.eat("{") {
        return scope(tokens).map(Statement::Scope);
    }
    let line = tokens.line();
    let mut guard = None;
    if tokens.eat("@") {
        let wanted = !tokens.eat("!");
        guard = Some((tokens.next()?.into(), wanted));
    }
    let word = tokens.next()?.into();
    Ok(if !tokens.eat(":") {
        Statement::Instruction(Instruction {
            guard,
            opcode: word,
            operands: tokens.list(";", operand)?,
            line,
            weakened: false,
        })
    } else if tokens.eat(".branchtargets") {
        Statement::Targets(
            word,
            tokens.list(";", |tokens| tokens.next().map(String::from))?,
        )
    } else {
        Statement::Label(word)
    })
}

fn operand(tokens: &mut Tokens) -> Result<Operand> {
    if tokens
        .peek()
        .starts_with(|c: char| c == '-' || c.is_ascii_digit())
    {
        return tokens.integer().map(Operand::Bits);
    }
    Ok(match tokens.next()? {
        "{" => Operand::List(tokens.list("}", operand)?),
        "(" => Operand::List(tokens.list(")", operand)?),
        "[" => Operand::Address(Box::new(
            tokens.list("]", operand)?.pop().ok_or("an empty address")?,
        )),
        "!" => Operand::Not(tokens.next()?.into()),
        name if tokens.eat("|") => {
            Operand::List(vec![Operand::Name(name.into(), 0), operand(tokens)?])
        }
        name if tokens.eat("+") || tokens.peek() == "-" => {
            Operand::Name(name.into(), tokens.integer()?)
        }
        name => Operand::Name(name.into(), 0),
    })
}
