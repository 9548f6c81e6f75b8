//! The variables with which MLflow's own client logs in, in its order of precedence.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rollbook_core::refuse;
use rollbook_remote::Signer;
use rollbook_store::AwsSigner;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn signer() -> Result<Option<Signer>> {
    if variable("MLFLOW_TRACKING_AWS_SIGV4").is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true")) {
        let aws = AwsSigner::new("execute-api")?;
        return Ok(Some(Box::new(move |url, body| aws.headers(url, body))));
    }
    let header = match (
        variable("MLFLOW_TRACKING_USERNAME"),
        variable("MLFLOW_TRACKING_PASSWORD"),
        variable("MLFLOW_TRACKING_TOKEN"),
    ) {
        (Some(user), Some(password), _) => format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
        (.., Some(token)) => format!("Bearer {}", token.trim()),
        _ if variable("MLFLOW_TRACKING_AUTH").is_some() => {
            refuse!("MLFLOW_TRACKING_AUTH names a plugin of MLflow's Python client, which rollbook cannot run")
        }
        _ => return Ok(None),
    };
    Ok(Some(Box::new(move |_, _| Ok(vec![("authorization".to_owned(), header.clone())]))))
}
