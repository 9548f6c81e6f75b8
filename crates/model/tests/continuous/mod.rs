//! The sampler, when requests join and leave its batch one by one.

use std::collections::HashMap;

use rollbook_core::{News, Request, Rng, Sampler, SeatedRequest};
use rollbook_model::{Native, Precision};

use crate::branches::with_long_context;
use crate::{request, sampler};

#[test]
fn an_answer_has_the_same_bits_whenever_it_joins_and_whatever_the_cache_forgets() {
    for (name, cached_tokens) in
        ["granite4", "qwen3_5", "gpt_oss"].into_iter().flat_map(|name| [(name, usize::MAX), (name, 150), (name, 900)])
    {
        let mut model = with_long_context::<Native>(name, Precision::Bf16);
        model.budget.cached_tokens = cached_tokens;
        let mut shared = sampler(&model);
        let mut rng = Rng::new(0, name);
        let opening = |seat: usize| [vec![7; 20], vec![seat as u32 / 3]].concat();
        let mut contexts = Vec::from_iter((0..6).map(opening));
        let mut asked = HashMap::new();
        let mut answered = 0;
        while answered < 40 {
            let mut news = News::default();
            for seat in (0..contexts.len()).filter(|_| rng.below(3) == 0).collect::<Vec<_>>() {
                if asked.contains_key(&seat) {
                    continue;
                }
                if rng.below(4) == 0 {
                    contexts[seat] = opening(seat);
                    news.vacated.push(seat);
                }
                // Siblings often say the same, a few tokens apart.
                let own = Request {
                    max_tokens: 1 + rng.below(12),
                    ..request(&contexts[seat], rng.below(2) as f64, rng.below(2) as u64)
                };
                news.requests.push(SeatedRequest::new(seat, &own, 0));
                asked.insert(seat, SeatedRequest::new(seat, &own, 0));
            }
            for (seat, answer) in shared.work(news, &|| true) {
                let answer = answer.unwrap();
                let alone = sampler(&model).answer_all(&[asked.remove(&seat).unwrap()]).remove(0).1.unwrap();
                assert_eq!(answer, alone, "{name} with room for {cached_tokens}");
                contexts[seat].extend(answer.completion.ids.into_iter().chain([200, 201]));
                answered += 1;
            }
        }
    }
}

#[test]
fn the_cache_forgets_episodes_that_have_ended_and_keeps_what_later_ones_share() {
    let model = with_long_context::<Native>("granite4", Precision::F32);
    let mut shared = sampler(&model);
    for seat in 0..200 {
        let context = [vec![255; 50], vec![seat as u32; 100]].concat();
        let own = SeatedRequest::new(seat, &Request { max_tokens: 1, ..request(&context, 1.0, 0) }, 0);
        let news = News { requests: vec![own], vacated: Vec::from_iter(seat.checked_sub(1)) };
        assert_eq!(shared.work(news, &|| false).len(), 1);
        assert!(shared.cached().size() < 9000);
    }
    assert_eq!(shared.computed_tokens(), 50 + 200 * 100);
}

#[test]
fn a_reply_that_copies_takes_fewer_passes_and_keeps_its_tokens() {
    let model = with_long_context::<Native>("granite4", Precision::Bf16);
    let prompt = [3, 1, 4];
    let greedy = Request { max_tokens: 200, ..request(&prompt, 0.0, 0) };
    // Beside so many others, a pass has no row to spare.
    let others = Vec::from_iter((100..116).map(|token| [token]));
    let crowd = others.iter().map(|context| Request { max_tokens: 200, ..request(context, 1.0, 0) });
    let undrafted = sampler(&model).sample(&Vec::from_iter([greedy].into_iter().chain(crowd))).remove(0).unwrap();

    let mut alone = sampler(&model);
    let mut news = News { requests: vec![SeatedRequest::new(0, &greedy, usize::MAX)], vacated: Vec::new() };
    let mut rounds = std::iter::repeat_with(|| alone.work(std::mem::take(&mut news), &|| true)).zip(1..);
    let (mut answers, passes) = rounds.find(|(answers, _)| !answers.is_empty()).unwrap();
    assert_eq!(answers.remove(0).1.unwrap().completion, undrafted);
    assert!(passes < 150, "{passes} passes");
}
