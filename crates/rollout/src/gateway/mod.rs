//! A server through which any agent reaches the policy, while its exact tokens are kept.
//!
//! `http` finds a request's rollout, and an adapter in `protocol` turns its body into a [`call::ModelCall`]. From there
//! on nothing knows the protocol: [`Dialogue`] decides whether the call is the policy's, and `conversation` maps its
//! history onto sampled tokens. A request that cannot be answered gets a [`Refusal`], in its own protocol's shape.

mod call;
mod contract;
mod conversation;
mod dialogue;
mod http;
mod keys;
mod other_models;
mod policy;
mod protocol;
mod report;

pub(crate) use call::{Letter, Refusal};
pub(crate) use dialogue::{Dialogue, Outcome, Untrained};
pub(crate) use http::Gateway;
pub(crate) use keys::trajectory_id;
pub(crate) use other_models::OtherModels;
pub use policy::PolicyServer;
pub(crate) use report::Report;
