//! The sections of a pipeline file that concern audits.

use rollbook_core::{Record, sections};

sections! {
    /// Finding out what is going wrong.
    pub DiagnoseSettings {
        /// Diagnose after every this many RL steps, and after the last.
        every: usize = 5,
        /// Always read the whole run. Otherwise [a long run](diagnose.md#long-runs) with no gates has only its latest steps read, until they show something new.
        whole_run: bool = false,
        /// Score training rollouts with the evaluation too. Nothing is trained on those scores.
        audit: bool = true,
        /// `.sql` files of further rules. One that is named like a shipped rule replaces it.
        rules: Vec<String> = Vec::new(),
        /// Behaviours of your own: `.sql` files that select `rollout_id`, or the `.toml` or `.py` of a judge that says yes or no.
        behaviours: Vec<String> = Vec::new(),
        /// The rollouts that each such judge reads.
        sample: usize = 200,
        /// Rules not to run.
        skip: Vec<String> = Vec::new(),
        /// Rules whose findings pause training.
        gates: Vec<String> = Vec::new(),
        /// Thresholds by rule, as in `truncation.share = 0.1`.
        params: std::collections::BTreeMap<String, Record> = Default::default(),
    }

    /// Event files for TensorBoard.
    pub TensorBoardSettings {
        /// The run's metrics are written to a folder of its name within this one. With none, nothing is written.
        folder: Option<std::path::PathBuf> = None,
    }

    /// An MLflow tracking server to copy the run to.
    pub MlflowSettings {
        /// Its address. With none, nothing is sent.
        url: Option<String> = None,
        /// The variable that holds its bearer token.
        api_key_env: Option<String> = None,
        /// It is created if need be.
        experiment: String = "rollbook".into(),
        /// Rollouts to send as traces, of each step, evaluation and import.
        traces: usize = 8,
    }
}
