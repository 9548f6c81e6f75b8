//! A script's version, which covers all that decides its result and nothing else.

use std::collections::BTreeSet;

use anyhow::Result;
use datafusion::sql::resolve::resolve_table_references;
use rollbook_core::{Record, fingerprint};
use serde_json::{Value, json};

use crate::depth::{is_deep, on_large_stack};
use crate::dialect::{parse, words};
use crate::errors::explain;
use crate::script::Script;
use crate::views::{GRADED, SCORED_SQL, VIEWS};

/// The functions and operators whose results have been corrected since release d311aea. Raise the number with each correction.
const REVISIONS: [(&str, u32); 2] = [("numeric_match", 2), ("^", 2)];

/// Lists what a query uses that now gives other results than in release d311aea, in itself or through a view.
fn corrections(words: &[String]) -> Record {
    let is_used = |name: &str| match name {
        "^" => words.iter().any(|word| word == name),
        _ => words.windows(2).any(|pair| pair[0].trim_matches(['"', '`']) == name && pair[1] == "("),
    };
    let mut found: Record = REVISIONS
        .into_iter()
        .filter(|(name, _)| is_used(name))
        .map(|(name, revision)| (name.to_owned(), revision.into()))
        .collect();
    for view in VIEWS.iter().filter(|view| words.iter().any(|word| word.trim_matches(['"', '`']) == view.name)) {
        let Some(released) = view.released else { continue };
        let own = self::words(&[view.sql, if view.name == GRADED[0] { SCORED_SQL } else { "" }].concat());
        found.extend(corrections(&own));
        let now = fingerprint(own.into());
        if now != released {
            found.insert(view.name.to_owned(), now.into());
        }
    }
    found
}

impl Script {
    /// A hash of all that decides the script's result: its code and parameters, the functions and views that it uses,
    /// and `settings`. Comments and spacing are no part of it.
    pub fn version(&self, settings: &Value) -> String {
        let code = words(&self.text);
        let corrections = corrections(&code);
        // A shipped script keeps the version that it was released with, so that old and new runs can be compared.
        match self.shipped_text().filter(|shipped| corrections.is_empty() && words(shipped) == code) {
            Some(shipped) => self.released_version(shipped, settings),
            None => fingerprint(
                json!({"code": code, "corrections": corrections, "params": self.params, "settings": settings}),
            ),
        }
    }

    /// Release d311aea hashed the whole text.
    fn released_version(&self, text: &str, settings: &Value) -> String {
        fingerprint(json!({"text": text, "params": self.params, "functions": 1, "settings": settings}))
    }

    /// Whether running the script now gives what it gave when it was stored as `version`.
    #[doc(hidden)]
    pub fn has_version(&self, settings: &Value, version: &str) -> bool {
        let is_as_released =
            version == self.released_version(&self.text, settings) && corrections(&self.code()).is_empty();
        is_as_released || version == self.version(settings)
    }

    /// Gives its tokens, without comments or spacing.
    #[doc(hidden)]
    pub fn code(&self) -> Vec<String> {
        words(&self.text)
    }

    /// Names the tables and views that it reads.
    #[doc(hidden)]
    pub fn tables(&self) -> Result<BTreeSet<String>> {
        let find = || {
            let (tables, _) = resolve_table_references(&parse(&self.text)?, true)?;
            Ok(tables.iter().map(|table| table.table().to_owned()).collect())
        };
        self.check_size()?;
        let tables = is_deep(&self.text).and_then(|is_deep| if is_deep { on_large_stack(|_| find()) } else { find() });
        tables.map_err(|error| explain(error, self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(sql: &str) -> String {
        Script::new("", sql).version(&Value::Null)
    }

    #[test]
    fn only_code_makes_a_version() {
        let plain = version("select a+1 as b, 'x  y' from t");
        assert_eq!(
            plain,
            version("\u{feff}-- numeric_match(a ^ b)\r\nSELECT a + 1 /*! it's */ AS b,\r\n\t'x  y'\rFROM t;\n")
        );
        for other in
            ["select a+2 as b, 'x  y' from t", "select a+1 as b, 'x y' from t", "select a+1 as \"B\", 'x  y' from t"]
        {
            assert_ne!(plain, version(other));
        }
        assert_ne!(version("select 'a'', ''b'"), version("select 'a', 'b'"));
        assert_ne!(version("select '--a'"), version("select '--b'"));
    }

    #[test]
    fn a_correction_reaches_only_the_queries_that_use_what_was_corrected() {
        let corrected = |sql| Vec::from_iter(corrections(&words(sql)).into_iter().map(|(name, _)| name));
        assert_eq!(corrected("select Numeric_Match (a, b), 2^3"), ["numeric_match", "^"]);
        assert_eq!(corrected("select 'numeric_match(^)' as numeric_match, exact_match(a, b)"), [""; 0]);
        // An edit of a view shows here. It is meant to: leave `released` alone, and expect the view's name.
        let views = corrections(&VIEWS.map(|view| view.name.to_owned()));
        assert_eq!(Vec::from_iter(views.keys()), ["graded_rollouts", "graded_groups"]);
    }
}
