//! Findings, comparisons and reports.

mod compare;
mod diagnosis;
#[doc(hidden)]
mod graded;
mod mlflow;
mod promote;
mod report;
#[doc(hidden)]
mod settings;
#[doc(hidden)]
mod stored;

pub use compare::Paired;
pub use diagnosis::Finding;
pub use mlflow::Tracking;
pub use promote::promote;
pub use report::report;

#[doc(hidden)]
pub use {
    diagnosis::{MAX_EXAMPLES, check_rules, diagnose, rules},
    graded::graded,
    settings::{DiagnoseSettings, MlflowSettings},
    stored::{keep_findings, stored_findings},
};
