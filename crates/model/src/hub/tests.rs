//! The cache and its downloads, against a server that gives one scripted answer to each request.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Scripted {
    home: tempfile::TempDir,
    endpoint: String,
    /// The head of each request so far, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

/// `headers` starts with the status. Once `answers` are used up, each is a 503.
fn serve(answers: &[(&str, &str)]) -> Scripted {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::new(Mutex::new(Vec::new()));
    let written = |(headers, body): &(&str, &str)| format!("HTTP/1.1 {headers}\r\nconnection: close\r\n\r\n{body}");
    let answers =
        Vec::from_iter(answers.iter().map(written)).into_iter().chain(std::iter::repeat(written(&("503 No", ""))));
    let seen = requests.clone();
    std::thread::spawn(move || {
        for (stream, answer) in listener.incoming().zip(answers) {
            let mut stream = stream.unwrap();
            let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            seen.lock().unwrap().push(Vec::from_iter(head).join("\n").to_lowercase());
            stream.write_all(answer.as_bytes()).unwrap();
        }
    });
    Scripted { home: tempfile::tempdir().unwrap(), endpoint, requests }
}

impl Scripted {
    fn find(&self, revision: &str, more: &[(&str, &str)]) -> Result<Snapshot> {
        let usual = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.endpoint)];
        let variable = |wanted: &str| {
            usual.iter().chain(more).find(|(name, _)| *name == wanted).map(|(_, value)| (*value).to_owned())
        };
        Snapshot::find(Hub::from_variables(&variable)?, "owner/model", revision)
    }

    fn fetch(&self, file: &str) -> Result<Option<String>> {
        let snapshot = self.find(COMMIT, &[])?;
        snapshot.fetch(file, &|_, _, _| {})?;
        Ok(std::fs::read_to_string(snapshot.folder.join(file)).ok())
    }

    fn request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

#[test]
fn a_download_that_breaks_off_is_resumed_and_others_can_read_it() {
    let rest = "206 Partial\r\ncontent-length: 3\r\ncontent-range: bytes 3-5/6";
    let hub = serve(&[("200 OK\r\ncontent-length: 6", "abc"), ("502 Bad", ""), (rest, "def")]);
    assert_eq!(hub.fetch("weights").unwrap().unwrap(), "abcdef");
    assert!(hub.requests.lock().unwrap()[2].contains("range: bytes=3-"));

    let folder = hub.find(COMMIT, &[]).unwrap().folder;
    std::fs::write(folder.join("ordinary"), "").unwrap();
    let [ours, ordinary] =
        ["weights", "ordinary"].map(|name| folder.join(name).metadata().unwrap().permissions().mode());
    assert_eq!(ours, ordinary);
}

#[test]
fn a_server_that_ignores_the_range_does_not_double_the_start() {
    let whole = "200 OK\r\ncontent-length: 6";
    assert_eq!(serve(&[(whole, "abc"), (whole, "abcdef")]).fetch("weights").unwrap().unwrap(), "abcdef");
}

#[test]
fn only_the_hubs_own_word_that_a_file_is_absent_is_final() {
    let hub =
        serve(&[("404 No\r\nx-error-code: EntryNotFound", ""), ("404 No", ""), ("200 OK", "late"), ("404 No", "")]);
    assert_eq!([hub.fetch("never").unwrap(), hub.fetch("never").unwrap()], [None, None]);
    assert_eq!(hub.request_count(), 1);
    assert_eq!([hub.fetch("later").unwrap(), hub.fetch("later").unwrap()], [None, Some("late".into())]);

    // From the second of these on, the hub is down.
    assert_eq!([hub.fetch("unsure").unwrap(), hub.fetch("unsure").unwrap()], [None, None]);
    assert!(format!("{:#}", hub.fetch("new").unwrap_err()).contains("503"));
}

#[test]
fn a_branch_is_remembered_for_when_the_hub_cannot_be_asked() {
    let hub = serve(&[(&format!("200 OK\r\nx-repo-commit: {COMMIT}"), ""), ("200 OK", "{}")]);
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert!(hub.find("main", &offline).err().unwrap().to_string().contains("HF_HUB_OFFLINE is set"));

    let token = hub.home.path().join("elsewhere");
    std::fs::write(&token, "secret\n").unwrap();
    assert_eq!(hub.find("main", &[("HF_TOKEN_PATH", token.to_str().unwrap())]).unwrap().commit, COMMIT);
    assert!(hub.requests.lock().unwrap()[0].contains("authorization: bearer secret"));
    hub.fetch("config.json").unwrap();

    hub.find("main", &offline).unwrap().fetch("other", &|_, _, _| {}).unwrap();
    assert_eq!(hub.request_count(), 2);
    assert_eq!(hub.find("main", &[]).unwrap().commit, COMMIT);
}
