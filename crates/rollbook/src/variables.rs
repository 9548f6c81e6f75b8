//! The environment variables that rollbook, or a library for it, reads.

pub(crate) struct Variable {
    /// A name that ends in `*` stands for all that start so.
    pub name: &'static str,
    pub meaning: &'static str,
}

const fn variable(name: &'static str, meaning: &'static str) -> Variable {
    Variable { name, meaning }
}

pub(crate) const VARIABLES: &[Variable] = &[
    variable("ROLLBOOK_STORE", "The store, if neither `--store` nor the pipeline names one"),
    variable("ROLLBOOK_API_KEY", "The key that `serve --policy` asks of its clients"),
    variable("ROLLBOOK_SQL_MEMORY_MB", "The memory that one query may take before it spills to disk"),
    variable("RUST_LOG", "What to log, as in `debug` or `rollbook_journal=debug`. Only rollbook's own crates log"),
    variable("RAYON_NUM_THREADS", "How many cores the model uses on a CPU"),
    variable("TMPDIR", "Where queries spill, and where `bench` keeps its store"),
    variable("XDG_CACHE_HOME", "The folder of caches, in place of `~/.cache`"),
    variable("HF_HOME", "The folder of Hugging Face's cache and login"),
    variable("HF_HUB_CACHE", "The folder of downloaded models"),
    variable("HF_HUB_OFFLINE", "With 1, use only models that are cached"),
    variable("HF_ENDPOINT", "A mirror of the hub"),
    variable("HF_TOKEN", "The token for a gated or private model"),
    variable("HF_TOKEN_PATH", "A file that holds that token"),
    variable("AWS_*", "The keys, profile, region and endpoint of an `s3://` store"),
    variable("GOOGLE_*", "The credentials of a `gs://` store"),
    variable("AZURE_*", "The account and credentials of an `az://` store"),
    variable("MLFLOW_TRACKING_URI", "The server that `mlflow` sends to"),
    variable(
        "MLFLOW_TRACKING_*",
        "A user name and password, a token or SigV4 for that server, as for MLflow's own client",
    ),
    variable("CUDA_PATH", "The CUDA toolkit, whose headers the kernels need"),
    variable("CUDA_VISIBLE_DEVICES", "The GPUs that `model.devices` counts among"),
];

pub(crate) fn help() -> String {
    let lines = VARIABLES.iter().map(|Variable { name, meaning }| format!("  {name:24}{meaning}\n"));
    format!("Variables:\n{}", String::from_iter(lines))
}
