//! Each tuned kernel against burn's own operations on the CPU, on branching trees and on sizes that fit no tile.

use burn::prelude::*;
use half::bf16;
use rollbook_core::{Rng, Sampling};
use rollbook_gpu::{Gpu, Tuned};
use rollbook_kernels::Heads;
use rollbook_kernels::internal::{Activation, DeltaHeads, DeltaInputs, Quantised, Stretch};
use rollbook_model::Precision::F32;
use rollbook_model::internal::{Delta, Distribution, Draw, Shaping};
use rollbook_model::{Cpu, Kernels, Matrix, Native, Portable, PrefixTree, RequiresGrad, to_floats};

type Reference = Portable<Cpu>;
type Rows = Tensor<Cpu, 2>;

/// Shares of the largest value: for sums in f32, for one rounding to bf16, and for attention's several.
const EXACT: f32 = 2e-5;
const ROUNDED: f32 = 4e-3;
const ATTENDED: f32 = 1e-2;

/// Values that bf16 holds exactly, so that both sides compute on the same numbers.
fn random(shape @ [rows, width]: [usize; 2], seed: u64) -> Rows {
    let mut rng = Rng::new(seed, "kernels");
    let values = (0..rows * width).map(|_| bf16::from_f64(4.0 * rng.uniform() - 2.0).to_f32());
    Tensor::from_data(TensorData::new(values.collect(), shape), &Default::default())
}

fn put<K: Kernels>(rows: &Rows) -> Matrix<K> {
    Tensor::<K::Backend, 1>::from_data(rows.clone().flatten::<1>(0, 1).into_data(), &Default::default())
        .reshape(rows.dims())
}

fn take<K: Kernels>(matrix: Matrix<K>) -> Rows {
    let shape = matrix.dims();
    Tensor::from_data(TensorData::new(K::read(vec![matrix]).unwrap().remove(0), shape), &Default::default())
}

/// Padding must be zero, and is cut off.
fn unpadded(rows: Rows, width: usize) -> Rows {
    let values = to_floats(rows.clone()).unwrap();
    assert!(values.chunks(rows.dims()[1]).all(|row| row[width..].iter().all(|&value| value == 0.0)));
    rows.narrow(1, 0, width)
}

fn frozen<K: Kernels>(rows: &Rows) -> K::Frozen {
    let shape @ [_, width] = rows.dims();
    let values = to_floats(rows.clone()).unwrap();
    K::load(shape, &|row, into| into.copy_from_slice(&values[row * width..][..width]), F32, &Default::default())
}

/// Where a set joins projections, they stand side by side.
fn projections<K: Kernels>(parts: &[Rows]) -> Vec<Matrix<K>> {
    if K::JOINS { vec![put::<K>(&Tensor::cat(parts.to_vec(), 1))] } else { parts.iter().map(put::<K>).collect() }
}

/// Runs `$work` with `$kernels` as each set. Operands are matrices in both, so they can be read.
macro_rules! assert_agree {
    ($tolerance:expr, |$kernels:ident| $work:expr) => {{
        let tuned = Gpu::open(0).unwrap().run(|| {
            type $kernels = Tuned;
            Ok($work)
        });
        type $kernels = Reference;
        assert_close(&tuned.unwrap(), &$work, $tolerance);
    }};
}

#[track_caller]
fn assert_close(tuned: &[Rows], reference: &[Rows], tolerance: f32) {
    for (index, (tuned, reference)) in tuned.iter().zip(reference).enumerate() {
        assert_eq!(tuned.dims(), reference.dims());
        let [found, wanted] = [tuned, reference].map(|rows| to_floats(rows.clone()).unwrap());
        let largest = wanted.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!(largest > 0.0, "result {index} is all zero");
        for (place, (found, wanted)) in found.iter().zip(wanted).enumerate() {
            let is_close = (found - wanted).abs() <= tolerance * largest;
            assert!(is_close, "result {index} of {:?} has {found} at {place}, and not {wanted}", tuned.dims());
        }
    }
}

fn operands<K: Kernels<Operand: Into<Matrix<K>>>>(parts: Vec<K::Operand>, width: usize) -> Rows {
    unpadded(Tensor::cat(parts.into_iter().map(|part| take::<K>(part.into())).collect(), 1), width)
}

#[test]
#[ignore = "needs a GPU"]
fn products_agree_in_both_directions_in_large_tiles_and_when_split() {
    for [rows, outputs, inputs] in
        [[1, 1, 1], [5, 3, 7], [70, 131, 150], [1100, 901, 37], [1100, 30, 900], [3, 70, 4200], [4200, 9, 20]]
    {
        let [x, d_y, low] = [(inputs, 0), (outputs, 1), (5, 2)].map(|(width, seed)| random([rows, width], seed));
        let [weight, a, b] =
            [([outputs, inputs], 3), ([5, inputs], 4), ([outputs, 5], 5)].map(|(shape, seed)| random(shape, seed));
        assert_agree!(EXACT, |K| {
            let [weight, a, b] = [&weight, &a, &b].map(frozen::<K>);
            let [left, d_left, low_left] = [&x, &d_y, &low].map(|rows| K::operand(&put::<K>(rows), F32));
            let once = K::add_outer(None, &put::<K>(&low), &d_left);
            let twice = unpadded(take::<K>(K::add_outer(Some(once), &put::<K>(&low), &d_left)), outputs);
            [
                take::<K>(K::product(Some(put::<K>(&d_y)), &[(&left, &weight), (&low_left, &b)])),
                take::<K>(K::product(None, &[(&d_left, &K::transposed(&weight)), (&low_left, &K::transposed(&a))])),
                take::<K>(K::select(&weight, &[outputs - 1, 0])),
                twice.narrow(0, 0, 5),
            ]
        });
        assert_agree!(ROUNDED, |K| {
            let terms = [(&x, frozen::<K>(&a)), (&d_y, K::transposed(&frozen::<K>(&b)))];
            terms.map(|(rows, matrix)| {
                unpadded(take::<K>(K::narrow_product(&K::operand(&put::<K>(rows), F32), &matrix)), 5)
            })
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernels_on_rows_agree() {
    for [rows, width] in [[1, 3], [9, 601]] {
        let [x, up, gradient] = [0, 1, 2].map(|seed| random([rows, width], seed));
        let weight = random([1, width], 3);
        let places = Vec::from_iter((0..rows).map(|row| row * row % rows));
        assert_agree!(EXACT, |K| {
            let [input, weight, beside] = [&x, &weight, &up].map(put::<K>);
            [
                K::normalise(&input, &weight, 0.1),
                K::normalise_backward(put::<K>(&gradient), &input, &weight, 0.1, None),
                K::normalise_backward(put::<K>(&gradient), &input, &weight, 0.1, Some(&beside)),
                K::write_rows(put::<K>(&x), rows / 2, weight),
                K::gather(&input, &places),
                K::add_rows(put::<K>(&x), &places, beside, &Vec::from_iter((0..rows).map(|row| row as f32 - 2.5))),
            ]
            .map(take::<K>)
        });
        assert_agree!(ROUNDED, |K| {
            let gate_and_up = projections::<K>(&[x.clone() * 60.0, up.clone()]);
            [
                operands::<K>(vec![K::swiglu(&gate_and_up, F32)], width),
                operands::<K>(K::swiglu_input_gradients(&put::<K>(&gradient), &gate_and_up, F32), 2 * width),
                operands::<K>(vec![K::normalised_operand(&put::<K>(&x), &put::<K>(&weight), 0.1, F32)], width),
            ]
        });
    }
}

const HEADS: [Heads; 2] = [Heads { kv: 3, group: 3, size: 10 }, Heads { kv: 1, group: 2, size: 128 }];

fn of_heads(Heads { kv, group, size }: Heads, rows: usize, seed: u64) -> [Rows; 3] {
    [(kv * group, 0), (kv, 1), (kv, 2)].map(|(count, offset)| random([rows, count * size], 3 * seed + offset))
}

#[test]
#[ignore = "needs a GPU"]
fn shaping_heads_agrees_with_and_without_norms() {
    for (heads @ Heads { kv, group, size }, has_norms) in
        HEADS.into_iter().flat_map(|heads| [(heads, false), (heads, true)])
    {
        assert_agree!(ROUNDED, |K| {
            let norms = [7, 8].map(|seed| put::<K>(&random([1, size], seed)));
            let angles = &put::<K>(&random([5, size], 9));
            let shaping =
                Shaping::<K> { heads, norms: has_norms.then_some(&norms), angles, epsilon: 0.1, precision: F32 };
            let (shaped, kept) = K::shape_heads(projections::<K>(&of_heads(heads, 5, 0)), &shaping);
            let gradients = K::shape_heads_backward(of_heads(heads, 5, 1).each_ref().map(put::<K>), &kept, &shaping);
            let each_head = |rows: Rows, count: usize| unpadded(rows.reshape([5 * count as i64, -1]), size);
            let [q, k, v] = shaped.map(take::<K>);
            [
                each_head(q, kv * group),
                each_head(k, kv),
                each_head(v, kv),
                operands::<K>(gradients, kv * (group + 2) * size),
            ]
        });
    }
}

/// Attention's inputs, from a rotation that changes nothing.
fn shaped<K: Kernels>(heads: Heads, rows: usize) -> [Matrix<K>; 3] {
    let half = |value: f32| Rows::full([rows, heads.size / 2], value, &Default::default());
    let angles = &put::<K>(&Tensor::cat(vec![half(1.0), half(0.0)], 1));
    let shaping = Shaping::<K> { heads, norms: None, angles, epsilon: 0.0, precision: F32 };
    K::shape_heads(projections::<K>(&of_heads(heads, rows, 0)), &shaping).0
}

/// Its branches were not added in preorder, and it has several roots.
fn branching(nodes: usize) -> PrefixTree {
    let (mut tree, mut rng) = (PrefixTree::default(), Rng::new(0, "tree"));
    while tree.size() < nodes {
        let length = 1 + rng.below(2 + nodes / 3);
        tree.insert(&Vec::from_iter(
            (0..length).map(|place| u32::from(rng.below(if place == 0 { 3 } else { 60 }) == 0)),
        ));
    }
    tree
}

#[test]
#[ignore = "needs a GPU"]
fn attention_and_its_gradients_agree_on_trees() {
    let plain = HEADS.into_iter().flat_map(|heads| [3, 150, 530].map(|nodes| (heads, nodes, None)));
    let large = Heads { kv: 1, group: 2, size: 144 };
    for (heads, nodes, window) in
        plain.chain([(HEADS[0], 530, Some(37)), (HEADS[1], 150, Some(2)), (large, 40, Some(9))])
    {
        let tree = branching(nodes);
        let [gradient, ..] = of_heads(heads, tree.size(), 1);
        // The CPU's own kernels are tested against burn's, and need no padding.
        fn attend<K: Kernels>(tree: &PrefixTree, heads: Heads, window: Option<usize>, gradient: &Rows) -> [Rows; 5] {
            let plan = K::plan_attention(tree, 0..tree.size(), heads, window, &Default::default());
            let inputs = shaped::<K>(heads, tree.size());
            let mut attended = K::attend(&plan, &inputs);
            if window.is_some() {
                attended = K::add_sinks(attended, &put::<K>(&(random([1, heads.kv * heads.group], 7) * 2.0)), heads);
            }
            let [d_q, d_k, d_v] = K::attend_backward(&plan, &put::<K>(gradient), &inputs, &attended).map(take::<K>);
            let [output, log_totals] = attended.map(take::<K>);
            [log_totals, unpadded(output, gradient.dims()[1]), d_q, d_k, d_v]
        }
        let tuned = Gpu::open(0).unwrap().run(|| Ok(attend::<Tuned>(&tree, heads, window, &gradient))).unwrap();
        let reference = attend::<Native>(&tree, heads, window, &gradient);
        // Large heads go through burn's products, which round to TF32.
        if heads.size < large.size {
            assert_close(&tuned[..1], &reference[..1], EXACT);
        }
        assert_close(&tuned, &reference, ATTENDED);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn new_nodes_attend_to_a_cache_whose_sequences_are_interleaved() {
    let mut tree = PrefixTree::default();
    let mut sequences = Vec::from_iter((0..20).map(|index| [vec![index / 8; 70], vec![index]].concat()));
    for _ in 0..45 {
        for sequence in &mut sequences {
            sequence.push(0);
            tree.insert(sequence);
        }
    }
    fn attend<K: Kernels>(tree: &PrefixTree, heads: Heads, window: Option<usize>, new: usize) -> [Rows; 2] {
        let [q, ..] = shaped::<K>(heads, new);
        let [_, k, v] = shaped::<K>(heads, tree.size());
        let plan = K::plan_attention(tree, tree.size() - new..tree.size(), heads, window, &Default::default());
        let [output, log_totals] = K::attend(&plan, &[q, k, v]).map(take::<K>);
        [log_totals, unpadded(output, heads.kv * heads.group * heads.size)]
    }
    let plain = HEADS.into_iter().flat_map(|heads| [1, 20, 75].map(|new| (heads, new, None)));
    for (heads, new, window) in plain.chain([(HEADS[0], 20, Some(50)), (HEADS[0], 75, Some(3))]) {
        let tuned = Gpu::open(0).unwrap().run(|| Ok(attend::<Tuned>(&tree, heads, window, new))).unwrap();
        let reference = attend::<Native>(&tree, heads, window, new);
        assert_close(&tuned[..1], &reference[..1], EXACT);
        assert_close(&tuned, &reference, ATTENDED);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_experts_activation_agrees_with_and_without_clamping() {
    for (width, activation) in [(3, Activation::SWIGLU), (301, Activation { sharpness: 1.7, limit: 1.2, shift: 1.0 })] {
        let weights = [0.5, 1.0, 0.0, 0.25];
        assert_agree!(ROUNDED, |K| {
            let gate_and_up = put::<K>(&random([4, 2 * width], 0));
            let gradient = put::<K>(&random([4, width], 1));
            let (d_gate_and_up, d_weights) = K::activate_backward(&gradient, &gate_and_up, &weights, activation, F32);
            [
                operands::<K>(vec![K::activate(&gate_and_up, &weights, activation, F32)], width),
                operands::<K>(vec![d_gate_and_up], 2 * width),
                take::<K>(d_weights),
            ]
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_quantised_matrix_has_the_same_weights_on_the_gpu() {
    let shape @ [outputs, inputs] = [5, 333];
    let values = to_floats(random(shape, 0)).unwrap();
    for bits in [8, 4] {
        let matrix =
            Quantised::round(shape, bits, &|row, into| into.copy_from_slice(&values[row * inputs..][..inputs]));
        assert_agree!(0.0, |K| {
            [take::<K>(K::select(&K::load_quantised(&matrix, F32, &Default::default()), &Vec::from_iter(0..outputs)))]
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_delta_rule_agrees_across_forks_pieces_and_passes() {
    let stretch = |rows, from, to| Stretch { rows, from, to };
    let tree = [
        stretch(0..3, None, Some(0)),
        stretch(3..70, Some(0), Some(1)),
        stretch(70..72, Some(0), None),
        stretch(72..73, None, None),
        stretch(73..75, Some(1), None),
    ];
    let later = [stretch(0..1, Some(1), Some(4)), stretch(1..3, Some(0), Some(2)), stretch(3..4, Some(4), None)];
    let small = DeltaHeads { key_heads: 2, key_size: 5, value_heads: 4, value_size: 3 };
    for heads in [small, DeltaHeads { key_heads: 1, key_size: 40, value_heads: 1, value_size: 70 }] {
        let keys = heads.key_heads * heads.key_size;
        let values = heads.value_heads * heads.value_size;
        assert_agree!(EXACT, |K| {
            let rates_and_biases = &put::<K>(&(random([1, 2 * heads.value_heads], 0).abs() * 0.1));
            let delta = |rows: usize, stretches| {
                let of = |width, seed, scale: f32| put::<K>(&(random([rows, width], seed) * scale));
                let inputs = DeltaInputs {
                    queries: of(keys, 1, 1.0),
                    keys: of(keys, 2, 0.7 / (heads.key_size as f32).sqrt()),
                    values: of(values, 3, 1.0),
                    strength_logits: of(heads.value_heads, 4, 1.0),
                    decay_logits: of(heads.value_heads, 5, 1.0),
                };
                Delta::<K> { heads, rates_and_biases, inputs, stretches }
            };
            let mut states = Default::default();
            let first = K::scan(&delta(75, &tree), &mut states);
            let second = K::scan(&delta(4, &later), &mut states);
            let DeltaInputs { queries, keys, values, strength_logits, decay_logits } =
                K::scan_backward(&delta(75, &tree), &put::<K>(&random([75, values], 6)));
            [first, second, queries, keys, values, strength_logits, decay_logits].map(take::<K>)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn scoring_agrees_under_temperature_and_truncation() {
    let distribution = |index: usize| {
        let (temperature, kept_ids, tokens) = match index % 3 {
            0 => (1.0, None, vec![5]),
            1 => (0.6, Some(&[2, 9, 2100][..]), vec![9, 2]),
            _ => (1.3, None, vec![2100, 0, 7]),
        };
        Distribution { node: 0, temperature, kept_ids, tokens }
    };
    let distributions = Vec::from_iter((0..16).map(distribution));
    let logits = random([16, 2101], 0) * 3.0;
    for requires_grad in [RequiresGrad::None, RequiresGrad::Logprobs, RequiresGrad::LogprobsAndEntropies] {
        assert_agree!(EXACT, |K| {
            let scores = K::score_rows(put::<K>(&logits), &distributions, requires_grad, F32);
            [scores.logprobs, scores.entropies].map(take::<K>)
        });
    }
    assert_agree!(ROUNDED, |K| {
        let scores = K::score_rows(put::<K>(&logits), &distributions, RequiresGrad::LogprobsAndEntropies, F32);
        [scores.residuals, scores.d_entropies].map(|rows| operands::<K>(vec![rows.unwrap()], 2101))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_draws_what_the_host_draws() {
    let on_gpu = |logits: &Rows, draws: &[Draw]| {
        Gpu::open(0).unwrap().run(|| Ok(Tuned::draw(put::<Tuned>(logits), draws))).unwrap()
    };
    let mut rng = Rng::new(0, "draws");
    for (vocabulary, top_p) in [(7, 1.0), (2500, 1.0), (2500, 0.9)] {
        let logits = random([3, vocabulary], 0) * 4.0;
        let draws = Vec::from_iter((0..100).map(|index| {
            let sampling = Sampling { temperature: [1.0, 0.0, 0.5, 0.01][index % 4], top_p, top_k: 0 };
            Draw { row: index % 3, sampling, uniform: if index < 3 { 0.0 } else { rng.uniform() } }
        }));
        let tuned = on_gpu(&logits, &draws);
        let host = Native::draw(logits, &draws);
        assert_eq!(tuned.len(), host.len());
        for (tuned, host) in tuned.into_iter().map(Result::unwrap).zip(host.into_iter().map(Result::unwrap)) {
            assert_eq!((tuned.token, tuned.kept_ids), (host.token, host.kept_ids));
            assert!((tuned.logprob - host.logprob).abs() < 1e-4);
        }
    }
    let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
    let draws = [0, 1, 2, 3].map(|row| Draw { row, sampling, uniform: 1.0 - 1e-16 });
    let logits = [[0.0, f32::NAN, 0.0], [0.0, 0.0, -200.0], [f32::NAN; 3], [0.0, f32::INFINITY, 0.0]];
    let drawn = on_gpu(&Tensor::from_data(logits, &Default::default()), &draws);
    assert_eq!(Vec::from_iter(drawn.iter().map(|drawn| Some(drawn.as_ref().ok()?.token))), [None, Some(1), None, None]);
}
