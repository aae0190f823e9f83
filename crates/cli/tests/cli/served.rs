//! A `surefoot serve` of a test's own, on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};

use serde_json::{Value, json};

pub struct Served {
    child: Child,
    address: String,
    /// What it said before it listened.
    pub notes: String,
}

impl Served {
    /// `command` must have `--port 0`.
    pub fn start(command: &mut Command) -> Self {
        let (mut child, mut notes) = (command.spawn().unwrap(), String::new());
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| {
            notes.extend([&line, "\n"]);
            Some(line.strip_prefix("listening on http://")?.split(' ').next()?.to_owned())
        });
        Self { address: address.unwrap_or_else(|| panic!("{notes}")), child, notes }
    }

    pub fn ask(&self, line: &str, body: Value) -> Value {
        let (mut stream, body, mut answer) =
            (TcpStream::connect(&self.address).unwrap(), body.to_string(), String::new());
        let head = format!(
            "host: {}\r\ncontent-type: application/json\r\ncontent-length: {}",
            self.address,
            body.len()
        );
        write!(stream, "{line} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    pub fn chat(&self, model: &str, messages: Value) -> Value {
        self.ask(
            "POST /v1/chat/completions",
            json!({ "model": model, "messages": messages, "max_tokens": 8 }),
        )
    }

    /// Waits until it lists exactly these.
    #[track_caller]
    pub fn lists(&self, expected: &[&str]) {
        let names = || {
            Vec::from_iter(
                self.ask("GET /v1/models", Value::Null)["data"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["id"].clone()),
            )
        };
        let _ = (0..500).any(|_| {
            names() == expected || (std::thread::sleep(std::time::Duration::from_millis(10)), false).1
        });
        assert_eq!(names(), expected);
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
