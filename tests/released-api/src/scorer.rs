//! `rollbook-scorer`.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{Record, Score};
use rollbook_scorer::{Model, ModelSettings, Pool, Program, ProgramSettings, SETTINGS_LINE, Scorer, Session, Verdict};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_verdict(a: Verdict) { let _: Score = a.score; let _: Option<String> = a.reason; }
    fn scorer_identity<'s, X: Scorer>(a: &'s X) -> Value { <X as Scorer>::identity(a) }
    fn scorer_check<'s, X: Scorer>(a: &'s X, b: Value) -> Result<()> { <X as Scorer>::check(a, b) }
    fn scorer_input<'s, X: Scorer>(a: &'s X, b: Value) -> Result<Value> { <X as Scorer>::input(a, b) }
    fn scorer_max_concurrency<'s, X: Scorer>(a: &'s X) -> usize { <X as Scorer>::max_concurrency(a) }
    fn scorer_session<'s, X: Scorer>(a: &'s X) -> Result<Box<dyn Session>> { <X as Scorer>::session(a) }
    fn session_score<'s, X: Session>(a: &'s mut X, b: &Value) -> Result<Verdict> { <X as Session>::score(a, b) }
    fn read_model_settings(a: ModelSettings) { let _: Option<String> = a.prompt; let _: Record = a.params; }
    fn model_new(a: ModelSettings) -> Result<Model> { Model::new(a) }
    fn pool_new(a: &dyn Scorer) -> Result<Pool> { Pool::new(a) }
    fn pool_score<'s>(a: &'s mut Pool, b: &[&Value], c: impl FnMut(Option<(usize, Result<Verdict>)>) -> bool) { Pool::score(a, b, c) }
    fn read_program_settings(a: ProgramSettings) { let _: Record = a.params; }
    fn program_new(a: &Path, b: ProgramSettings) -> Result<Program> { Program::new(a, b) }
}
