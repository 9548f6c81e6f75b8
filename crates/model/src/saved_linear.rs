//! Reads a linear layer's rows, in whichever layout its publisher or transformers saved it.

use std::ops::Range;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use rollbook_kernels::internal::{BLOCK, Code, Quantised};

use crate::config::Config;
use crate::families::Family;
use crate::linears::{LinearShape, Role};
use crate::shards::Shards;
use crate::tensors::Saved;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    /// `[outputs, inputs]`.
    Plain,
    /// `[experts, outputs, inputs]`.
    Stacked,
    /// `[experts, inputs, outputs]`.
    Transposed,
    /// `[experts, outputs, blocks]` of scales, and as many runs of codes.
    Mxfp4,
    /// A tensor for each expert's gate, up and down.
    Split,
}

/// A linear layer in the files.
pub(crate) struct SavedLinear<'a> {
    shards: &'a Shards<'a>,
    pub shape: &'a LinearShape,
    pub storage: Storage,
    /// The whole name that transformers has for it.
    module: String,
    /// The name of its tensor, or the start of the names of several.
    name: String,
}

/// A tensor, and the rows of some matrices that it holds.
pub(crate) struct Part {
    pub name: String,
    pub experts: Range<usize>,
    pub rows: Range<usize>,
}

impl<'a> SavedLinear<'a> {
    pub(crate) fn find(shards: &'a Shards<'a>, config: &Config, layer: usize, shape: &'a LinearShape) -> Self {
        let in_layer = |name: &str| shards.in_trunk(&format!("layers.{layer}.{name}"));
        let module = in_layer(&shape.name);
        let in_granite_3 = match shape.role {
            Role::Router => Some(in_layer("block_sparse_moe.router.layer.weight")),
            Role::ExpertsGateAndUp => Some(in_layer("block_sparse_moe.input_linear.weight")),
            Role::ExpertsDown => Some(in_layer("block_sparse_moe.output_linear.weight")),
            _ => None,
        };
        let in_granite_3 = in_granite_3.filter(|name| shards.has(name));
        let (storage, name) = if !shape.is_of_experts() {
            (Storage::Plain, in_granite_3.unwrap_or(format!("{module}.weight")))
        } else if shards.has(&format!("{module}_blocks")) {
            (Storage::Mxfp4, module.clone())
        } else if shards.has(&in_layer("mlp.experts.0.down_proj.weight")) {
            (Storage::Split, in_layer("mlp.experts"))
        } else if config.family == Family::GptOss {
            (Storage::Transposed, module.clone())
        } else {
            (Storage::Stacked, in_granite_3.unwrap_or(module.clone()))
        };
        Self { shards, shape, storage, module, name }
    }

    /// The tensors that hold one expert's matrix. In MXFP4, the name lacks `_blocks` and `_scales`.
    pub(crate) fn parts(&self, expert: usize) -> Vec<Part> {
        let LinearShape { role, outputs, matrices, .. } = *self.shape;
        let own = |name, rows| Part {
            name: format!("{}.{expert}.{name}.weight", self.name),
            experts: expert..expert + 1,
            rows,
        };
        match (self.storage, role) {
            (Storage::Split, Role::ExpertsDown) => vec![own("down_proj", 0..outputs)],
            (Storage::Split, _) => vec![own("gate_proj", 0..outputs / 2), own("up_proj", outputs / 2..outputs)],
            _ => vec![Part { name: self.name.clone(), experts: 0..matrices, rows: 0..outputs }],
        }
    }

    pub(crate) fn matrix(&self, expert: usize) -> Result<SavedMatrix> {
        let LinearShape { outputs, inputs, matrices, .. } = *self.shape;
        let first_row = expert * outputs;
        Ok(match self.storage {
            Storage::Plain | Storage::Split => {
                let parts = self.parts(expert);
                let tensors = parts.iter().map(|part| self.shards.floats(&part.name, &[part.rows.len(), inputs]));
                SavedMatrix::Rows {
                    tensors: tensors.collect::<Result<_>>()?,
                    rows_in_each: parts[0].rows.len(),
                    first_row: 0,
                }
            }
            Storage::Stacked => {
                let tensors = vec![self.shards.floats(&self.name, &[matrices, outputs, inputs])?];
                SavedMatrix::Rows { tensors, rows_in_each: outputs, first_row }
            }
            Storage::Transposed => {
                let tensor = self.shards.floats(&self.name, &[matrices, inputs, outputs])?;
                SavedMatrix::Columns { tensor, start: first_row * inputs, outputs }
            }
            Storage::Mxfp4 => {
                ensure!(
                    inputs.is_multiple_of(BLOCK),
                    "`{}` cannot be in MXFP4, since it has {inputs} inputs",
                    self.name
                );
                let blocks = inputs / BLOCK;
                let codes_shape = [matrices, outputs, blocks, Code::Mxfp4.block_bytes()];
                SavedMatrix::Mxfp4(Mxfp4 {
                    codes: self.shards.bytes(&format!("{}_blocks", self.name), &codes_shape)?,
                    exponents: self.shards.bytes(&format!("{}_scales", self.name), &[matrices, outputs, blocks])?,
                    first_row,
                })
            }
        })
    }

    /// The biases of all its matrices, one after another.
    pub(crate) fn biases(&self) -> Result<Vec<f32>> {
        let LinearShape { outputs, matrices, has_bias, .. } = *self.shape;
        Ok(match (has_bias, self.shape.is_of_experts()) {
            (false, _) => Vec::new(),
            (true, false) => self.shards.floats(&format!("{}.bias", self.module), &[outputs])?.values(),
            (true, true) => self.shards.floats(&format!("{}_bias", self.module), &[matrices, outputs])?.values(),
        })
    }
}

/// One matrix `[outputs, inputs]`, mapped into memory.
pub(crate) enum SavedMatrix {
    Rows { tensors: Vec<Saved<Mmap>>, rows_in_each: usize, first_row: usize },
    Columns { tensor: Saved<Mmap>, start: usize, outputs: usize },
    Mxfp4(Mxfp4),
}

pub(crate) struct Mxfp4 {
    codes: Mmap,
    exponents: Mmap,
    first_row: usize,
}

impl Mxfp4 {
    fn read_row(&self, row: usize, codes: &mut [u8], scales: &mut [u16]) {
        let row = self.first_row + row;
        codes.copy_from_slice(&self.codes[row * codes.len()..][..codes.len()]);
        let exponents = &self.exponents[row * scales.len()..];
        // It is biased as that of a bf16 is.
        scales.iter_mut().zip(exponents).for_each(|(scale, &exponent)| *scale = u16::from(exponent) << 7);
    }
}

/// Writes the weights of an output, given its number.
type ReadRow<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// The weights of a product, as the model is to use them.
pub(crate) enum ProductWeights<'a> {
    Exact(Box<ReadRow<'a>>),
    Quantised(Quantised),
}

impl<'a> ProductWeights<'a> {
    /// `locate` gives the matrix and the row of each output. They are rounded to `bits`, unless they are in MXFP4 already.
    pub(crate) fn new(
        shape: [usize; 2],
        bits: Option<usize>,
        locate: impl Fn(usize) -> (&'a SavedMatrix, usize) + Sync + 'a,
    ) -> Self {
        if let (SavedMatrix::Mxfp4(packed), _) = locate(0) {
            let fill = |output, codes: &mut [u8], scales: &mut [u16]| packed.read_row(locate(output).1, codes, scales);
            return Self::Quantised(Quantised::from_rows(shape, Code::Mxfp4, fill));
        }
        let read = move |output, values: &mut [f32]| match locate(output) {
            (SavedMatrix::Rows { tensors, rows_in_each, first_row }, row) => {
                tensors[row / rows_in_each].widen((first_row + row % rows_in_each) * values.len(), values);
            }
            (SavedMatrix::Columns { tensor, start, outputs }, row) => {
                let places = (start + row..).step_by(*outputs);
                values.chunks_mut(1).zip(places).for_each(|(value, place)| tensor.widen(place, value));
            }
            (SavedMatrix::Mxfp4(_), _) => unreachable!("an expert's product is of one matrix"),
        };
        match bits {
            Some(bits) => Self::Quantised(Quantised::round(shape, bits, &read)),
            None => Self::Exact(Box::new(read)),
        }
    }

    pub(crate) fn read(&self, row: usize, values: &mut [f32]) {
        match self {
            Self::Exact(read) => read(row, values),
            Self::Quantised(matrix) => matrix.widen_row(row, values),
        }
    }
}
