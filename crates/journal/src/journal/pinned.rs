//! Holds a run to what it began with.

use std::fmt::{self, Display};

use anyhow::{Result, bail};
use rollbook_core::refuse;

use super::Journal;
use crate::event::Event;
use crate::pins::{Pin, Pins};

/// Something has changed that a run cannot go on under. Whoever knows the command line adds the way forward.
#[derive(Debug)]
pub struct NeedsFork {
    pub change: String,
    /// Whether not even the run's adapter means anything under the change, so that only a new run will do.
    pub voids_policies: bool,
}

impl Display for NeedsFork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.change)
    }
}

impl std::error::Error for NeedsFork {}

impl Journal {
    pub fn pins(&self) -> Option<&Pins> {
        self.events.iter().find_map(|event| if let Event::Prepare { pins, .. } = event { Some(pins) } else { None })
    }

    pub fn is_prepared(&self) -> bool {
        self.pins().is_some()
    }

    /// Whether the run or an ancestor began with that value.
    pub fn has_pinned(&self, pin: Pin, value: &str) -> bool {
        self.lineage().any(|run| run.pins().and_then(|pins| pins.get(&pin)).is_some_and(|then| then == value))
    }

    /// The evaluation comes last, so that nobody is told to accept it in a run that cannot go on.
    pub fn check_pins(&self, now: &Pins) -> Result<()> {
        let mut pins = Vec::from_iter(now);
        pins.sort_by_key(|(pin, _)| **pin == Pin::Evaluation);
        pins.into_iter().try_for_each(|(&pin, value)| self.check_pin(pin, value))
    }

    /// Refuses to continue a run under something other than it started with.
    pub fn check_pin(&self, pin: Pin, now: &str) -> Result<()> {
        // A generated run has no pipeline, and so pins nothing.
        let Some(pins) = self.pins().filter(|pins| !pins.is_empty()) else { return Ok(()) };
        let then = if pin == Pin::Evaluation { self.own_evaluation() } else { pin.among(pins) };
        match then {
            Some(then) if then == now => Ok(()),
            Some(then) if pin == Pin::Evaluation => refuse!(
                "the evaluation changed: the run `{}` has {then}, and the pipeline now has {now}. Change it back, or pass \
                 --accept-evaluation to score every stored held-out rollout again",
                self.run()
            ),
            Some(then) => Err(self.changed(pin, then, now, pin.voids_policies())),
            None => bail!("the first commit of the run {} is damaged: it does not record {pin}", self.run()),
        }
    }

    /// Refuses other settings of the warm-up than those that it was made with, as `is_same` tells them apart.
    pub fn check_warm_up(&self, now: &str, is_same: impl Fn(&str) -> bool) -> Result<()> {
        self.events.iter().try_for_each(|event| match event {
            Event::Sft { settings } if !is_same(settings) => Err(self.changed("[sft]", settings, now, false)),
            _ => Ok(()),
        })
    }

    fn changed(&self, what: impl Display, then: &str, now: &str, voids_policies: bool) -> anyhow::Error {
        let change = format!("{what} changed since the run `{}` began, from {then} to {now}", self.run());
        NeedsFork { change, voids_policies }.into()
    }
}
