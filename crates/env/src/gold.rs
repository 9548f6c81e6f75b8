//! A task's gold query, run on the database that its episodes start from.

use anyhow::{Result, bail};
use rollbook_core::{Record, Task};
use serde_json::{Value, json};

use crate::database::Job;
use crate::sql_tools::setup_allowance;
use crate::{Allowance, Environment};

impl Environment {
    /// The expected answer of a task that `query` solves, or else why the query gives none.
    pub fn gold_answer(&self, task: &Task, query: &str) -> Result<Result<Value, String>> {
        let no_values = Record::new();
        let job = Job { may_write: Some(false), ..Job::trusted(query, &no_values) };
        Ok(match self.sql.episode(task)?.run(job, setup_allowance(self.result_bytes))? {
            Ok(table) if table.columns.is_empty() => Err("it is no query".to_owned()),
            Ok(table) => Ok(json!({"gold_query": query, "rows": table.rows, "ordered": orders_its_rows(query)})),
            // Unlike the other faults, this one might not happen again.
            Err(told) if told == Allowance::out_of_time() => {
                bail!("the gold query of the task `{}` does not end", task.task_id)
            }
            Err(told) => {
                Err(serde_json::from_str::<Value>(&told.text)?["error"].as_str().unwrap_or_default().to_owned())
            }
        })
    }
}

/// Whether it has an `ORDER BY` of its own, outside subqueries, windows, quotes and comments.
fn orders_its_rows(query: &str) -> bool {
    const SKIPPED: [(&str, &str); 6] = [("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]"), ("--", "\n"), ("/*", "*/")];
    let mut outermost = String::new();
    let mut depth = 0_usize;
    let mut rest = query;
    while let Some(character) = rest.chars().next() {
        if let Some((open, close)) = SKIPPED.iter().find(|(open, _)| rest.starts_with(open)) {
            rest = rest[open.len()..].split_once(close).map_or("", |(_, after)| after);
            outermost.push(' ');
            continue;
        }
        depth = (depth + usize::from(character == '(')).saturating_sub(usize::from(character == ')'));
        let is_in_a_word = depth == 0 && (character.is_alphanumeric() || character == '_');
        outermost.push(if is_in_a_word { character.to_ascii_lowercase() } else { ' ' });
        rest = &rest[character.len_utf8()..];
    }
    Vec::from_iter(outermost.split_whitespace()).windows(2).any(|pair| pair == ["order", "by"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_outermost_order_counts() {
        for query in ["select a from t ORDER\n  BY a", "select ')' from (select 1)order/* so */by(1)"] {
            assert!(orders_its_rows(query), "{query}");
        }
        for query in [
            "select a from t where b = (select b from t order by c limit 1)",
            "select rank() over (order by a), 'order by' from t -- order by",
            "select [order by] from t group by work_order",
        ] {
            assert!(!orders_its_rows(query), "{query}");
        }
    }
}
