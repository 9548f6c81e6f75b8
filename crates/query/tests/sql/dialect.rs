//! The one dialect, and queries that are very deep.

use rollbook_core::BadInput;
use serde_json::{Value, json};

use super::{Shelf, script};

fn value(sql: &str) -> anyhow::Result<Value> {
    let rows = Shelf::new().snapshot().query(&script(sql))?.records()?;
    Ok(rows[0].values().next().unwrap().clone())
}

#[test]
fn a_query_means_the_same_whatever_else_its_text_holds() {
    for (expression, expected) in [
        ("0.5 ^ 2", json!(0.25)),
        ("1 + 2 * 3.0 ^ 2", json!(19.0)),
        ("2 ^ -1", json!(0.5)),
        ("-2.0 ^ 2", json!(-4.0)),
        ("5 # 3", json!(6)),
        ("5#3", json!(6)),
        ("5 #3", json!(6)),
        ("5 xor 3", json!(6)),
        ("4 | 6 & 3", json!(6)),
        ("1_000 + 1", json!(1001)),
        (r#"'{"a": "b"}' ->> 'a' = 'b'"#, json!(true)),
        (r#"'{"a": ["b"]}' -> 'a' ->> 0 || 'c' like 'bc'"#, json!(true)),
        (r#"'{"a": 1}' ? 'a'"#, json!(true)),
        ("'a' || 1 + 2", json!("a3")),
        ("[1, 2, 3][2:3]", json!([2, 3])),
        ("{a: 1}['a']", json!(1)),
        ("1 as `pass@1`,", json!(1)),
        ("* exclude (a) from (select 1 as a, 2 as pass@1)", json!(2)),
        ("1 /*! + 1 */", json!(1)),
    ] {
        for comment in ["", "-- more turns -> less\n"] {
            assert_eq!(value(&format!("{comment}select {expression}")).unwrap(), expected, "{expression}");
        }
    }
}

#[test]
fn a_deep_query_runs_or_is_refused_with_its_place() {
    let words = String::from_iter((0..3000).map(|number| format!(" or text like '%w{number}%'")));
    assert_eq!(value(&format!("select false{words} from (select unnest(['w2999']) as text)")).unwrap(), true);
    assert_eq!(value(&format!("select true{} and null or false", " and true".repeat(99))).unwrap(), json!(null));
    assert_eq!(value(&format!("select 0{}", " + 1".repeat(1000))).unwrap(), 1000);
    for (start, piece) in [
        ("select 0", " + 1"),
        ("select false", " or true"),
        ("select 1", "::int"),
        ("select 1", " union select 1"),
        ("select ", "("),
    ] {
        let error = value(&format!("{start}{}", piece.repeat(50_000))).unwrap_err();
        assert!(error.is::<BadInput>() && error.to_string().starts_with("mine.sql"), "{error:#}");
    }
}
