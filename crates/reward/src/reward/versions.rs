//! Stored versions, and what they have to do with a reward that has just been read.

use anyhow::{Context, Result};
use rollbook_query::Script;
use rollbook_store::rows::{Language, RewardVersionRow};
use serde_json::json;

use super::{How, Reward, Terms};

/// A stored version that is written in SQL.
struct StoredSql {
    script: Script,
    terms: Terms,
}

impl StoredSql {
    fn of(row: &RewardVersionRow) -> Option<Self> {
        let terms: Terms = serde_json::from_str(&row.settings).ok().filter(|_| row.language == Language::Sql)?;
        let place = format!("the stored {}@{}", row.reward_name, row.reward_version);
        let script =
            Script { name: row.reward_name.clone(), params: terms.params.clone(), ..Script::new(&place, &row.text) };
        Some(Self { script, terms })
    }

    /// Whether running it now gives what it gave as `version`.
    fn still_is(&self, version: &str) -> bool {
        self.script.has_version(&json!(self.terms), version)
    }
}

impl Reward {
    /// A version from the store. Only plain SQL is run again: a program in a shared bucket is not ours to run.
    pub fn stored(row: &RewardVersionRow) -> Result<Self> {
        let name = row.reward_name.clone();
        let version = row.reward_version.clone();
        let place = format!("the stored {name}@{version}");
        let terms: Terms = serde_json::from_str(&row.settings).context(place.clone())?;
        let runnable = StoredSql::of(row).filter(|sql| sql.terms.uses.is_empty() && sql.still_is(&version));
        let how = runnable.map_or(How::Stored, |sql| How::Sql(sql.script));
        Ok(Self { name, version, place, terms, language: row.language, text: row.text.clone(), how, uses: Vec::new() })
    }

    /// Takes the version of the first of `stored` that gives the same scores. Release d311aea hashed comments and
    /// spacing, so its versions are found by their code.
    pub fn adopt_version(&mut self, stored: &[RewardVersionRow]) {
        if !matches!(self.how, How::Sql(_)) {
            return;
        }
        self.uses.iter_mut().for_each(|used| used.adopt_version(stored));
        self.settle_version();
        let is_same = |row: &&RewardVersionRow| {
            let sql = StoredSql::of(row).filter(|sql| self.has_code(sql) && sql.terms.uses == self.terms.uses);
            sql.is_some_and(|sql| sql.still_is(&row.reward_version))
        };
        if let Some(row) = stored.iter().find(is_same) {
            self.version.clone_from(&row.reward_version);
            // If another run comes to store this version, its text must be the one that was hashed.
            self.text.clone_from(&row.text);
        }
    }

    /// Whether the user has changed nothing since `version`. If the versions differ even so, rollbook has corrected
    /// a function or a view that it uses.
    pub fn has_source_of(&self, version: &str, stored: &[RewardVersionRow]) -> bool {
        let sql = stored.iter().find(|row| row.reward_version == version).and_then(StoredSql::of);
        let uses_the_same = |sql: &StoredSql| {
            let is_same =
                |used: &Self| sql.terms.uses.get(&used.name).is_some_and(|then| used.has_source_of(then, stored));
            sql.terms.uses.len() == self.uses.len() && self.uses.iter().all(is_same)
        };
        self.version == version || sql.is_some_and(|sql| self.has_code(&sql) && uses_the_same(&sql))
    }

    /// Whether it has the same code and terms, apart from the versions that it uses.
    fn has_code(&self, stored: &StoredSql) -> bool {
        let own_terms = Terms { uses: stored.terms.uses.clone(), ..self.terms.clone() };
        matches!(&self.how, How::Sql(script) if json!(own_terms) == json!(stored.terms) && script.code() == stored.script.code())
    }
}
