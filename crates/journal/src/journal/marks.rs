//! The verdicts that people have given on single rollouts.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use rollbook_store::rows::MarkRow;

use super::Journal;
use crate::event::Event;

impl Journal {
    /// Reads whether each marked rollout is right, by its latest mark.
    pub fn marks(&self) -> Result<BTreeMap<String, bool>> {
        let files = self.without_lost(self.files(|event| matches!(event, Event::Mark { .. })));
        let latest = BTreeMap::from_iter(
            self.store.rows(&files)?.into_iter().map(|row: MarkRow| (row.rollout_id, row.is_right)),
        );
        Ok(latest.into_iter().filter_map(|(rollout_id, is_right)| Some((rollout_id, is_right?))).collect())
    }

    /// Commits a mark. `None` takes the rollout's mark back.
    pub fn mark(&mut self, rollout_id: &str, is_right: Option<bool>) -> Result<()> {
        // Another writer may take the number first.
        loop {
            let number = 1 + self.events.iter().filter(|event| matches!(event, Event::Mark { .. })).count();
            let marked_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            let row = MarkRow {
                run_id: self.run().to_owned(),
                number,
                rollout_id: rollout_id.to_owned(),
                is_right,
                marked_at,
            };
            let mut draft = Event::Mark { number }.draft()?;
            draft.add_rows(&[row])?;
            if self.commit(&draft)? {
                return Ok(());
            }
        }
    }
}
