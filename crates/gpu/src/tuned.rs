//! The model's operations, in this crate's kernels. They compute in bf16, whatever precision they are told.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::{DType, Transaction};
use burn_cuda::{Cuda, CudaDevice};
use rollbook_core::DeviceFailed;
use rollbook_kernels::Heads;
use rollbook_kernels::internal::{Activation, DeltaHeads, DeltaInputs, Quantised};
use rollbook_model::internal::{
    Delta, Distribution, Draw, Drawn, ReadRow, Scores, Shaping, draw_anywhere, plan_unpadded, read_rows,
};
use rollbook_model::{Kernels, Portable, Precision, PrefixTree, RequiresGrad};

use crate::attention::{self, padded_size};
use crate::buffer::{Buffer, Matrix, VECTOR};
use crate::delta::{self, DeltaKernels, States};
use crate::product::{self, Side};
use crate::quantised::Coded;
use crate::{gates, heads, logits, norms, rows};

/// CubeCL holds on to uploads until it is flushed, and counts their bytes in 32 bits.
const FLUSH_BYTES: usize = 2 << 20;

/// rollbook's own kernels for GPUs that have bf16.
#[derive(Clone)]
pub struct Tuned;

/// A larger head would not fit in a warp's registers, so it attends in burn's operations.
const MAX_HEAD_SIZE: usize = 128;

type Fallback = Portable<Cuda>;

impl Tuned {
    /// Whether these kernels can run a model that has such heads.
    pub fn can_attend(heads: Heads) -> bool {
        heads.size <= MAX_HEAD_SIZE || padded_size(heads.size) == heads.size
    }
}

/// Which keys each query attends to.
#[expect(clippy::large_enum_variant, reason = "a pass has one or two")]
pub enum Plan {
    Tiled(attention::Plan),
    ForLargeHeads(<Fallback as Kernels>::Plan),
}

/// A matrix `[outputs, inputs]`.
#[derive(Clone)]
pub struct Frozen {
    values: Values,
    shape: [usize; 2],
    /// Whether `values` has a row for each input.
    is_transposed: bool,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "it is small beside the weights")]
enum Values {
    Bf16(Buffer),
    Coded(Coded),
}

impl Frozen {
    fn in_bf16(&self) -> Buffer {
        match &self.values {
            Values::Bf16(values) => values.clone(),
            Values::Coded(coded) => coded.widened(),
        }
    }
}

/// One launch, for one or two terms whose matrices are transposed alike.
fn multiply(terms: &[(&Buffer, &Frozen)], onto: Option<&Buffer>, format: DType) -> Buffer {
    let matrices = Vec::from_iter(terms.iter().map(|(_, matrix)| matrix.in_bf16()));
    let sides = terms.iter().zip(&matrices).map(|((rows, matrix), values)| {
        [Side { values: rows, is_transposed: false }, Side { values, is_transposed: matrix.is_transposed }]
    });
    product::compute(&Vec::from_iter(sides), onto, [terms[0].0.rows(), terms[0].1.shape[0]], format)
}

fn with_exact_queries([queries, keys, values]: &[Matrix; 3]) -> [Matrix; 3] {
    [queries.clone().cast(DType::F32), keys.clone(), values.clone()]
}

fn buffers<const N: usize>(matrices: &[Matrix; N]) -> [Buffer; N] {
    matrices.each_ref().map(Buffer::from)
}

impl Kernels for Tuned {
    type Backend = Cuda;
    type Frozen = Frozen;
    type Operand = Buffer;
    type Plan = Plan;
    type States = States;

    const JOINS: bool = true;
    const LOGIT_ROWS: usize = 1024;
    const SAMPLER_ROWS: usize = 4096;

    fn attention_bytes(heads: Heads, rows: usize) -> usize {
        match heads.size <= MAX_HEAD_SIZE {
            true => size_of::<f32>() * rows * heads.kv * heads.group * heads.size,
            false => Fallback::attention_bytes(heads, rows),
        }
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
        Frozen { values: Values::Bf16(values), shape, is_transposed: false }
    }

    fn load_quantised(matrix: &Quantised, _: Precision, device: &CudaDevice) -> Frozen {
        Frozen { values: Values::Coded(Coded::upload(matrix, device)), shape: matrix.shape, is_transposed: false }
    }

    /// It waits once for them all.
    fn read(matrices: Vec<Matrix>) -> Result<Vec<Vec<f32>>> {
        if matrices.is_empty() {
            return Ok(Vec::new());
        }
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
        rows::gather(&matrix.in_bf16(), matrix.shape[1], rows).into()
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
        let alike = terms.chunk_by(|(_, one), (_, other)| one.is_transposed == other.is_transposed);
        let launches = alike.flat_map(|terms| terms.chunks(2));
        let sum = launches
            .fold(onto.as_ref().map(Buffer::from), |sum, terms| Some(multiply(terms, sum.as_ref(), DType::F32)));
        sum.expect("there is a term").into()
    }

    fn narrow_product(rows: &Buffer, matrix: &Frozen) -> Matrix {
        multiply(&[(rows, matrix)], None, DType::BF16).into()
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

    fn plan_attention(
        tree: &PrefixTree,
        nodes: Range<usize>,
        heads: Heads,
        window: Option<usize>,
        device: &CudaDevice,
    ) -> Plan {
        match heads.size <= MAX_HEAD_SIZE {
            true => Plan::Tiled(attention::Plan::new(tree, nodes, heads, window, device)),
            false => Plan::ForLargeHeads(plan_unpadded(tree, nodes, heads, window, device)),
        }
    }

    fn attend(plan: &Plan, inputs: &[Matrix; 3]) -> [Matrix; 2] {
        match plan {
            Plan::Tiled(plan) => plan.forward(&buffers(inputs)).map(Matrix::from),
            Plan::ForLargeHeads(plan) => Fallback::attend(plan, &with_exact_queries(inputs)),
        }
    }

    fn attend_backward(plan: &Plan, gradient: &Matrix, inputs: &[Matrix; 3], attended: &[Matrix; 2]) -> [Matrix; 3] {
        match plan {
            Plan::Tiled(plan) => {
                plan.backward(&gradient.into(), &buffers(inputs), &buffers(attended)).map(Matrix::from)
            }
            Plan::ForLargeHeads(plan) => {
                Fallback::attend_backward(plan, gradient, &with_exact_queries(inputs), attended)
            }
        }
    }

    fn add_sinks(attended: [Matrix; 2], sinks: &Matrix, heads: Heads) -> [Matrix; 2] {
        if heads.size > MAX_HEAD_SIZE {
            return Fallback::add_sinks(attended, sinks, heads);
        }
        let [output, log_totals] = buffers(&attended);
        let log_totals = gates::add_sinks(&output, &log_totals, &sinks.into(), heads.size);
        [output.into(), log_totals.into()]
    }

    fn activate(gate_and_up: &Matrix, weights: &[f32], activation: Activation, _: Precision) -> Buffer {
        gates::activate(&gate_and_up.into(), weights, activation)
    }

    fn activate_backward(
        gradient: &Matrix,
        gate_and_up: &Matrix,
        weights: &[f32],
        activation: Activation,
        _: Precision,
    ) -> (Buffer, Matrix) {
        let [d_gate_and_up, d_weights] =
            gates::activate_backward(&gradient.into(), &gate_and_up.into(), weights, activation);
        (d_gate_and_up, d_weights.into())
    }

    fn scan_bytes(heads: DeltaHeads, rows: usize) -> usize {
        delta::backward_bytes(heads, rows)
    }

    fn scan(delta: &Delta<'_, Self>, states: &mut States) -> Matrix {
        DeltaKernels::new(delta).forward(states).into()
    }

    fn scan_backward(delta: &Delta<'_, Self>, gradient: &Matrix) -> DeltaInputs<Matrix> {
        DeltaKernels::new(delta).backward(&gradient.into()).map(|rows| rows.clone().into())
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
