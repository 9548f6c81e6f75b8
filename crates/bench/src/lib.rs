//! The work that is timed, and generated data.

mod episodes;
mod generate;
#[doc(hidden)]
mod synthetic;
mod work;
#[doc(hidden)]
mod workload;

pub use generate::generate;
pub use work::{Subject, Timing, Work};

#[doc(hidden)]
pub use {synthetic::pipeline_of, work::Effort, workload::Workload};
