//! Tools that are SQLite queries.

#![allow(clippy::unwrap_used)]

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{CallStatus, Task, ToolCall};
use rollbook_env::{Environment, Outcome, SqliteEnvironment};
use serde_json::{Value, json};

const LOOKUP: &str = "select id, price from orders where id = :id";

fn shop(sql: &str, busy_rate: f64, price: Value) -> Result<SqliteEnvironment> {
    let settings = json!({
        "fixtures": {"orders": {"path": "", "columns": {"id": "text", "price": "real"}}},
        "tools": {"find": {"description": "", "sql": sql, "busy_rate": busy_rate, "parameters": {"properties": {"id": {"type": "string"}}}}},
    });
    let row = json!({"id": "007", "price": price}).as_object().unwrap().clone();
    SqliteEnvironment::new(&serde_json::from_value(settings)?, 0, |_| {
        Ok(vec![("orders.csv, line 2".into(), row.clone())])
    })
}

/// Makes the same call twice in one episode.
fn find(environment: &SqliteEnvironment, task: usize, id: &str) -> [Outcome; 2] {
    let mut session =
        environment.start(&Task { task_id: task.to_string(), system: None, prompt: String::new() }).unwrap();
    let call = ToolCall { name: "find".into(), arguments: json!({"id": id}).as_object().unwrap().clone() };
    [(); 2].map(|()| session.call(&call, Instant::now() + Duration::from_secs(3600)).unwrap())
}

#[test]
fn arguments_are_values_and_never_sql() {
    let environment = shop(LOOKUP, 0.0, json!("12.50")).unwrap();
    assert_eq!(find(&environment, 0, "007")[0].text, r#"[{"id":"007","price":12.5}]"#);
    for id in ["7", "' or 1 = 1 --"] {
        assert_eq!(find(&environment, 0, id)[0].text, "[]");
    }
}

#[test]
fn a_share_of_tasks_is_busy_once_in_every_episode() {
    let environment = shop(LOOKUP, 0.4, json!(1)).unwrap();
    let outcomes: Vec<_> = (0..500).map(|task| find(&environment, task, "007")).collect();
    assert!((170..230).contains(&outcomes.iter().filter(|[first, _]| first.status == CallStatus::Busy).count()));
    assert!(outcomes.iter().all(|[_, second]| second.status == CallStatus::Ok));
    assert!((0..500).all(|task| find(&environment, task, "007") == outcomes[task]));
}

#[test]
fn what_an_argument_breaks_goes_back_to_the_model() {
    let endless = "with recursive n(i) as (select :id union all select i from n) select i from n";
    for (sql, cause) in [("select json(:id)", "malformed JSON"), (endless, "is over")] {
        let [outcome, _] = find(&shop(sql, 0.0, json!(1)).unwrap(), 0, &"{".repeat(100));
        assert!(outcome.status == CallStatus::Error && outcome.text.contains(cause), "{outcome:?}");
    }
}

#[test]
fn mistakes_in_a_declaration_are_refused_by_place_and_cause() {
    for (sql, price, cause) in [
        ("delete from orders returning id", json!(1), "environment.tools.find: sql must be a query"),
        ("select 1; delete from orders", json!(1), "environment.tools.find"),
        ("select * from order_", json!(1), "no such table"),
        ("select :idd", json!(1), "did you mean `id`?"),
        ("select ?", json!(1), "must name its parameters"),
        (LOOKUP, json!("12,50"), "orders.csv, line 2: cannot store TEXT value in REAL column orders.price"),
    ] {
        let error = format!("{:#}", shop(sql, 0.0, price).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_fingerprint_follows_the_data_and_not_its_spelling() {
    let fingerprint = |sql, price| shop(sql, 0.0, price).unwrap().fingerprint().to_owned();
    assert_eq!(fingerprint(LOOKUP, json!("12.50")), fingerprint(LOOKUP, json!(12.5)));
    assert_ne!(fingerprint(LOOKUP, json!(13)), fingerprint(LOOKUP, json!(12.5)));
    assert_ne!(fingerprint("select 1", json!(12.5)), fingerprint(LOOKUP, json!(12.5)));
}
