//! What a run has done, and what it has still to do.
//!
//! Each commit of a run carries one event. A `Journal` reads them, and answers every question that a stage asks: which
//! policies exist, which steps are sampled, which gates are open, and whether the run's pins still hold. [`Status`] sums
//! that up for a person, and a [`Selection`] picks the rollouts that a command works on.
//!
//! A commit returns false, and no error, if another process did the same work first. An event that cannot be read is
//! an error that names its commit, and a changed pin is a `NeedsFork`.

mod changes;
#[doc(hidden)]
mod choice;
#[doc(hidden)]
mod deletion;
#[doc(hidden)]
mod event;
#[doc(hidden)]
mod ids;
#[doc(hidden)]
mod journal;
#[doc(hidden)]
mod labels;
#[doc(hidden)]
mod pins;
mod ranking;
mod selection;
mod stage;
mod standing;
mod status;
mod success;

pub use changes::Change;
pub use selection::Selection;
pub use stage::Stage;
pub use standing::{Process, Standing};
pub use status::{Milestone, StageStatus, Status};
pub use success::Success;
#[doc(hidden)]
pub use {
    changes::describe_revision,
    choice::{FoundPolicy, PolicyChoice},
    deletion::deletable,
    event::{Derived, Event, FindingSource, Limits, Origin},
    ids::{PolicyId, RolloutSet, Round},
    journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, DrawnTasks, Journal, NeedsFork, OPTIMIZER, StoredAdapter},
    labels::{IMPORTED, imported_key, imported_version, label_of, score_key, version_of},
    pins::{Pin, Pins},
    status::Expected,
};
