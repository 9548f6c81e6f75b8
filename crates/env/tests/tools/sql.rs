//! Tools that are SQL, with and without state.

use std::sync::Barrier;

use anyhow::Result;
use rollbook_core::CallStatus;
use rollbook_env::{Environment, Outcome};
use serde_json::{Value, json};

use crate::{assert_fails, call, environment, task};

const LOOKUP: &str = "select id, price from orders where id = :id";

fn shop_with(mut settings: Value, price: Value) -> Result<Environment> {
    settings["fixtures"] = json!({"orders": {"path": "", "columns": {"id": "text", "price": "real"}}});
    for tool in settings["tools"].as_object_mut().unwrap().values_mut().filter(|tool| tool["run"].is_null()) {
        tool["parameters"] = json!({"properties": {"id": {"type": "string"}}});
    }
    settings["tools"].as_object_mut().unwrap().values_mut().for_each(|tool| tool["description"] = "".into());
    environment(settings, json!([{"id": "007", "price": price}]))
}

fn shop(sql: &str, price: Value) -> Result<Environment> {
    shop_with(json!({"tools": {"find": {"sql": sql}}}), price)
}

/// Makes the same call twice in one episode.
fn find(environment: &Environment, number: usize, id: impl Into<Value>) -> [Outcome; 2] {
    let task = task(number);
    let arguments = json!({"id": id.into()});
    let mut session = environment.start(&task).unwrap();
    [(); 2].map(|()| call(&mut session, "find", arguments.clone()))
}

#[test]
fn arguments_are_values_and_never_sql() {
    let environment = shop(LOOKUP, json!("12.50")).unwrap();
    assert_eq!(find(&environment, 0, "007")[0].text, r#"[{"id":"007","price":12.5}]"#);
    for id in ["7", "' or 1 = 1 --"] {
        assert_eq!(find(&environment, 0, id)[0].text, "[]");
    }
}

#[test]
fn validation_can_be_turned_off() {
    for (validate, status) in [(true, CallStatus::InvalidArguments), (false, CallStatus::Ok)] {
        let environment =
            shop_with(json!({"validate": validate, "tools": {"find": {"sql": LOOKUP}}}), json!(1)).unwrap();
        assert_eq!(find(&environment, 0, 7)[0].status, status);
    }
}

#[test]
fn faults_strike_their_share_of_tasks_alike_in_every_episode() {
    for (rate, status, expected) in
        [("busy_rate", CallStatus::Busy, [170..230, 0..1]), ("error_rate", CallStatus::Error, [170..230, 170..230])]
    {
        let environment = shop_with(json!({"tools": {"find": {"sql": LOOKUP, rate: 0.4}}}), json!(1)).unwrap();
        let outcomes: Vec<_> = (0..500).map(|task| find(&environment, task, "007")).collect();
        assert!(
            (0..2).all(|nth| expected[nth].contains(&outcomes.iter().filter(|own| own[nth].status == status).count())),
            "{rate}"
        );
        assert!((0..500).all(|task| find(&environment, task, "007") == outcomes[task]));
    }
}

#[test]
fn what_an_argument_breaks_goes_back_to_the_model() {
    let endless = "with recursive n(i) as (select :id union all select i from n) select i from n";
    for (sql, cause) in [("select json(:id)", "malformed JSON"), (endless, "is over")] {
        let [outcome, _] = find(&shop(sql, json!(1)).unwrap(), 0, "{".repeat(100));
        assert_fails(outcome, cause);
    }
}

#[test]
fn mistakes_in_a_declaration_are_refused_by_place_and_cause() {
    for (sql, price, cause) in [
        ("select 1; commit", json!(1), "environment.tools.find: not authorized"),
        ("select * from order_", json!(1), "no such table"),
        ("select :idd", json!(1), "did you mean `id`?"),
        ("select ?", json!(1), "must name its parameters"),
        (LOOKUP, json!("12,50"), "file, line 1: cannot store TEXT value in REAL column orders.price"),
    ] {
        let error = format!("{:#}", shop(sql, price).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
    let misspelt =
        shop_with(json!({"task_setup": "delete from orders where id = :idd", "tools": {}}), json!(1)).unwrap();
    assert!(misspelt.check(&[task(1)]).unwrap_err().to_string().contains("did you mean `id`?"));
    assert!(
        shop_with(json!({"tools": {"find": {}}}), json!(1)).err().unwrap().to_string().contains("nothing can answer")
    );
}

#[test]
fn the_fingerprint_follows_the_data_and_not_its_spelling() {
    let fingerprint = |sql, price| shop(sql, price).unwrap().fingerprint().to_owned();
    assert_eq!(fingerprint(LOOKUP, json!("12.50")), fingerprint(LOOKUP, json!(12.5)));
    assert_ne!(fingerprint(LOOKUP, json!(13)), fingerprint(LOOKUP, json!(12.5)));
    assert_ne!(fingerprint("select 1", json!(12.5)), fingerprint(LOOKUP, json!(12.5)));
}

#[test]
fn a_thousand_concurrent_episodes_see_only_their_own_writes() {
    let tools = json!({
        "raise": {"sql": "update orders set price = price + 1; insert into orders values (:id, 0)"},
        "find": {"sql": "select group_concat(id) as ids, sum(price) as total from orders", "one_row": true},
    });
    let environment =
        shop_with(json!({"task_setup": "insert into orders values ('task ' || :id, 10)", "tools": tools}), json!(1))
            .unwrap();
    let all = Barrier::new(1024);
    std::thread::scope(|scope| {
        for number in 0..1024 {
            let environment = &environment;
            let all = &all;
            scope.spawn(move || {
                let task = task(number);
                let mut session = environment.start(&task).unwrap();
                let changed = call(&mut session, "raise", json!({"id": format!("own {number}")}));
                all.wait();
                assert_eq!(changed.text, r#"{"changed":1}"#);
                assert_eq!(
                    call(&mut session, "find", json!({})).text,
                    json!({"ids": format!("007,task {number},own {number}"), "total": 13.0}).to_string()
                );
                let state: Value = serde_json::from_str(&session.finish().unwrap().unwrap()).unwrap();
                assert_eq!(state["orders"][2], json!({"id": format!("own {number}"), "price": 0.0}));
            });
        }
    });
}

#[test]
fn a_call_that_fails_part_of_the_way_changes_nothing() {
    let tools = json!({"find": {"sql": "delete from orders; select json(:id)"}});
    let environment =
        shop_with(json!({"tools": tools, "final_state": {"left": "select count(*) as n from orders"}}), json!(1))
            .unwrap();
    let task = task(0);
    for (id, left) in [("{", 1), ("1", 0)] {
        let mut session = environment.start(&task).unwrap();
        call(&mut session, "find", json!({"id": id}));
        assert_eq!(session.finish().unwrap(), Some(json!({"left": [{"n": left}]}).to_string()));
    }
}

#[test]
fn the_agents_own_sql_reaches_no_file_and_writes_only_if_allowed() {
    let tools = json!({"read": {"run": "sql"}, "write": {"run": "sql", "writes": true}});
    let environment = shop_with(json!({"tools": tools, "max_call_seconds": 0.3}), json!(2)).unwrap();
    let task = task(0);
    let folder = tempfile::tempdir().unwrap();
    let mut session = environment.start(&task).unwrap();
    let mut run = |tool, query: &str| call(&mut session, tool, json!({"query": query}));
    assert_eq!(run("read", "select price * 2 as twice from orders;").text, r#"{"columns":["twice"],"rows":[[4.0]]}"#);
    assert_eq!(run("read", "pragma table_info(orders)").status, CallStatus::Ok);
    assert_fails(run("read", "delete from orders"), "not authorized");
    assert_fails(run("read", "selec 1"), "syntax error");
    let file = folder.path().join("out.db").display().to_string();
    for query in [
        &format!("attach '{file}' as out"),
        &format!("vacuum into '{file}'"),
        "pragma max_page_count = 1e9",
        "commit",
        "drop table orders",
        "select load_extension('x')",
    ] {
        assert_fails(run("write", query), "");
    }
    assert_fails(
        run(
            "write",
            "delete from orders; with recursive n(i) as (select 1 union all select i from n) select max(i) from n",
        ),
        "out of time",
    );
    assert_eq!(run("write", "update orders set price = 3").text, r#"{"changed":1}"#);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    assert_eq!(session.finish().unwrap().unwrap(), r#"{"orders":[{"id":"007","price":3.0}]}"#);
}

#[test]
fn the_agents_own_sql_cannot_build_values_that_outlast_its_time() {
    let environment = environment(json!({"tools": {"ask": {"description": "", "run": "sql"}}}), json!([])).unwrap();
    let task = task(1);
    let query = "select instr(hex(zeroblob(600000)), hex(zeroblob(150000)) || '1')";
    assert_fails(call(&mut environment.start(&task).unwrap(), "ask", json!({"query": query})), "too big");
}

#[test]
fn a_runaway_query_on_a_shared_database_holds_up_no_other_episode() {
    let settings = json!({"setup": "create table t as select 7 as n", "max_call_seconds": 3, "tools": {"query": {"description": "d", "run": "sql"}}});
    let environment = environment(settings, json!([])).unwrap();
    let ask = |sql: &str| {
        let task = task(0);
        let mut session = environment.start(&task).unwrap();
        call(&mut session, "query", json!({"query": sql}))
    };
    std::thread::scope(|scope| {
        let runaway =
            scope.spawn(|| ask("with recursive c(n) as (select 1 union all select n from c) select count(*) from c"));
        let mut answered = 0;
        std::thread::sleep(std::time::Duration::from_millis(500));
        while !runaway.is_finished() {
            assert_eq!(ask("select n from t").text, r#"{"columns":["n"],"rows":[[7]]}"#);
            answered += usize::from(!runaway.is_finished());
        }
        assert!(answered > 10 && runaway.join().unwrap().text.contains("out of time"));
    });
}
