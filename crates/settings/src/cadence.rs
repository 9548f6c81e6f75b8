//! When a scheduled stage is called.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Local, TimeZone};
use croner::Cron;
use rollbook_core::{BlameInput, refuse};
use rollbook_journal::Stage;

use crate::settings::ScheduleSettings;

const SHORTEST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub enum Cadence {
    Every(Duration),
    Cron(Box<Cron>),
}

impl Cadence {
    /// `None` for a stage that is off.
    pub fn of(stage: Stage, settings: &ScheduleSettings) -> Result<Option<Self>> {
        let text = match stage {
            Stage::Prepare => &settings.prepare,
            Stage::Sft => &settings.sft,
            Stage::Rollout => &settings.rollout,
            Stage::Score => &settings.score,
            Stage::Advantage => &settings.advantage,
            Stage::Train => &settings.train,
            Stage::Eval => &settings.eval,
            Stage::Diagnose => &settings.diagnose,
        };
        let forms = "an interval such as \"30s\", a cron line such as \"0 2 * * *\", or \"off\"";
        Self::parse(text.trim()).blame(format!("schedule.{stage} is `{text}`, and must be {forms}"))
    }

    fn parse(text: &str) -> Result<Option<Self>> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        match humantime::parse_duration(text) {
            Ok(interval) if (SHORTEST..=LONGEST).contains(&interval) => Ok(Some(Self::Every(interval))),
            Ok(_) => refuse!("an interval is from 10 ms to a year"),
            Err(cause) if !text.contains([' ', '@']) => Err(cause.into()),
            Err(_) => {
                let cron: Cron = text.parse()?;
                cron.find_next_occurrence(&Local::now(), false).blame("it never comes")?;
                Ok(Some(Self::Cron(Box::new(cron))))
            }
        }
    }

    /// When to call a stage that is free at `now`, and whose last call took `took`. The times that passed
    /// during that call are not made up for.
    pub fn next<Z: TimeZone>(&self, now: DateTime<Z>, took: Option<Duration>) -> Result<DateTime<Z>> {
        Ok(match self {
            Self::Every(interval) => now + took.map_or(Duration::ZERO, |took| interval.saturating_sub(took)),
            Self::Cron(cron) => cron.find_next_occurrence(&now, false)?,
        })
    }
}

/// The least rest after this many failures in a row.
pub fn backoff(failures: u32) -> Duration {
    failures
        .checked_sub(1)
        .map_or(Duration::ZERO, |doublings| Duration::from_secs(1 << doublings.min(20)))
        .min(LONGEST_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(text: &str, now: &str, took: Option<u64>) -> String {
        let cadence = Cadence::parse(text).unwrap().unwrap();
        let now = DateTime::parse_from_rfc3339(now).unwrap();
        cadence.next(now, took.map(Duration::from_secs)).unwrap().to_rfc3339()
    }

    #[test]
    fn an_interval_counts_from_the_start_of_a_call_and_a_cron_line_skips_what_it_missed() {
        let friday = "2027-01-01T02:00:00+09:00";
        assert_eq!(next("1m 30s", friday, None), friday);
        assert_eq!(next("1m 30s", friday, Some(20)), "2027-01-01T02:01:10+09:00");
        assert_eq!(next("1m 30s", friday, Some(200)), friday);
        assert_eq!(next("0 2 * * MON-FRI", friday, Some(200_000)), "2027-01-04T02:00:00+09:00");
        assert_eq!(next("@hourly", friday, None), "2027-01-01T03:00:00+09:00");
        for wrong in ["5", "0s", "61 * * * *", "0 0 30 2 *", "every day", ""] {
            assert!(Cadence::parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_backoff_doubles_up_to_five_minutes() {
        assert_eq!([0, 1, 2, 5, 10, u32::MAX].map(|failures| backoff(failures).as_secs()), [0, 1, 2, 16, 300, 300]);
    }
}
