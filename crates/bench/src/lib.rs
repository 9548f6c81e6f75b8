//! What `rollbook bench` times, and data to time it on.
//!
//! A [`Subject`] is a pipeline, a model or a shape, a [`Work`] is what it is made to do, and a [`Timing`] is the result.
//! [`generate`] fills a store with a large run that never happened. `rollbook_pipeline::Bench` runs the works.
//!
//! A work that is too large for the model is refused with a [`rollbook_core::BadInput`].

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
pub use {
    synthetic::pipeline_of,
    work::{Effort, Repeat, median_of},
    workload::Workload,
};
