//! Reads the one kernel of a PTX module.

use std::collections::HashMap;
use std::ops::Range;

use crate::Result;
use crate::instruction::{Instruction, Operand};

pub(crate) struct Kernel {
    pub name: String,
    /// Where each is in the space of parameters.
    pub parameters: Vec<Range<usize>>,
    pub local_bytes: usize,
    pub code: Vec<Instruction>,
    /// Every operand is a register, so constants and `%tid.x` are too.
    pub registers: Vec<Register>,
}

pub(crate) enum Register {
    Named(String),
    Constant(u64),
}

#[derive(Default)]
struct Names {
    /// The addresses of variables, and the places of labels in the code.
    symbols: HashMap<String, u64>,
    numbers: HashMap<String, usize>,
    registers: Vec<Register>,
}

impl Names {
    fn register(&mut self, text: &str) -> usize {
        *self.numbers.entry(text.to_owned()).or_insert_with(|| {
            let constant = self.symbols.get(text).copied().or_else(|| number(text));
            self.registers.push(constant.map_or_else(|| Register::Named(text.to_owned()), Register::Constant));
            self.registers.len() - 1
        })
    }

    /// `%r1`, `{%r1, %r2}`, `%r1|%p1` or `[%rd1+16]`.
    fn operand(&mut self, text: &str) -> Result<Operand> {
        if text.starts_with('!') {
            return Err("a negated operand is not supported".to_owned());
        }
        let inside = text.trim_matches(['[', ']', '{', '}', ' ']);
        let (names, offset) = inside.split_once('+').unwrap_or((inside, "0"));
        Ok(Operand {
            registers: names.split([',', '|']).map(|name| self.register(name.trim())).collect(),
            offset: number(offset.trim()).ok_or("an offset is not a number")?,
        })
    }

    fn instruction(&mut self, statement: &str) -> Result<Instruction> {
        let (guard, rest) = match statement.strip_prefix('@').and_then(|rest| rest.split_once(' ')) {
            Some((guard, rest)) => {
                (Some((self.register(guard.trim_start_matches('!')), !guard.starts_with('!'))), rest)
            }
            None => (None, statement),
        };
        let (opcode, rest) = rest.trim().split_once(' ').unwrap_or((rest.trim(), ""));
        let mut depth = 0;
        let operands = rest.split(|letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            letter == ',' && depth == 0
        });
        let operands = operands.map(str::trim).filter(|text| !text.is_empty()).map(|text| self.operand(text));
        Instruction::new(opcode, guard, operands.collect::<Result<_>>()?)
    }

    /// Puts a variable such as `.local .align 8 .b8 name[32]` after `start`.
    fn declare(&mut self, declaration: &str, start: usize) -> Result<Range<usize>> {
        let words = Vec::from_iter(declaration.split_whitespace());
        let bits = words.iter().find_map(|word| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok());
        let (element, last) = bits.map(|bits| bits / 8).zip(words.last()).ok_or("a variable has no type")?;
        let (name, count) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
        let start = start.next_multiple_of(16);
        self.symbols.insert(name.to_owned(), start as u64);
        Ok(start..start + element * count.parse().unwrap_or(0))
    }
}

fn number(text: &str) -> Option<u64> {
    match text.trim_end_matches('U').split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.trim_end_matches('U').parse::<i128>().ok().map(|value| value as u64),
    }
}

impl Kernel {
    pub(crate) fn parse(ptx: &str) -> Result<Self> {
        let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or(line).trim());
        let lines = lines.take_while(|line| !line.starts_with(".file") && !line.starts_with(".section"));
        let text = Vec::from_iter(lines.filter(|line| line.split_whitespace().next() != Some(".loc")));
        let text = text.join(" ").replace('\t', " ");
        let (before, entry) = text.split_once(".entry ").ok_or("there is no kernel")?;
        let (name, entry) = entry.split_once('(').ok_or("the kernel has no parameters")?;
        let (declarations, entry) = entry.split_once(')').ok_or("the kernel has no parameters")?;
        let (_, body) = entry.split_once('{').ok_or("the kernel has no body")?;

        let mut names = Names::default();
        let mut parameters = Vec::<Range<usize>>::new();
        for declaration in before.split(';').filter(|statement| statement.contains(".extern .shared")) {
            names.declare(declaration, 0)?;
        }
        for declaration in declarations.split(',') {
            parameters.push(names.declare(declaration, parameters.last().map_or(0, |last| last.end))?);
        }
        let mut statements = Vec::new();
        let mut local_bytes = 0;
        for mut statement in body.split(';') {
            // Braces only scope the names of inline assembly, which never overlap.
            loop {
                statement = statement.trim_start_matches(['{', '}', ' ']);
                let Some((label, rest)) = statement.split_once(':').filter(|_| statement.starts_with('$')) else {
                    break;
                };
                names.symbols.insert(label.to_owned(), statements.len() as u64);
                statement = rest;
            }
            match statement.split(' ').next() {
                Some(".local") => local_bytes = names.declare(statement, local_bytes)?.end,
                Some("" | ".reg" | ".pragma") => {}
                _ => statements.push(statement),
            }
        }
        let read = |statement| names.instruction(statement).map_err(|cause| format!("{name}: `{statement}`: {cause}"));
        let code = statements.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Self { name: name.trim().to_owned(), parameters, local_bytes, code, registers: names.registers })
    }
}
