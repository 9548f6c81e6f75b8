//! The shipped pipeline for Spider, played by a scripted chat endpoint.

use serde_json::{Value, json};

use crate::checks::findings;
use crate::crossing::Crossing;
use crate::folder::{assert_says, finish};
use crate::server::{Answer, serve};
use crate::support::{items, read_json, repository};

/// A folder with the pipeline, and a place for its data.
fn project() -> Crossing {
    let crossing = Crossing::new();
    for name in ["pipelines/spider.toml", "pipelines/spider-likeness.sql"] {
        crossing.write(name, std::fs::read(repository().join(name)).unwrap());
    }
    crossing.write("data/.keep", "");
    crossing
}

#[test]
fn missing_data_says_where_to_get_it() {
    assert_says(
        &project().fails("prepare pipelines/spider.toml", 2),
        &["dev.json is missing", "yale-lily.github.io/spider"],
    );
}

#[test]
#[ignore = "reads Spider, which is not ours to ship, from ROLLBOOK_SPIDER"]
fn a_repaired_gold_query_is_right_on_every_held_out_question_and_ends_the_episode() {
    let crossing = project();
    let spider = std::path::PathBuf::from(std::env::var("ROLLBOOK_SPIDER").unwrap());
    std::os::unix::fs::symlink(spider.canonicalize().unwrap(), crossing.path("data/spider")).unwrap();
    let questions = read_json(spider.join("dev.json"));
    // It fails first. On one database it then finds a row too many.
    let url = serve(move |request| {
        let sent = serde_json::from_slice::<Value>(&request.body).unwrap()["messages"].take();
        let asked = sent[1]["content"].as_str().unwrap().split_once("Question: ").unwrap().1;
        let task = items(&questions).iter().find(|task| task["question"] == asked).unwrap();
        let gold = task["query"].as_str().unwrap().trim_end_matches([';', ' ']);
        let query = match (items(&sent).len(), task["db_id"] == "singer") {
            (2, _) => "select nothing".to_owned(),
            (_, true) => "select 'other' union all select 'rows'".to_owned(),
            _ => gold.to_owned(),
        };
        let call = json!({"id": "1", "type": "function", "function": {"name": "query", "arguments": json!({"query": query}).to_string()}});
        Answer::json(200, json!({"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}))
    });
    let flags = format!(
        "--set model.name=../model --set sampler.kind=chat --set sampler.model=m --set sampler.url={url} --set eval.group_size=1"
    );
    let (_, log) = finish(&mut crossing.command(&format!("run pipelines/spider.toml --steps 0 {flags}")), 0);
    assert_says(&log, &["639 train, 113 val and 220 test tasks"]);
    assert_eq!(crossing.rows("select distinct stop_reason, turn_count from rollouts"), json!([["completed", 2]]));
    assert_eq!(crossing.success("test", "base"), 1.0);
    assert!((crossing.success("val", "base") - 83.0 / 113.0).abs() < 1e-9);
    let divided = "select json_get_str(input, 'db_id') from tasks group by 1 having count(distinct split) > 1";
    assert_eq!(crossing.rows(divided), json!([]));
    assert_eq!(crossing.number("select count(*) from tasks where lower(prompt || input) like '%select %from %'"), 0.0);
}

#[test]
#[ignore = "reads Spider, which is not ours to ship, from ROLLBOOK_SPIDER"]
fn check_finds_the_questions_that_an_empty_or_zero_result_passes() {
    let crossing = project();
    let spider = std::path::PathBuf::from(std::env::var("ROLLBOOK_SPIDER").unwrap());
    std::os::unix::fs::symlink(spider.canonicalize().unwrap(), crossing.path("data/spider")).unwrap();
    let url = serve(|_| Answer::json(200, json!({"choices": [{"message": {"role": "assistant", "content": "No."}}]})));
    let flags = format!(
        "--set model.name=../model --set sampler.kind=chat --set sampler.model=m --set sampler.url={url} --set eval.group_size=1"
    );
    let found = &findings(&crossing, &format!("check pipelines/spider.toml {flags}"), 3)["lazy_policies"];
    println!("{}", found["summary"]);
    assert_eq!(found["severity"], "warning");
    for (query, rows) in [("select 1 where 1 = 0", "[]"), ("select 0", "[[0]]")] {
        let sql = format!(
            "select array_agg(task_id order by task_id) from tasks where json_get_json(expected, 'rows') = '{rows}'"
        );
        assert_eq!(found["evidence"][format!("calling `query` with `{query}`")], crossing.rows(&sql)[0][0]);
    }
}
