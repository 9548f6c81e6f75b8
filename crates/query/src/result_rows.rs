//! Whether two queries found the same rows, by the rules of Spider's execution accuracy.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

/// Ends the search among columns that all hold the same values. Real results take about one try for each pair.
const MAX_TRIES: usize = 100_000;

/// What a SQL tool answers, or what a gold query found.
#[derive(Deserialize)]
pub(crate) struct Found {
    rows: Vec<Vec<Value>>,
    /// Whether the order of the rows is part of the answer.
    #[serde(default)]
    ordered: bool,
}

/// Each value as a number, which it shares only with equal values.
type Column = Vec<usize>;

/// Rows count as often as they occur, and columns may come in any order.
pub(crate) fn rows_match(given: &Found, gold: &Found) -> bool {
    let width = gold.rows.first().map_or(0, Vec::len);
    if given.rows.len() != gold.rows.len() || given.rows.iter().chain(&gold.rows).any(|row| row.len() != width) {
        return false;
    }
    let mut numbers = HashMap::new();
    let mut columns = |found: &Found| {
        let column = |index| Column::from_iter(found.rows.iter().map(|row| number(&mut numbers, key(&row[index]))));
        Vec::from_iter((0..width).map(column))
    };
    let given_columns = columns(given);
    let gold_columns = columns(gold);
    // Where order matters, a row's place is a column that is already paired.
    let places = Column::from_iter((0..gold.rows.len()).map(|place| if gold.ordered { place } else { 0 }));
    let mut tries = MAX_TRIES;
    pair_up(&Vec::from_iter(&given_columns), &gold_columns, &places, &places, &mut tries)
}

fn number<K: std::hash::Hash + Eq>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}

/// 2 and 2.0 are one value. Floats keep twelve digits, since the last ones of a sum depend on its order.
fn key(value: &Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(real) if real.fract() == 0.0 => (real + 0.0).to_string(),
        Some(real) => format!("{real:.11e}").parse().unwrap_or(real).to_string(),
        None => value.to_string(),
    }
}

/// Whether each of `gold` has a partner among `given`. `given_rows` and `gold_rows` number the rows by their values
/// in the columns that are paired so far.
fn pair_up(given: &[&Column], gold: &[Column], given_rows: &Column, gold_rows: &Column, tries: &mut usize) -> bool {
    let Some((wanted, later)) = gold.split_first() else { return true };
    for (index, &candidate) in given.iter().enumerate() {
        if *tries == 0 || given[..index].contains(&candidate) {
            continue;
        }
        *tries -= 1;
        let mut numbers = HashMap::new();
        let mut extend = |rows: &Column, column: &Column| {
            Column::from_iter(rows.iter().zip(column).map(|(&row, &value)| number(&mut numbers, (row, value))))
        };
        let given_rows = extend(given_rows, candidate);
        let gold_rows = extend(gold_rows, wanted);
        let others = [&given[..index], &given[index + 1..]].concat();
        if sorted(&given_rows) == sorted(&gold_rows) && pair_up(&others, later, &given_rows, &gold_rows, tries) {
            return true;
        }
    }
    false
}

fn sorted(column: &Column) -> Column {
    let mut column = column.clone();
    column.sort_unstable();
    column
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// Whether they match in any order, and whether in order.
    fn matches(given: Value, gold: Value) -> [bool; 2] {
        let found = |rows: &Value, ordered| Found::deserialize(json!({"rows": rows, "ordered": ordered})).unwrap();
        [false, true].map(|ordered| rows_match(&found(&given, false), &found(&gold, ordered)))
    }

    #[test]
    fn columns_may_move_and_rows_only_where_the_gold_query_has_no_order() {
        let gold = || json!([["a", 1], ["b", 2], ["b", 2]]);
        assert_eq!(matches(json!([[1.0, "a"], [2, "b"], [2, "b"]]), gold()), [true, true]);
        assert_eq!(matches(json!([["b", 2], ["a", 1], ["b", 2]]), gold()), [true, false]);
        assert_eq!(matches(json!([]), json!([])), [true, true]);
        assert_eq!(matches(json!([[0.1 + 0.2, null, -0.0]]), json!([[0.3, null, 0]])), [true, true]);
        // The first column that fits is the wrong partner.
        assert_eq!(matches(json!([[1, 2, "x"], [2, 1, "y"]]), json!([[2, 1, "x"], [1, 2, "y"]])), [true, true]);
    }

    #[test]
    fn other_rows_never_match() {
        for given in [
            json!([["a", 1], ["b", 2]]),
            json!([["a", 1], ["a", 1], ["b", 2]]),
            json!([["a", 2], ["b", 1], ["b", 2]]),
            json!([[1, "a"], ["b", 2], ["b", 2]]),
            json!([["a", "1"], ["b", "2"], ["b", "2"]]),
            json!([["a", 1, 1], ["b", 2, 2], ["b", 2, 2]]),
            json!([]),
        ] {
            assert_eq!(matches(given.clone(), json!([["a", 1], ["b", 2], ["b", 2]])), [false; 2], "{given}");
        }
        assert_eq!(matches(json!([[9007199254740993_u64]]), json!([[9007199254740992_u64]])), [false; 2]);
    }
}
