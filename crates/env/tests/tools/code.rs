//! The agent's code, in the sandbox.

use serde_json::json;

use crate::{assert_fails, call, environment, task};

#[test]
fn without_a_sandbox_no_code_is_run() {
    for command in ["no-such-sandbox", "false"] {
        let settings =
            json!({"sandbox": {"command": [command]}, "tools": {"python": {"description": "", "run": "python"}}});
        let error = environment(settings, json!([])).err().unwrap();
        assert!(
            error.is::<rollbook_core::BadInput>() && error.to_string().contains("never run without a sandbox"),
            "{error:#}"
        );
    }
}

#[test]
#[ignore = "needs bubblewrap and the system's Python"]
fn code_that_loops_floods_or_leaves_its_folder_ends_in_a_tool_error() {
    let tools =
        json!({"python": {"description": "", "run": "python"}, "calculate": {"description": "", "run": "arithmetic"}});
    let environment = environment(json!({"max_call_seconds": 3, "tools": tools}), json!([])).unwrap();
    let task = task(0);
    let secret = tempfile::NamedTempFile::new().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut session = environment.start(&task).unwrap();
    assert_eq!(call(&mut session, "calculate", json!({"expression": "sqrt(16) + 2 ** 3"})).text, "12.0");
    let mut run = |code: &str| call(&mut session, "python", json!({"code": code}));
    assert_eq!(
        run("open('a', 'w').write('é')\nprint(open('a').read(), 'CARGO' in str(__import__('os').environ))").text,
        "é False"
    );

    let lingerer =
        "import os\nif not os.fork():\n    os.setsid()\n    os.execvp('sleep', ['sleep', '86399'])\nwhile True: pass";
    for (code, cause) in [
        ("open('a')", "FileNotFoundError"),
        (lingerer, "out of time"),
        ("while True: print('x' * 999)", "is over"),
        ("import os\nwhile True: os.write(2, b'x' * 999)", "is over"),
        ("x = bytearray(1 << 30)", "MemoryError"),
        ("f = open('big', 'wb')\nwhile True: f.write(bytes(1 << 20))", "No space left"),
        (&format!("open({:?})", secret.path()), "FileNotFoundError"),
        ("open('../outside', 'w')", "Read-only"),
        ("open('/usr/outside', 'w')", "Read-only"),
        (
            &format!(
                "import socket\nsocket.create_connection(('127.0.0.1', {}))",
                listener.local_addr().unwrap().port()
            ),
            "ConnectionRefusedError",
        ),
        ("1 +", "SyntaxError"),
    ] {
        assert_fails(run(code), cause);
    }
    let commands =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
    assert_eq!(commands.filter(|command| command == b"sleep\x0086399\0").count(), 0);
}
