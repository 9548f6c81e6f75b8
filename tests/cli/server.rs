//! An HTTP server on loopback, which answers as a test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

pub(crate) struct Request {
    pub path: String,
    /// In lower case.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

pub(crate) struct Answer {
    pub status: u16,
    pub header: String,
    pub body: Vec<u8>,
}

/// Returns the server's URL. With no answer, the connection is cut.
pub(crate) fn serve(answer: impl Fn(Request) -> Option<Answer> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let answer = Arc::new(answer);
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || exchange(&stream, &*answer));
        }
    });
    url
}

fn exchange(mut stream: &TcpStream, answer: &dyn Fn(Request) -> Option<Answer>) -> std::io::Result<()> {
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let headers: Vec<_> = lines[1..].iter().map(|line| line.to_lowercase()).collect();
    let length = headers.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let path = lines[0].split(' ').nth(1).unwrap().to_owned();
    let Some(Answer { status, header, body }) = answer(Request { path, headers, body }) else { return Ok(()) };
    write!(stream, "HTTP/1.1 {status} -\r\n{header}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len())?;
    stream.write_all(if lines[0].starts_with("HEAD") { &[] } else { &body })
}

impl Answer {
    pub(crate) fn json(status: u16, body: serde_json::Value) -> Option<Self> {
        Some(Self { status, header: "retry-after: 0".into(), body: body.to_string().into() })
    }
}

/// One that was free a moment ago.
pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
