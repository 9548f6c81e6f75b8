//! The other tools that a pipeline copies its run to.

use rollbook_audit::{send_to_mlflow, send_to_tensorboard};
use rollbook_core::Progress;
use rollbook_journal::Journal;
use rollbook_settings::Settings;

/// Sends each what it lacks. No failure stops training.
pub(crate) fn update(settings: &Settings, journal: &Journal, progress: &dyn Progress) {
    send_to_tensorboard(&settings.tensorboard, journal, progress);
    send_to_mlflow(&settings.mlflow, journal, progress);
}
