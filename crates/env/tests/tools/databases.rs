//! A SQLite file for each task, and gold queries.

use rusqlite::Connection;
use serde_json::{Value, json};

use crate::{assert_fails, call, environment, task};

/// The files `1.db` and `2.db`, each with its own number in a table. The second has a write-ahead log.
fn with_files(tools: Value) -> (tempfile::TempDir, rollbook_env::Environment) {
    let folder = tempfile::tempdir().unwrap();
    for (number, journal) in [(1, "delete"), (2, "wal")] {
        let sql = format!(
            "pragma journal_mode = {journal}; create table t (n integer references u(m)); create table u (m primary key); insert into t values (null); insert into u values ({number})"
        );
        Connection::open(folder.path().join(format!("{number}.db"))).unwrap().execute_batch(&sql).unwrap();
    }
    let settings = json!({"database": folder.path().join("{{ id }}.db"), "tools": tools});
    (folder, environment(settings, json!([])).unwrap())
}

#[test]
fn each_task_reads_its_own_file_and_no_episode_changes_it() {
    for writes in [false, true] {
        let (folder, environment) = with_files(json!({"query": {"description": "", "run": "sql", "writes": writes}}));
        for number in [1, 2, 2] {
            let task = task(number);
            let mut session = environment.start(&task).unwrap();
            let mut run = |query: &str| call(&mut session, "query", json!({"query": query}));
            assert_eq!(run("select m from u").text, json!({"columns": ["m"], "rows": [[number]]}).to_string());
            assert_fails(run(&format!("attach '{}' as other", folder.path().join("1.db").display())), "not authorized");
            let changed = run("update u set m = 9");
            if writes {
                assert_eq!(
                    session.finish().unwrap().unwrap(),
                    json!({"t": [{"n": null}], "u": [{"m": 9}]}).to_string()
                );
            } else {
                assert_fails(changed, "not authorized");
            }
        }
    }
}

#[test]
fn a_file_is_described_for_the_prompt_and_a_bad_one_is_named() {
    let (folder, environment) = with_files(json!({"count": {"description": "", "sql": "select count(*) from v"}}));
    let described = environment.describe_database(&task(1).input).unwrap().unwrap().variables;
    let first = json!({"name": "t", "columns": ["n"], "types": ["INTEGER"], "foreign_keys": [{"column": "n", "table": "u", "to": "m"}]});
    assert_eq!(described["tables"][0], first);
    assert_eq!(described["schema"], "CREATE TABLE t (n integer references u(m));\nCREATE TABLE u (m primary key);");

    std::fs::write(
        folder.path().join("4.db"),
        "This is text, and long enough to hold the header of a database.".repeat(9),
    )
    .unwrap();
    let cause = |number| format!("{:#}", environment.describe_database(&task(number).input).err().unwrap());
    assert!(cause(3).contains("3.db: No such file") && cause(4).contains("4.db: file is not a database"));
    assert!(
        format!("{:#}", environment.check(&[task(2)]).unwrap_err())
            .contains("2.db: environment.tools.count: no such table")
    );
}

#[test]
fn a_gold_query_gives_its_rows_or_its_fault() {
    let (_folder, environment) = with_files(json!({}));
    let gold = |query| environment.gold_answer(&task(2), query).unwrap();
    let query = "select m from u order by 1";
    assert_eq!(gold(query), Ok(json!({"gold_query": query, "rows": [[2]], "ordered": true})));
    assert_eq!(
        [gold("select x from u"), gold("")],
        ["no such column: x", "it is no query"].map(|cause| Err(cause.to_owned()))
    );
}
