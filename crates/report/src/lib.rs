//! Runs as other eyes see them: one HTML file, and MLflow.
//!
//! [`page`] wraps a run's data in a viewer. [`Mlflow`] opens an [`MlflowRun`], which takes [`Metric`]s and [`Trace`]s.
//! A run remembers on the server how far it has got, so after a failure sending goes on from there.

mod mlflow;
mod traces;

pub use mlflow::{Metric, Mlflow, MlflowRun};
pub use traces::Trace;

/// A page that needs no network. Its script only ever sets `data` as text, and `<` is escaped so that none can end the script.
pub fn page(data: &serde_json::Value) -> String {
    let shell = include_str!("page.html").replace("/* style */", include_str!("page.css"));
    let shell = shell.replace("/* script */", concat!(include_str!("charts.js"), include_str!("page.js")));
    shell.replacen("/* data */", &data.to_string().replace('<', "\\u003c"), 1)
}
