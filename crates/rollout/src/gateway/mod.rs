//! An OpenAI-compatible server, through which any agent reaches the policy while its exact tokens are kept.

mod conversation;
mod http;
mod policy;
mod report;

pub(crate) use conversation::Conversation;
pub(crate) use http::{Action, Gateway, Letter, Refusal};
pub use policy::PolicyServer;
pub(crate) use report::Report;
