//! The checks of `rollbook check` that need only tasks, rollouts and scores.

mod baseline;
mod cheats;
mod lazy;
mod prompts;
mod reward_probe;

pub use baseline::{Graded, foothold, max_turns, reward_on_baseline};
pub use lazy::{LazyPolicy, LazyTool, lazy_finding, lazy_policies};
pub use prompts::{evaluation_misfit, prompt_example, splits};
pub use reward_probe::{Grade, probe_reward};
