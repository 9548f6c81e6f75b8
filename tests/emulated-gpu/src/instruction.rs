//! What each opcode of PTX means. One that is not known is an error, when its kernel is loaded.

use crate::Result;
use crate::arithmetic::{self, Function, Type};
use crate::matrix::MatrixOperation;
use crate::memory::Space;

pub(crate) struct Operand {
    /// Several for a vector.
    pub registers: Vec<usize>,
    /// Of an address.
    pub offset: u64,
}

pub(crate) struct Instruction {
    /// A predicate, and the value that it must have.
    pub guard: Option<(usize, bool)>,
    pub operation: Operation,
    pub operands: Vec<Operand>,
}

pub(crate) enum Operation {
    /// Of each lane's own values in these registers.
    Compute(Function, [usize; 4]),
    /// Splits a value of this many bits among a vector's registers.
    Unpack(usize),
    Load(Option<Space>, Type),
    Store(Option<Space>, Type),
    Branch,
    Exit,
    Trap,
    ActiveMask,
    /// The rest wait for the other lanes of the warp.
    Barrier,
    WarpBarrier,
    Shuffle(Shuffle),
    Vote(fn(u32, u32) -> u32),
    Matrix(MatrixOperation),
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

/// An opcode's words, such as `ld`, `global` and `f32`.
pub(crate) struct Opcode<'a>(pub Vec<&'a str>);

impl Opcode<'_> {
    pub(crate) fn has(&self, word: &str) -> bool {
        self.0.contains(&word)
    }

    pub(crate) fn types(&self) -> Vec<Type> {
        self.0.iter().filter_map(|word| Type::named(word)).collect()
    }

    pub(crate) fn space(&self) -> Option<Space> {
        self.0.iter().find_map(|&word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" => Some(Space::Param),
            _ => None,
        })
    }
}

impl Instruction {
    pub(crate) fn new(opcode: &str, guard: Option<(usize, bool)>, operands: Vec<Operand>) -> Result<Self> {
        let opcode = Opcode(opcode.split('.').collect());
        let operation = Operation::new(&opcode, &operands).ok_or("this instruction is not supported")?;
        Ok(Self { guard, operation, operands })
    }
}

impl Operation {
    fn new(opcode: &Opcode<'_>, operands: &[Operand]) -> Option<Self> {
        let kind = opcode.types().first().copied();
        Some(match opcode.0[..] {
            ["ld", ..] => Self::Load(opcode.space(), kind?),
            ["st", ..] => Self::Store(opcode.space(), kind?),
            ["mov", _] if operands[0].registers.len() > 1 => Self::Unpack(kind?.bits()),
            ["bra", ..] => Self::Branch,
            ["ret" | "exit"] => Self::Exit,
            ["trap"] => Self::Trap,
            ["activemask", _] => Self::ActiveMask,
            ["bar" | "barrier", "sync", ..] => Self::Barrier,
            ["bar", "warp", "sync"] => Self::WarpBarrier,
            ["shfl", "sync", "up", _] => Self::Shuffle(Shuffle::Up),
            ["shfl", "sync", "down", _] => Self::Shuffle(Shuffle::Down),
            ["shfl", "sync", "bfly", _] => Self::Shuffle(Shuffle::Butterfly),
            ["shfl", "sync", "idx", _] => Self::Shuffle(Shuffle::Index),
            ["vote", "sync", "any", _] => Self::Vote(|ayes, _| u32::from(ayes != 0)),
            ["vote", "sync", "all", _] => Self::Vote(|ayes, voters| u32::from(ayes == voters)),
            ["vote", "sync", "ballot", _] => Self::Vote(|ayes, _| ayes),
            ["ldmatrix" | "mma" | "wmma", ..] => Self::Matrix(MatrixOperation::new(opcode)?),
            _ if operands.first()?.registers.len() > 1 => return None,
            _ => {
                let sources = Vec::from_iter(operands[1..].iter().flat_map(|own| own.registers.iter().copied()));
                let padded = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(0));
                Self::Compute(arithmetic::function(opcode, sources.len())?, padded)
            }
        })
    }
}
