//! Products and attention against plain loops. They need no other crate, and so run under emulation too.

use rollbook_kernels::internal::AttentionInputs;
use rollbook_kernels::{Attention, Block, Heads, Packed, outer, product, to_bf16};

/// bf16 holds each exactly.
fn values(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index + seed) * 2_654_435_761 / 512 % 128) as f32 / 64.0 - 1.0).collect()
}

fn dot(a: impl IntoIterator<Item = f32>, b: impl IntoIterator<Item = f32>) -> f64 {
    a.into_iter().zip(b).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
}

#[track_caller]
fn assert_close(found: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected = Vec::from_iter(expected);
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        assert!((f64::from(found) - expected).abs() <= tolerance, "{found} is not {expected}");
    }
}

#[test]
fn products_their_transposes_and_outer_products_are_exact_on_small_fractions() {
    for ([outputs, inputs], is_bf16) in [[130, 1601], [16, 48], [37, 5], [64, 128], [32, 64]]
        .into_iter()
        .flat_map(|shape| [(shape, false), (shape, true)])
    {
        let weights = values(outputs * inputs, 1);
        let row_of = |output: usize| weights[output * inputs..][..inputs].iter().copied();
        let column_of = |input: usize| weights[input..].iter().step_by(inputs).copied();
        let matrix = Packed::new([outputs, inputs], is_bf16, &|output, row| {
            row.copy_from_slice(&weights[output * inputs..][..inputs])
        });
        let words = |rows: &[f32], width| if is_bf16 { to_bf16(rows, width) } else { rows.to_vec() };
        for count in [1, 5, 7, 8, 13, 33, 150] {
            let rows = values(count * inputs, 2);
            let expected =
                rows.chunks(inputs).flat_map(|row| (0..outputs).map(|output| dot(row.to_vec(), row_of(output))));
            assert_close(&product(&[(&words(&rows, inputs), &matrix)]), expected, 0.0);
            let rows = values(count * outputs, 3);
            let expected =
                rows.chunks(outputs).flat_map(|row| (0..inputs).map(|input| dot(row.to_vec(), column_of(input))));
            assert_close(&product(&[(&words(&rows, outputs), &matrix.transposed())]), expected, 0.0);
        }
        let narrow = values(outputs * 3, 4);
        let expected =
            (0..3 * inputs).map(|at| dot(narrow[at / inputs..].iter().step_by(3).copied(), column_of(at % inputs)));
        assert_close(&outer(&narrow, &words(&weights, inputs), [3, inputs], is_bf16), expected, 0.0);
    }
}

const HEADS: Heads = Heads { kv: 2, group: 3, size: 20 };
const TOKENS: usize = 110;

fn causal(queries_in_block: usize) -> Attention {
    let block = |start: usize| {
        let end = TOKENS.min(start + queries_in_block);
        let visible = (start..end).map(|query| (start + 1..end).map(|key| key <= query).collect()).collect();
        Block { queries: start..end, keys: Vec::from_iter(Some(0..end)), shared: start + 1, visible }
    };
    Attention::new((0..TOKENS).step_by(queries_in_block).map(block).collect(), HEADS)
}

fn plain_attention([q, k, v]: &[Vec<f32>; 3]) -> Vec<f64> {
    let Heads { kv, group, size } = HEADS;
    let mut output = Vec::new();
    for (lane, query) in q.chunks(size).enumerate() {
        let starts = (0..=lane / (kv * group)).map(|key| (key * kv + lane / group % kv) * size);
        let odds = |start: usize| (dot(query.to_vec(), k[start..].iter().copied()) / (size as f64).sqrt()).exp();
        let odds = Vec::from_iter(starts.clone().map(odds));
        let mixed =
            |at: usize| starts.clone().zip(&odds).map(|(start, odds)| odds * f64::from(v[start + at])).sum::<f64>();
        output.extend((0..size).map(|at| mixed(at) / odds.iter().sum::<f64>()));
    }
    output
}

#[test]
fn attention_has_the_same_bits_in_any_blocks_and_its_gradient_is_its_slope() {
    let inputs =
        [(HEADS.group, 1), (1, 2), (1, 3)].map(|(heads, seed)| values(TOKENS * HEADS.kv * heads * HEADS.size, seed));
    let slices = inputs.each_ref().map(Vec::as_slice);
    let forward = causal(21).forward(slices);
    assert_close(&forward[0], plain_attention(&inputs), 1e-5);
    for queries_in_block in [1, 2, 5] {
        assert_eq!(causal(queries_in_block).forward(slices), forward);
    }
    let d_output = values(inputs[0].len(), 4);
    let gradients = causal(21).backward(slices, forward.each_ref().map(Vec::as_slice), &d_output);
    for (input, at) in [(0, 9000), (1, 7), (1, 4000), (2, 7), (2, 4000)] {
        let loss = |change: f32| {
            let mut moved = inputs.clone();
            moved[input][at] += change;
            plain_attention(&moved).iter().zip(&d_output).map(|(output, &slope)| output * f64::from(slope)).sum::<f64>()
        };
        let step = 1.0 / 1024.0;
        assert_close(&gradients[input][at..=at], [(loss(step) - loss(-step)) / f64::from(2.0 * step)], 1e-4);
    }
}

fn distance(found: &[f32], exact: &[f32]) -> f64 {
    let gaps = || found.iter().zip(exact).map(|(found, exact)| found - exact);
    (dot(gaps(), gaps()) / dot(exact.to_vec(), exact.to_vec())).sqrt()
}

#[test]
fn attention_in_bf16_has_the_same_bits_in_any_blocks_and_is_within_a_rounding_of_f32() {
    let [queries, keys, values, d_output] =
        [(HEADS.group, 1), (1, 2), (1, 3), (HEADS.group, 4)].map(|(heads, seed)| {
            Vec::from_iter(values(TOKENS * HEADS.kv * heads * HEADS.size, seed).iter().map(|value| (7.0 * value).sin()))
        });
    let exact_inputs = [&queries, &keys, &values].map(Vec::as_slice);
    let exact = causal(21).forward(exact_inputs);
    let exact_gradients = causal(21).backward(exact_inputs, exact.each_ref().map(Vec::as_slice), &d_output);

    let [keys, values] = &[&keys, &values].map(|rows| to_bf16(rows, HEADS.size));
    let inputs = AttentionInputs { queries: &queries, keys, values, is_bf16: true };
    let forward = causal(21).forward_from(inputs);
    // These give odd and even numbers of lanes and of keys.
    for queries_in_block in [1, 2, 5, 21] {
        let attention = causal(queries_in_block);
        assert_eq!(attention.forward_from(inputs), forward);
        let gradients = attention.backward_from(inputs, forward.each_ref().map(Vec::as_slice), &d_output);
        for (found, exact) in forward.iter().chain(&gradients).zip(exact.iter().chain(&exact_gradients)) {
            let distance = distance(found, exact);
            assert!(found.len() == exact.len() && distance > 0.0 && distance < 0.008, "{distance}");
        }
    }
}
