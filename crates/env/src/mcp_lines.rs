//! What an MCP server writes to its standard output. The client library drops a line that it cannot parse, and the call
//! would then seem to have been slow, and be scored.

use std::sync::{Arc, OnceLock};

use rmcp::model::ServerJsonRpcMessage;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Says why a line that was meant as a reply is none. Servers also print logs here, which do no harm.
fn flaw(line: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(line);
    if line.len() > MAX_MESSAGE_BYTES {
        return Some(format!("it sent a line of over {} MiB", MAX_MESSAGE_BYTES >> 20));
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let cause = serde_json::from_slice::<ServerJsonRpcMessage>(line).err()?;
    let is_reply = match serde_json::from_slice::<Value>(line) {
        Ok(message) => {
            message.get("id").is_some()
                && ["jsonrpc", "result", "error"].iter().any(|key| message.get(key).is_some())
                && message.get("method").is_none()
        }
        Err(_) => {
            text.contains("\"jsonrpc\"")
                && (text.contains("\"result\"") || text.contains("\"error\"") || !text.contains("\"method\""))
        }
    };
    is_reply.then(|| format!("its reply is not valid JSON-RPC ({cause}): {:.200}", text.trim()))
}

/// Passes `output` on, and closes it at the first broken reply, whose flaw is left in `found`.
pub(crate) fn checked(
    output: impl AsyncRead + Send + Unpin + 'static,
    found: Arc<OnceLock<String>>,
) -> impl AsyncRead + Send + Unpin {
    let (passed, mut input) = tokio::io::duplex(64 << 10);
    tokio::spawn(async move {
        let mut output = BufReader::new(output);
        let mut line = Vec::new();
        while (&mut output).take(MAX_MESSAGE_BYTES as u64 + 1).read_until(b'\n', &mut line).await.ok()? > 0 {
            if let Some(flaw) = flaw(&line) {
                return found.set(flaw).ok();
            }
            input.write_all(&line).await.ok()?;
            line.clear();
        }
        None
    });
    passed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_reply_is_told_from_a_log() {
        let reply = r#"{"jsonrpc": "2.0", "id": 1, "result": {"content": [], "x": 1}}"#;
        for harmless in [
            reply,
            "starting up",
            r#"{"level": "info", "id": 3}"#,
            r#"{"jsonrpc": "2.0", "method": "log", "params": NaN}"#,
        ] {
            assert_eq!(flaw(harmless.as_bytes()), None, "{harmless}");
        }
        for broken in
            [&reply.replace("1}", "NaN}"), &format!("working...{reply}"), &reply[..30], r#"{"id": 1, "result": {}}"#]
        {
            assert!(flaw(broken.as_bytes()).is_some(), "{broken}");
        }
    }
}
