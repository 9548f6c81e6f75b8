//! One WebSocket to an OpenEnv server, on which each JSON request gets one reply.
//!
//! The socket has a thread, because a server drops a client that leaves its pings unanswered while the policy samples.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tungstenite::client::IntoClientRequest;
use tungstenite::stream::MaybeTlsStream;
use tungstenite::{Error, Message, WebSocket};
use url::Url;

const TIME_TO_CONNECT: Duration = Duration::from_secs(60);
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);
const BETWEEN_READS: Duration = Duration::from_millis(200);

pub(super) struct Socket {
    /// It is `None` once the session is closing.
    requests: Option<Sender<Value>>,
    replies: Receiver<Result<Value>>,
}

impl Socket {
    /// `url` is the server's, with `http` or `https`.
    pub(super) fn open(url: &str, key: Option<&str>) -> Result<Self> {
        let url = Url::parse(&format!("{}/ws", url.replacen("http", "ws", 1)))?;
        let mut request = url.as_str().into_client_request()?;
        if let Some(key) = key {
            request.headers_mut().insert("authorization", format!("Bearer {key}").parse()?);
        }
        let stream = TcpStream::connect(&*url.socket_addrs(|| None)?)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIME_TO_CONNECT))?;
        stream.set_write_timeout(Some(TIME_TO_CONNECT))?;
        let timeouts = stream.try_clone()?;
        // This fails only if there is a provider already.
        rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        let (socket, _) = tungstenite::client_tls(request, stream).map_err(|cause| anyhow!("{cause}"))?;

        let (requests, unsent) = mpsc::channel();
        let (received, replies) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            if let Err(cause) = relay(socket, &timeouts, &unsent, &received) {
                received.send(Err(cause)).ok();
            }
        })?;
        Ok(Self { requests: Some(requests), replies })
    }

    /// Gives `None` if there is no reply by `deadline`. The socket is then of no further use.
    pub(super) fn ask(&mut self, request: Value, deadline: Instant) -> Result<Option<Value>> {
        self.requests.as_ref().context("the session has ended")?.send(request).ok();
        match self.replies.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(reply) => reply.map(Some),
            Err(RecvTimeoutError::Disconnected) => bail!("the session has ended"),
            Err(RecvTimeoutError::Timeout) => {
                self.requests = None;
                Ok(None)
            }
        }
    }
}

impl Drop for Socket {
    /// The server counts the session until it has closed it, so the next one would find no room.
    fn drop(&mut self) {
        if self.requests.take().is_some() {
            self.replies.recv_timeout(TIME_TO_CLOSE).ok();
        }
    }
}

fn relay(
    mut socket: WebSocket<MaybeTlsStream<TcpStream>>,
    timeouts: &TcpStream,
    unsent: &Receiver<Value>,
    received: &Sender<Result<Value>>,
) -> Result<()> {
    let mut is_awaited = false;
    loop {
        match unsent.recv_timeout(if is_awaited { Duration::ZERO } else { BETWEEN_READS }) {
            Ok(request) => {
                // A server that has no room says so and hangs up, and what it said can still be read.
                socket.send(Message::text(request.to_string())).ok();
                is_awaited = true;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        timeouts.set_read_timeout(Some(if is_awaited { BETWEEN_READS } else { Duration::from_millis(1) }))?;
        match socket.read() {
            Ok(Message::Text(text)) => {
                received.send(serde_json::from_str(&text).context("its reply is not JSON")).ok();
                is_awaited = false;
            }
            Ok(Message::Close(_)) => bail!("it closed the session"),
            Ok(_) => {}
            Err(Error::Io(cause)) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
            Err(cause) => bail!("the session was lost: {cause}"),
        }
    }
    socket.send(Message::text(json!({"type": "close"}).to_string()))?;
    timeouts.set_read_timeout(Some(TIME_TO_CLOSE))?;
    while !socket.read()?.is_close() {}
    Ok(socket.flush()?)
}
