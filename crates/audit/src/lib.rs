//! What is wrong with a run, and which of its policies to ship.
//!
//! A [`Finding`] comes from a SQL rule over a run's graded rollouts and the behaviours mined from them, or from a check before training. [`Paired`] compares
//! two policies, [`promote`] records a choice, [`report`] writes a page, and [`Tracking`] copies a run to MLflow. All of
//! them need only a store.
//!
//! A rule that cannot run becomes a warning, unless it is a gate. [`promote`] fails with [`rollbook_core::Gated`] while a
//! gate is open.

mod behaviours;
#[doc(hidden)]
pub mod checks;
mod compare;
mod coverage;
mod diagnosis;
mod finding;
mod graded;
mod judged;
mod mlflow;
mod mlflow_login;
mod promote;
mod report;
mod rules;
mod screening;
mod settings;
mod stored;
mod tensorboard;
#[doc(hidden)]
pub mod viewer;

pub use compare::Paired;
pub use finding::Finding;
pub use mlflow::Tracking;
pub use promote::promote;
pub use report::report;
#[doc(hidden)]
pub use {
    behaviours::{OwnBehaviour, run_of},
    diagnosis::{Diagnosis, Inquiry},
    graded::graded,
    mlflow::send_to_mlflow,
    rules::{check_rules, rules},
    settings::{DiagnoseSettings, MlflowSettings, TensorBoardSettings},
    stored::{store_findings, stored_findings},
    tensorboard::{send_to_tensorboard, write_events},
};
