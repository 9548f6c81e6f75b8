//! Each of the CPU's kernels against the one in burn's own operations, on shapes that fill no vector or tile.

use half::bf16;
use rollbook_core::{Rng, Sampling};

use super::*;
use crate::precision::Precision;

type Plain = Portable<Cpu>;
type Rows = Tensor<Cpu, 2>;

/// The same arguments go to both sets.
macro_rules! both {
    (|$kernels:ident| $call:expr) => {{
        let ours = {
            type $kernels = Native;
            $call
        };
        type $kernels = Plain;
        (ours, $call)
    }};
}

fn random(shape @ [rows, width]: [usize; 2], seed: u64) -> Rows {
    let mut rng = Rng::new(seed, "kernels");
    let values: Vec<f32> = (0..rows * width).map(|_| 6.0 * rng.uniform() as f32 - 3.0).collect();
    Tensor::from_data(TensorData::new(values, shape), &Default::default())
}

fn freeze<K: Kernels<Backend = Cpu>>(matrix: Rows, precision: Precision) -> K::Frozen {
    let shape @ [_, width] = matrix.dims();
    let values = to_floats(matrix).unwrap();
    let read = |row: usize, into: &mut [f32]| into.copy_from_slice(&values[row * width..][..width]);
    K::load(shape, &read, precision, &Default::default())
}

#[track_caller]
fn assert_same<const N: usize>((ours, plain): ([Rows; N], [Rows; N])) {
    for (ours, plain) in ours.into_iter().zip(plain) {
        assert_eq!(ours.dims(), plain.dims());
        let ours = to_floats(ours).unwrap();
        let plain = to_floats(plain).unwrap();
        let largest = plain.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!(largest > 0.0 && ours.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= 2e-5 * largest));
    }
}

#[test]
fn products_agree_in_both_precisions_and_both_directions() {
    for [rows, outputs, inputs] in [[1, 1, 1], [5, 3, 7], [13, 70, 33], [150, 129, 1601], [300, 1601, 48]] {
        let x = random([rows, inputs], 0);
        let d_y = random([rows, outputs], 1);
        let weight = random([outputs, inputs], 2);
        for precision in [Precision::F32, Precision::Bf16] {
            let packed = freeze::<Native>(weight.clone(), precision);
            let [forward, backward] = [&x, &d_y].map(|rows| Native::operand(rows, precision));
            let ours = [
                Native::product(Some(d_y.clone()), &[(&forward, &packed), (&forward, &packed)]),
                Native::product(None, &[(&backward, &packed.transposed())]),
                Native::select(&packed, &[outputs - 1, 0]),
                Native::add_outer(None, &x, &backward),
            ];
            // burn would round the sums to bf16 too, so it is given rounded values in f32.
            let [x, left, weight] = [&x, &d_y, &weight].map(|rows| {
                let round = |value| if precision == Precision::Bf16 { bf16::from_f32(value).to_f32() } else { value };
                let values = to_floats(rows.clone()).unwrap().into_iter().map(round).collect();
                Rows::from_data(TensorData::new(values, rows.dims()), &rows.device())
            });
            let plain = [
                Plain::product(Some(d_y.clone()), &[(&x, &weight), (&x, &weight)]),
                Plain::product(None, &[(&left, &Plain::transposed(&weight))]),
                Plain::select(&weight, &[outputs - 1, 0]),
                Plain::add_outer(None, &x, &left),
            ];
            assert_same((ours, plain));
        }
    }
}

#[test]
fn a_quantised_matrix_multiplies_exactly_as_its_widened_weights_do() {
    for [rows, outputs, inputs] in [[1, 1, 1], [13, 70, 33], [150, 129, 1601], [5, 1601, 48]] {
        let weight = to_floats(random([outputs, inputs], 2)).unwrap();
        let read = |row: usize, into: &mut [f32]| into.copy_from_slice(&weight[row * inputs..][..inputs]);
        for (bits, precision) in [8, 4].into_iter().flat_map(|bits| [(bits, Precision::F32), (bits, Precision::Bf16)]) {
            let matrix = Quantised::round([outputs, inputs], bits, &read);
            let packed = Native::load_quantised(&matrix, precision, &Default::default());
            let widened =
                Native::load(matrix.shape, &|row, into| matrix.widen_row(row, into), precision, &Default::default());
            let [x, d_y] = [inputs, outputs].map(|width| Native::operand(&random([rows, width], 0), precision));
            let [packed, widened] = [packed, widened].map(|matrix| {
                [Native::product(None, &[(&x, &matrix)]), Native::product(None, &[(&d_y, &matrix.transposed())])]
                    .map(|rows| to_floats(rows).unwrap())
            });
            assert!(packed == widened, "{bits} bits in {precision} on {inputs} inputs");
        }
    }
}

#[test]
fn the_kernels_on_rows_agree() {
    for [rows, width, head] in [[1, 6, 6], [700, 114, 38]] {
        let [x, up, gradient] = [0, 1, 2].map(|seed| random([rows, width], seed));
        let weight = random([1, head], 3);
        let angles = random([rows, head], 4);
        assert_same(both!(|K| [
            K::normalise(&x, &weight, 0.1),
            K::normalise_backward(gradient.clone(), &x, &weight, 0.1, None),
            K::normalise_backward(gradient.clone(), &x, &weight, 0.1, Some(&up)),
            K::rotate(x.clone(), &angles, false),
            K::rotate(x.clone(), &angles, true),
            K::write_rows(x.clone(), rows / 2, random([1, width], 5)),
        ]));
        assert_same(both!(|K| {
            let inputs = [x.clone() * 40.0, up.clone()];
            let identity = freeze::<K>(Tensor::eye(width, &x.device()), Precision::F32);
            let [d_gate, d_up] = K::swiglu_input_gradients(&gradient, &inputs, Precision::F32).try_into().ok().unwrap();
            let normed = K::normalised_operand(&x, &random([1, width], 6), 0.1, Precision::F32);
            [K::swiglu(&inputs, Precision::F32), d_gate, d_up, normed]
                .map(|rows| K::product(None, &[(&rows, &identity)]))
        }));
    }
}

#[test]
fn rows_that_are_written_in_bf16_are_the_rounded_rows_of_f32() {
    let [x, up, gradient] = [0, 1, 2].map(|seed| random([700, 115], seed));
    let through = |rows, precision| {
        Native::product(None, &[(&rows, &freeze::<Native>(Tensor::eye(115, &x.device()), precision))])
    };
    let [exact, rounded] = [Precision::F32, Precision::Bf16].map(|precision| {
        let inputs = [x.clone(), up.clone()];
        let [d_gate, d_up] = Native::swiglu_input_gradients(&gradient, &inputs, precision).try_into().ok().unwrap();
        let normed = Native::normalised_operand(&x, &random([1, 115], 6), 0.1, precision);
        [Native::swiglu(&inputs, precision), d_gate, d_up, normed].map(|rows| through(rows, precision))
    });
    assert_same((rounded, exact.map(|rows| through(Native::operand(&rows, Precision::Bf16), Precision::Bf16))));
}

#[test]
fn attention_agrees_on_a_tree_that_needs_several_blocks_of_either_size() {
    let mut tree = PrefixTree::default();
    let mut rng = Rng::new(0, "tree");
    while tree.size() <= 1024 {
        tree.insert(&Vec::from_iter((0..1 + rng.below(300)).map(|_| u32::from(rng.below(60) == 0))));
    }
    let small = Heads { kv: 3, group: 3, size: 10 };
    for (heads, window) in [(small, None), (small, Some(70)), (Heads { kv: 1, group: 1, size: 80 }, None)] {
        let Heads { kv, group, size } = heads;
        let [q, gradient] = [0, 1].map(|seed| random([tree.size(), kv * group * size], seed));
        let [k, v] = [2, 3].map(|seed| random([tree.size(), kv * size], seed));
        assert_same(both!(|K| {
            let rows = K::bucket(tree.size());
            let pad =
                |real: &Rows| K::write_rows(Tensor::zeros([rows, real.dims()[1]], &real.device()), 0, real.clone());
            let plan = K::plan_attention(&tree, 0..tree.size(), heads, window, &q.device());
            let inputs = [&q, &k, &v].map(pad);
            let attended = K::attend(&plan, &inputs);
            let [d_q, d_k, d_v] = K::attend_backward(&plan, &pad(&gradient), &inputs, &attended);
            let [output, log_totals] = attended;
            [output, log_totals, d_q, d_k, d_v].map(|all| all.narrow(0, 0, tree.size()))
        }));
    }
}

#[test]
fn scoring_agrees_under_temperature_and_truncation() {
    let distribution = |temperature, kept_ids, tokens: &[usize]| Distribution {
        node: 0,
        temperature,
        kept_ids,
        tokens: tokens.to_vec(),
    };
    let distributions = [
        distribution(1.0, None, &[5]),
        distribution(0.6, Some(&[2, 9, 1100]), &[9, 2]),
        distribution(1.3, None, &[1100, 0, 7]),
    ];
    assert_same(both!(|K| K::softmax(random([3, 1101], 0), &distributions)));
}

#[test]
fn the_device_draws_what_the_host_draws() {
    let logits = random([3, 700], 0) * 3.0;
    let mut rng = Rng::new(0, "draws");
    for top_p in [1.0, 0.9] {
        let draws = (0..300).map(|index| {
            let sampling = Sampling { temperature: [1.0, 0.0, 0.5, 0.01][index % 4], top_p, top_k: 0 };
            Draw { row: index % 3, sampling, uniform: if index < 4 { 0.0 } else { rng.uniform() } }
        });
        let draws: Vec<_> = draws.filter(|draw| draw.uniform > 0.0 || draw.sampling.temperature != 0.01).collect();
        let (ours, plain) = both!(|K| K::draw(logits.clone(), &draws));
        assert_eq!([ours.len(), plain.len()], [draws.len(); 2]);
        for (ours, plain) in ours.into_iter().map(Result::unwrap).zip(plain.into_iter().map(Result::unwrap)) {
            assert!(
                ours.token == plain.token
                    && ours.kept_ids == plain.kept_ids
                    && (ours.logprob - plain.logprob).abs() < 1e-4
            );
        }
    }
    let draws = [0, 1].map(|row| Draw {
        row,
        sampling: Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 },
        uniform: 1.0 - 1e-16,
    });
    let (ours, plain) =
        both!(|K| K::draw(Tensor::from_data([[0.0, f32::NAN, 0.0], [0.0, 0.0, -200.0]], &logits.device()), &draws));
    for drawn in [ours, plain] {
        assert_eq!(Vec::from_iter(drawn.iter().map(|drawn| Some(drawn.as_ref().ok()?.token))), [None, Some(1)]);
    }
}
