//! Runs as other eyes see them: one HTML file, and MLflow.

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
