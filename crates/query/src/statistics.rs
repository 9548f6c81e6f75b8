//! Means and changes, with errors that are clustered by task: rollouts of one task are not independent.

use std::collections::{BTreeSet, HashMap};

/// The standard errors on either side of an estimate. Many rules look many times, so this is wider than 95%.
const WIDTH: f64 = 3.0;
/// The most steps that are tried as the start of a change.
const MAX_SPLITS: usize = 64;
/// The fewest values on either side of one.
const LEAST: usize = 8;

/// A step, a value and a task.
pub(crate) type Point<'a> = (f64, f64, &'a str);

fn range(points: &[Point<'_>]) -> f64 {
    let (low, high) =
        points.iter().fold((f64::MAX, f64::MIN), |(low, high), point| (low.min(point.1), high.max(point.1)));
    if high > low { high - low } else { 1.0 }
}

/// Numbers the tasks in the order of their names, and gives each point's.
fn task_numbers(points: &[Point<'_>]) -> Vec<usize> {
    let names = BTreeSet::from_iter(points.iter().map(|point| point.2));
    let numbers: HashMap<_, _> = names.into_iter().zip(0..).collect();
    points.iter().map(|point| numbers[point.2]).collect()
}

/// One residual of `range` is added, so that a few values that happen to agree do not look certain.
fn mean_and_error(points: &[Point<'_>], tasks: &[usize], range: f64) -> [f64; 2] {
    let count = points.len() as f64;
    let mut residuals = vec![0.0; tasks.iter().max().map_or(0, |last| last + 1)];
    let mean = points.iter().map(|point| point.1).sum::<f64>() / count;
    points.iter().zip(tasks).for_each(|((_, value, _), &task)| residuals[task] += value - mean);
    [mean, residuals.iter().chain([&range]).map(|sum| sum * sum).sum::<f64>().sqrt() / count]
}

/// The mean, and the ends of its interval.
pub(crate) fn estimate(points: &[Point<'_>]) -> Option<[f64; 3]> {
    let [mean, error] = mean_and_error(points, &task_numbers(points), range(points));
    (!points.is_empty()).then_some([mean, mean - WIDTH * error, mean + WIDTH * error])
}

/// The step from which the values are most clearly higher than before it, or with a negative `direction` lower. Gives
/// that step, both means, and their distance in standard errors.
pub(crate) fn shift(mut points: Vec<Point<'_>>, direction: f64) -> Option<[f64; 4]> {
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    let starts =
        Vec::from_iter((LEAST..=points.len().saturating_sub(LEAST)).filter(|&at| points[at].0 > points[at - 1].0));
    let range = range(&points);
    let tasks = task_numbers(&points);
    let shifts = starts.iter().step_by(starts.len().div_ceil(MAX_SPLITS).max(1)).map(|&at| {
        let [[before, one], [after, other]] =
            [0..at, at..points.len()].map(|side| mean_and_error(&points[side.clone()], &tasks[side], range));
        [points[at].0, before, after, direction.signum() * (after - before) / one.hypot(other)]
    });
    shifts.max_by(|a, b| a[3].total_cmp(&b[3]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeating_a_task_adds_no_certainty() {
        let tasks = Vec::from_iter((0..100).map(|task| task.to_string()));
        let width = |repeats: usize| {
            let points = tasks
                .iter()
                .enumerate()
                .flat_map(|(index, task)| vec![(0.0, (index % 2) as f64, task.as_str()); repeats]);
            estimate(&Vec::from_iter(points)).map(|[_, low, high]| high - low).unwrap()
        };
        assert!((width(1) - 6.0 * 26f64.sqrt() / 100.0).abs() < 1e-12 && width(50) > 0.29);
    }

    #[test]
    fn a_shift_is_found_where_it_began_and_only_in_its_direction() {
        let tasks = Vec::from_iter((0..160).map(|task| task.to_string()));
        let points = Vec::from_iter(
            tasks.iter().enumerate().map(|(index, task)| ((index / 8) as f64, f64::from(index >= 104), task.as_str())),
        );
        let [step, before, after, distance] = shift(points.clone(), 1.0).unwrap();
        assert!([step, before, after] == [13.0, 0.0, 1.0] && distance > 20.0 && shift(points, -1.0).unwrap()[3] < 0.0);
    }
}
