//! The tensor cores' instructions, with the layouts of NVIDIA's PTX manual.

use crate::arithmetic::Type;
use crate::instruction::{Opcode, Operand};
use crate::memory::{Access, Space, Spaces};
use crate::settings::block_limit;
use crate::{Lanes, Result, WARP};

pub(crate) enum MatrixOperation {
    /// `ldmatrix`: matrices of 8 × 8 halves, whose rows' addresses come from successive lanes.
    LoadRows {
        is_transposed: bool,
    },
    /// `mma` on bf16, of 16 × 16 by 16 × 8.
    Multiply,
    /// `wmma`, whose layout is unspecified. Here the lanes hold a matrix row by row.
    Transfer {
        is_store: bool,
        shape: [usize; 2],
        is_row_major: bool,
        kind: Type,
        space: Option<Space>,
    },
    MultiplyOpaque {
        shape: [usize; 3],
        kind: Type,
    },
}

impl MatrixOperation {
    pub(crate) fn new(opcode: &Opcode<'_>) -> Option<Self> {
        let shape = opcode.0.iter().find_map(|word| {
            let sizes = word.strip_prefix('m')?.split(['n', 'k']).map(|size| size.parse().ok());
            <[usize; 3]>::try_from(sizes.collect::<Option<Vec<_>>>()?).ok()
        });
        Some(match opcode.0[..] {
            ["ldmatrix", "sync", "aligned", "m8n8", .., "b16"] => Self::LoadRows { is_transposed: opcode.has("trans") },
            ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"] => Self::Multiply,
            ["wmma", "mma", .., "f32", "bf16" | "tf32", _, "f32"] => {
                Self::MultiplyOpaque { shape: shape?, kind: opcode.types()[1] }
            }
            ["wmma", direction @ ("load" | "store"), role, ..] => {
                let [m, n, k] = shape?;
                Self::Transfer {
                    is_store: direction == "store",
                    shape: match role {
                        "a" => [m, k],
                        "b" => [k, n],
                        _ => [m, n],
                    },
                    is_row_major: opcode.has("row"),
                    kind: *opcode.types().first()?,
                    space: opcode.space(),
                }
            }
            _ => return None,
        })
    }

    pub(crate) fn execute(&self, operands: &[Operand], registers: &mut [Lanes], spaces: &mut Spaces) -> Result<()> {
        // Where launches are only counted, nothing matters but global memory.
        let may_be_global = matches!(self, Self::Transfer { space: None | Some(Space::Global), .. });
        match *self {
            _ if block_limit().is_some() && !may_be_global => {}
            Self::LoadRows { is_transposed } => return load_rows(is_transposed, operands, registers, spaces),
            Self::Multiply => multiply(operands, registers),
            Self::MultiplyOpaque { shape, kind } => multiply_opaque(shape, kind, operands, registers),
            Self::Transfer { is_store, shape: [rows, columns], is_row_major, kind, space } => {
                let pointer = &operands[usize::from(!is_store)];
                let fragment = &operands[usize::from(is_store)];
                let start = registers[pointer.registers[0]][0].wrapping_add(pointer.offset);
                let stride = registers[operands.get(2).ok_or("no stride")?.registers[0]][0] as u32 as usize;
                let bytes = kind.bits() / 8;
                for element in 0..rows * columns {
                    let row = element / columns;
                    let column = element % columns;
                    let index = if is_row_major { row * stride + column } else { column * stride + row };
                    let address = start + (index * bytes) as u64;
                    let held = spaces.at(Access { space, address, bytes, thread: 0, is_store })?;
                    let (register, lane, byte) = opaque_place(fragment, element, bytes);
                    let mut word = registers[register][lane].to_le_bytes();
                    if is_store {
                        held.copy_from_slice(&word[byte..][..bytes]);
                    } else {
                        word[byte..][..bytes].copy_from_slice(held);
                        registers[register][lane] = u64::from_le_bytes(word);
                    }
                }
            }
        }
        Ok(())
    }
}

fn load_rows(is_transposed: bool, operands: &[Operand], registers: &mut [Lanes], spaces: &mut Spaces) -> Result<()> {
    let addresses = registers[operands[1].registers[0]].map(|base| base.wrapping_add(operands[1].offset));
    for (&register, addresses) in operands[0].registers.iter().zip(addresses.chunks(8)) {
        let mut matrix = [[0; 8]; 8];
        for (row, &address) in matrix.iter_mut().zip(addresses) {
            let held =
                spaces.at(Access { space: Some(Space::Shared), address, bytes: 16, thread: 0, is_store: false })?;
            *row = std::array::from_fn(|column| u16::from_le_bytes([held[2 * column], held[2 * column + 1]]));
        }
        let at = |row: usize, column: usize| {
            u64::from(if is_transposed { matrix[column][row] } else { matrix[row][column] })
        };
        registers[register] =
            std::array::from_fn(|lane| at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16);
    }
    Ok(())
}

#[allow(clippy::needless_range_loop, reason = "a lane indexes every register")]
fn multiply(operands: &[Operand], registers: &mut [Lanes]) {
    let mut a = [[0.0; 16]; 16];
    let mut b = [[0.0; 8]; 16];
    let mut sums = [[0.0; 8]; 16];
    let pair = |word: u64| [Type::Bf16.float(word), Type::Bf16.float(word >> 16)];
    for lane in 0..WARP {
        let group = lane / 4;
        let first = lane % 4 * 2;
        for (index, &register) in operands[1].registers.iter().enumerate() {
            a[group + index % 2 * 8][first + index / 2 * 8..][..2].copy_from_slice(&pair(registers[register][lane]));
        }
        for (index, &register) in operands[2].registers.iter().enumerate() {
            [b[first + index * 8][group], b[first + index * 8 + 1][group]] = pair(registers[register][lane]);
        }
        for (index, &register) in operands[3].registers.iter().enumerate() {
            sums[group + index / 2 * 8][first + index % 2] = Type::F32.float(registers[register][lane]);
        }
    }
    for (sums, a) in sums.iter_mut().zip(a) {
        for (a, b) in a.into_iter().zip(b) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    for (index, &register) in operands[0].registers.iter().enumerate() {
        registers[register] =
            std::array::from_fn(|lane| Type::F32.encode(sums[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2]));
    }
}

/// The register, the lane and the byte that hold an element.
fn opaque_place(fragment: &Operand, element: usize, bytes: usize) -> (usize, usize, usize) {
    let word = element * bytes / 4;
    let count = fragment.registers.len();
    (fragment.registers[word % count], word / count, element * bytes % 4)
}

fn multiply_opaque([m, n, k]: [usize; 3], kind: Type, operands: &[Operand], registers: &mut [Lanes]) {
    let read = |operand: usize, count: usize, kind: Type| {
        let places = (0..count).map(|element| opaque_place(&operands[operand], element, kind.bits() / 8));
        Vec::from_iter(places.map(|(register, lane, byte)| kind.float(registers[register][lane] >> (8 * byte))))
    };
    let a = read(1, m * k, kind);
    let b = read(2, k * n, kind);
    let before = read(3, m * n, Type::F32);
    for (element, before) in before.into_iter().enumerate() {
        let sum: f32 = (0..k).map(|inner| a[element / n * k + inner] * b[inner * n + element % n]).sum();
        let (register, lane, _) = opaque_place(&operands[0], element, 4);
        registers[register][lane] = Type::F32.encode(before + sum);
    }
}
