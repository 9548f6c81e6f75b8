//! A working folder in which the binary runs, and the stores that belong to it.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

use rollbook_store::{File, Store, Table};
use serde_json::Value;

/// The store of a command that names none.
pub(crate) const STORE: &str = "rollbook-store";

pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn write_lines(&self, name: &str, records: impl IntoIterator<Item = Value>) {
        self.write(name, records.into_iter().map(|record| format!("{record}\n")).collect::<String>());
    }

    pub(crate) fn edit(&self, name: &str, change: impl FnOnce(String) -> String) {
        self.write(name, change(self.read(name)));
    }

    /// The location of a store: in this folder, or under the URL that `ROLLBOOK_TEST_BUCKET` holds.
    pub(crate) fn store(&self, name: &str) -> String {
        match std::env::var("ROLLBOOK_TEST_BUCKET") {
            Ok(bucket) => format!("{bucket}/test{}/{name}", self.0.path().file_name().unwrap().display()),
            Err(_) => self.path(name).display().to_string(),
        }
    }

    /// The store in a local folder, for programs that are not given the bucket.
    pub(crate) fn local_store(&self, name: &str) -> PathBuf {
        if !self.path(name).exists() {
            let store = Store::open(Path::new(&self.store(name))).unwrap();
            for file in &committed_files(&store) {
                assert_eq!(store.locate(&[file]).unwrap(), [&file.path], "it is not published");
                self.write(&format!("{name}/{}", file.path), store.read(file).unwrap());
            }
        }
        self.path(name)
    }

    /// The binary, with words that are split at spaces.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollbook"));
        command
            .current_dir(self.0.path())
            .env("ROLLBOOK_STORE", self.store(STORE))
            .env("NO_PROXY", "127.0.0.1")
            .env_remove("CARGO_PKG_NAME")
            .env_remove("RUST_LOG")
            .args(words.split_whitespace());
        command
    }

    /// Starts a command, and sends what it prints to the file `log`.
    pub(crate) fn start(&self, words: &str, log: &str) -> Running {
        let log = std::fs::File::create(self.path(log)).unwrap();
        Running(self.command(words).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }

    /// Standard output and standard error of a command that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, words: &str) -> (String, String) {
        finish(&mut self.command(words), 0)
    }

    /// Standard error of a command that must end with `code`.
    #[track_caller]
    pub(crate) fn fails(&self, words: &str, code: i32) -> String {
        finish(&mut self.command(words), code).1
    }

    /// The report of a `rescore` that must succeed.
    #[track_caller]
    pub(crate) fn rescore(&self, flags: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("rescore --format json {flags}")).0).unwrap()[0].take()
    }

    /// The rows of a query, each as a list of values.
    #[track_caller]
    pub(crate) fn rows_in(&self, store: &str, sql: &str) -> Value {
        let (json, _) = finish(self.command("sql --format json --store").args([&self.store(store), sql]), 0);
        let rows: Vec<rollbook_core::Record> = serde_json::from_str(&json).unwrap();
        rows.into_iter().map(|row| row.into_values().collect::<Value>()).collect()
    }

    #[track_caller]
    pub(crate) fn rows(&self, sql: &str) -> Value {
        self.rows_in(STORE, sql)
    }

    #[track_caller]
    pub(crate) fn assert_no_key_repeats(&self) {
        for Table { name, key, .. } in Table::all().unwrap() {
            let key = key.join(", ");
            let repeated = self.rows(&format!("select {key} from {name} group by {key} having count(*) > 1"));
            assert_eq!(repeated, Value::Array(Vec::new()), "{name}");
        }
    }

    #[track_caller]
    pub(crate) fn number(&self, sql: &str) -> f64 {
        self.rows(sql)[0][0].as_f64().unwrap()
    }
}

#[track_caller]
pub(crate) fn finish(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

#[track_caller]
pub(crate) fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

pub(crate) fn committed_files(store: &Store) -> Vec<File> {
    store.logs().unwrap().iter().flat_map(rollbook_store::Log::files).cloned().collect()
}

/// The limit only keeps a broken test from hanging.
#[track_caller]
pub(crate) fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(600), "it never came");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A process that does not outlive its test.
pub(crate) struct Running(pub Child);

impl Running {
    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        wait_until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    pub(crate) fn terminate(&mut self) -> Option<i32> {
        finish(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.0.id())]), 0);
        self.exit_code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
