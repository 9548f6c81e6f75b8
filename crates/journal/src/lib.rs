//! What a run has done, and has still to do.

#[doc(hidden)]
mod event;
#[doc(hidden)]
mod ids;
#[doc(hidden)]
mod journal;
#[doc(hidden)]
mod labels;
#[doc(hidden)]
mod policy;
mod selection;
mod stage;
mod status;

pub use event::Success;
pub use selection::Selection;
pub use stage::Stage;
pub use status::{Milestone, StageStatus, Status};

#[doc(hidden)]
pub use {
    event::{Derived, EVALUATION_PIN, Event, Limits, Looker, Origin, Pins},
    ids::{Lot, Point, Round},
    journal::{Drawn, Ledger, new_draw_rows},
    labels::{IMPORTED, imported_key, imported_version, label_of, score_key},
    policy::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, OPTIMIZER, PolicyChoice, StoredAdapter},
    status::Expected,
};
