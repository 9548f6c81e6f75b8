//! A model's own tokenizer, chat template and tool-call syntax.
//!
//! [`Chat`] turns messages into the tokens that a turn is sampled after, and sampled tokens into a
//! message. It extends a conversation by appending to what was sampled, since decoding tokens and
//! encoding them again does not always give the same ids.
//!
//! A tokenizer or template that cannot be used is a [`rollbook_core::BadInput`]. A call that the model wrote wrongly is
//! no error: the [`Reply`] has it as [`Malformed`].

mod chat;
mod function_tags;
mod granite_list;
mod harmony;
mod parts;
mod python_json;
mod reply;
mod sources;
mod template;
mod tools;
mod typing;
mod vocabulary;

pub use chat::{Chat, Context};
pub use parts::Malformed;
pub use reply::Reply;
pub use vocabulary::Vocabulary;
