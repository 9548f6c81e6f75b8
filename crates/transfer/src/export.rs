//! `export`: rollouts and policies, in the formats that other tools read.

mod policy;
mod rollouts;

pub use policy::export_policy;
pub use rollouts::export_rollouts;
