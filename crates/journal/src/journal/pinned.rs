//! Holds a run to what it began with.

use anyhow::{Result, bail};
use rollbook_core::BadInput;

use super::Journal;
use crate::event::Event;
use crate::pins::{Pin, Pins};

impl Journal {
    pub fn pins(&self) -> Option<&Pins> {
        self.events.iter().find_map(|event| if let Event::Prepare { pins, .. } = event { Some(pins) } else { None })
    }

    pub fn is_prepared(&self) -> bool {
        self.pins().is_some()
    }

    /// Gives the label of its pipeline's evaluation.
    pub fn own_evaluation(&self) -> Option<&str> {
        self.pins()?.get(&Pin::Evaluation).map(String::as_str)
    }

    pub fn check_pins(&self, now: &Pins) -> Result<()> {
        now.iter().try_for_each(|(&pin, value)| self.check_pin(pin, value))
    }

    /// Refuses to continue a run under something other than it started with.
    pub fn check_pin(&self, pin: Pin, now: &str) -> Result<()> {
        // A generated run has no pipeline, and so pins nothing.
        let Some(pins) = self.pins().filter(|pins| !pins.is_empty()) else { return Ok(()) };
        match pins.get(&pin) {
            Some(then) if then == now => Ok(()),
            Some(then) => Err(self.changed(pin, then, now)),
            None => bail!("the first commit of the run {} is damaged: it does not record {pin}", self.run()),
        }
    }

    /// Refuses other settings of the warm-up than those that it was made with.
    pub fn check_warm_up(&self, now: &str) -> Result<()> {
        self.events.iter().try_for_each(|event| match event {
            Event::Sft { settings } if settings != now => Err(self.changed("[sft]", settings, now)),
            _ => Ok(()),
        })
    }

    fn changed(&self, what: impl std::fmt::Display, then: &str, now: &str) -> anyhow::Error {
        let advice = "change it back, or start a new run with `--set name=...`";
        BadInput(format!("{what} changed since the run `{}` began, from {then} to {now}; {advice}", self.run())).into()
    }
}
