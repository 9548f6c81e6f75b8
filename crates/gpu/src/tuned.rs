//! The model's operations, in this crate's kernels. They compute in bf16, whatever precision they are told.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::{DType, Transaction};
use burn_cuda::{Cuda, CudaDevice};
use rollbook_core::DeviceFailed;
use rollbook_kernels::Heads;
use rollbook_model::internal::{Distribution, Draw, Drawn, ReadRow, Scores, Shaping, draw_anywhere, read_rows};
use rollbook_model::{Kernels, Precision, PrefixTree, RequiresGrad};

use crate::attention::Plan;
use crate::buffer::{Buffer, Matrix, VECTOR};
use crate::product::{self, Side};
use crate::{heads, logits, norms, rows};

/// CubeCL holds on to uploads until it is flushed, and counts their bytes in 32 bits.
const FLUSH_BYTES: usize = 4 << 20;

/// rollbook's own kernels for GPUs that have bf16.
#[derive(Clone)]
pub struct Tuned;

impl Tuned {
    /// A larger head would not fit in a warp's registers.
    pub const MAX_HEAD_SIZE: usize = 128;
}

/// A matrix `[outputs, inputs]` in bf16.
#[derive(Clone)]
pub struct Frozen {
    values: Buffer,
    shape: [usize; 2],
    /// Whether `values` has a row for each input.
    is_transposed: bool,
}

fn term<'a>(rows: &'a Buffer, matrix: &'a Frozen) -> [Side<'a>; 2] {
    [Side { values: rows, is_transposed: false }, Side { values: &matrix.values, is_transposed: matrix.is_transposed }]
}

fn buffers<const N: usize>(matrices: &[Matrix; N]) -> [Buffer; N] {
    matrices.each_ref().map(Buffer::from)
}

impl Kernels for Tuned {
    type Backend = Cuda;
    type Frozen = Frozen;
    type Operand = Buffer;
    type Plan = Plan;

    const JOINS: bool = true;
    const LOGIT_ROWS: usize = 1024;
    const SAMPLER_ROWS: usize = 4096;

    fn attention_bytes(heads: Heads, rows: usize) -> usize {
        size_of::<f32>() * rows * heads.kv * heads.group * heads.size
    }

    fn bucket(rows: usize) -> usize {
        rows
    }

    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U> {
        items.into_iter().map(compute).collect()
    }

    fn load(shape: [usize; 2], read: ReadRow<'_>, _: Precision, device: &CudaDevice) -> Frozen {
        let data = read_rows(shape, shape[1].next_multiple_of(VECTOR), read, Precision::Bf16);
        let is_large = data.bytes.len() >= FLUSH_BYTES;
        let values = Buffer::upload(data, device);
        if is_large {
            values.client().flush().expect("an upload failed");
        }
        Frozen { values, shape, is_transposed: false }
    }

    /// It waits once for them all.
    fn read(matrices: Vec<Matrix>) -> Result<Vec<Vec<f32>>> {
        let all = matrices.into_iter().fold(Transaction::default(), Transaction::register);
        let found = all.try_execute().map_err(|cause| DeviceFailed(cause.to_string()))?;
        found.into_iter().map(|data| Ok(data.convert::<f32>().to_vec()?)).collect()
    }

    fn transposed(matrix: &Frozen) -> Frozen {
        let [outputs, inputs] = matrix.shape;
        Frozen { values: matrix.values.clone(), shape: [inputs, outputs], is_transposed: !matrix.is_transposed }
    }

    fn select(matrix: &Frozen, rows: &[usize]) -> Matrix {
        assert!(!matrix.is_transposed, "rows are selected only from a matrix as it was loaded");
        rows::gather(&matrix.values, matrix.shape[1], rows).into()
    }

    fn gather(matrix: &Matrix, rows: &[usize]) -> Matrix {
        rows::gather(&matrix.into(), matrix.dims()[1], rows).into()
    }

    fn add_rows(table: Matrix, places: &[usize], rows: Matrix, weights: &[f32]) -> Matrix {
        let table = Buffer::from(&table);
        rows::add_weighted(&table, places, &Buffer::from(&rows), weights);
        table.into()
    }

    fn operand(rows: &Matrix, _: Precision) -> Buffer {
        let rows = Buffer::from(rows);
        if rows.format() == DType::BF16 {
            return rows;
        }
        let rounded = rows.blank(rows.shape(), DType::BF16);
        rows::write(&rounded, 0, &rows);
        rounded
    }

    fn product(onto: Option<Matrix>, terms: &[(&Buffer, &Frozen)]) -> Matrix {
        let shape = [terms[0].0.rows(), terms[0].1.shape[0]];
        let terms = Vec::from_iter(terms.iter().map(|(rows, matrix)| term(rows, matrix)));
        let alike = terms.chunk_by(|[_, one], [_, other]| one.is_transposed == other.is_transposed);
        let sum = alike.flat_map(|terms| terms.chunks(2)).fold(onto.as_ref().map(Buffer::from), |sum, terms| {
            Some(product::compute(terms, sum.as_ref(), shape, DType::F32))
        });
        sum.expect("there is a term").into()
    }

    fn narrow_product(rows: &Buffer, matrix: &Frozen) -> Matrix {
        product::compute(&[term(rows, matrix)], None, [rows.rows(), matrix.shape[0]], DType::BF16).into()
    }

    fn add_outer(onto: Option<Matrix>, narrow: &Matrix, wide: &Buffer) -> Matrix {
        let narrow = Self::operand(narrow, Precision::Bf16);
        let term = [&narrow, wide].map(|values| Side { values, is_transposed: true });
        let onto = onto.as_ref().map(Buffer::from);
        product::compute(&[term], onto.as_ref(), [narrow.width(), wide.width()], DType::F32).into()
    }

    fn normalise(input: &Matrix, weight: &Matrix, epsilon: f32) -> Matrix {
        norms::forward(&input.into(), &weight.into(), epsilon, DType::F32).into()
    }

    fn normalised_operand(input: &Matrix, weight: &Matrix, epsilon: f32, _: Precision) -> Buffer {
        norms::forward(&input.into(), &weight.into(), epsilon, DType::BF16)
    }

    fn normalise_backward(
        gradient: Matrix,
        input: &Matrix,
        weight: &Matrix,
        epsilon: f32,
        beside: Option<&Matrix>,
    ) -> Matrix {
        let beside = beside.map(Buffer::from);
        norms::backward(&Buffer::from(&gradient), &input.into(), &weight.into(), epsilon, beside.as_ref()).into()
    }

    fn shape_heads(projected: Vec<Matrix>, shaping: &Shaping<'_, Self>) -> ([Matrix; 3], Vec<Matrix>) {
        let shaped = heads::forward(&Buffer::from(&projected[0]), shaping);
        (shaped.map(Matrix::from), if shaping.norms.is_some() { projected } else { Vec::new() })
    }

    fn shape_heads_backward(gradients: [Matrix; 3], kept: &[Matrix], shaping: &Shaping<'_, Self>) -> Vec<Buffer> {
        vec![heads::backward(&buffers(&gradients), kept.first().map(Buffer::from).as_ref(), shaping)]
    }

    fn swiglu(gate_and_up: &[Matrix], _: Precision) -> Buffer {
        rows::swiglu(&Buffer::from(&gate_and_up[0]))
    }

    fn swiglu_input_gradients(gradient: &Matrix, gate_and_up: &[Matrix], _: Precision) -> Vec<Buffer> {
        vec![rows::swiglu_backward(&gradient.into(), &Buffer::from(&gate_and_up[0]))]
    }

    fn cache_precision(_: Precision) -> Precision {
        Precision::Bf16
    }

    fn write_rows(table: Matrix, start: usize, rows: Matrix) -> Matrix {
        let table = Buffer::from(&table);
        rows::write(&table, start, &Buffer::from(&rows));
        table.into()
    }

    fn plan_attention(tree: &PrefixTree, nodes: Range<usize>, heads: Heads, device: &CudaDevice) -> Plan {
        Plan::new(tree, nodes, heads, device)
    }

    fn attend(plan: &Plan, inputs: &[Matrix; 3]) -> [Matrix; 2] {
        plan.forward(&buffers(inputs)).map(Matrix::from)
    }

    fn attend_backward(plan: &Plan, gradient: &Matrix, inputs: &[Matrix; 3], attended: &[Matrix; 2]) -> [Matrix; 3] {
        plan.backward(&gradient.into(), &buffers(inputs), &buffers(attended)).map(Matrix::from)
    }

    fn score_rows(
        logits: Matrix,
        distributions: &[Distribution<'_>],
        requires_grad: RequiresGrad,
        _: Precision,
    ) -> Scores<Self> {
        logits::score(&Buffer::from(&logits), distributions, requires_grad)
    }

    fn draw(logits: Matrix, draws: &[Draw]) -> Vec<Result<Drawn>> {
        draw_anywhere::<Self>(logits, draws, |logits| logits::draw(&Buffer::from(&logits), draws).into())
    }
}
