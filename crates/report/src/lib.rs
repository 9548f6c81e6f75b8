//! Runs as other eyes see them: the viewer's page, MLflow and TensorBoard.
//!
//! [`Mlflow`] opens an [`MlflowRun`], which takes [`Metric`]s and [`Trace`]s.
//! A run remembers on the server how far it has got, so after a failure sending goes on from there.

mod mlflow;
mod tensorboard;
mod traces;

pub use mlflow::{Metric, Mlflow, MlflowRun};
#[doc(hidden)]
pub use tensorboard::event_file;
pub use traces::Trace;

macro_rules! scripts {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("viewer/", $name, ".js"))),*)
    };
}

const SCRIPT: &str = scripts!("dom", "source", "chart", "runs", "curves", "rollouts", "episode", "editors", "app");

/// A page that needs no network. With null for `data`, it asks the server that it came from.
#[doc(hidden)]
pub fn viewer(data: &serde_json::Value) -> String {
    let shell = include_str!("viewer/page.html").replace("/* style */", include_str!("viewer/page.css"));
    let shell = shell.replace("/* connect */", if data.is_null() { "'self'" } else { "'none'" });
    shell.replace("/* script */", SCRIPT).replacen("/* data */", &embedded(data), 1)
}

/// A static page that needs no network. It takes other data than the viewer, and is kept for programs that call it.
pub fn page(data: &serde_json::Value) -> String {
    let shell = include_str!("first_page/page.html").replace("/* style */", include_str!("first_page/page.css"));
    let script = concat!(include_str!("first_page/charts.js"), include_str!("first_page/page.js"));
    shell.replace("/* script */", script).replacen("/* data */", &embedded(data), 1)
}

/// A page's script only ever sets data as text, and `<` is escaped so that none can end the script.
fn embedded(data: &serde_json::Value) -> String {
    data.to_string().replace('<', "\\u003c")
}
