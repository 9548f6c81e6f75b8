//! Progress on standard error: bars on a terminal, and occasional lines in a log.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use rollbook_core::one_line;
use rollbook_pipeline::Progress;

const LOG_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Console {
    pub bars: MultiProgress,
    activities: Mutex<HashMap<String, Activity>>,
}

struct Activity {
    bar: ProgressBar,
    started: Instant,
    /// What was done before this process began, which says nothing of its speed.
    done_before: u64,
    logged: Instant,
}

impl Console {
    fn start(&self, name: &str, done: u64) -> Activity {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {pos}/{len}{msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            self.bars.add(ProgressBar::no_length().with_style(style.progress_chars("=> ")).with_prefix(one_line(name)));
        Activity { bar, started: Instant::now(), done_before: done, logged: Instant::now() }
    }
}

impl Progress for Console {
    fn advance(&self, name: &str, done: u64, total: u64) {
        let mut activities = self.activities.lock().unwrap_or_else(PoisonError::into_inner);
        if done >= total {
            activities.remove(name).inspect(|finished| finished.bar.finish_and_clear());
            return;
        }
        let activity = activities.entry(name.to_owned()).or_insert_with(|| self.start(name, done));
        let left = match done.saturating_sub(activity.done_before) {
            0 => String::new(),
            finished => time_left(activity.started.elapsed().mul_f64((total - done) as f64 / finished as f64)),
        };
        if self.bars.is_hidden() && activity.logged.elapsed() >= LOG_INTERVAL {
            activity.logged = Instant::now();
            self.note(&format!("{name}: {done} of {total}{left}"));
        }
        activity.bar.set_length(total);
        activity.bar.set_position(done);
        activity.bar.set_message(left);
    }

    fn note(&self, line: &str) {
        print_line(&self.bars, line);
    }
}

pub(crate) fn print_line(bars: &MultiProgress, line: &str) {
    // A closed standard error is no reason to stop training.
    bars.suspend(|| writeln!(io::stderr(), "{}", one_line(line)).ok());
}

fn time_left(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..100 => format!(", about {seconds} s left"),
        seconds @ ..6000 => format!(", about {} min left", (seconds + 30) / 60),
        seconds => format!(", about {:.1} h left", seconds as f64 / 3600.0),
    }
}
