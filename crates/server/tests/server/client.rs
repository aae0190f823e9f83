//! A client that writes its own bytes, so that it can behave badly.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::Running;

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Answer {
    /// Reads to the end of the connection.
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of a stream's last event. No event is split between chunks.
    pub fn last_event(&self) -> &str {
        self.body.lines().filter_map(|line| line.strip_prefix("data: ")).next_back().unwrap()
    }

    #[track_caller]
    pub fn is_refusal(&self, status: u16, words: &str) {
        let error = &self.json()["error"];
        assert!(self.status == status && error["message"].as_str().unwrap().contains(words), "{self:?}");
        assert!(error["type"].is_string() && error["code"].is_string() && error.get("param").is_some());
    }
}

impl Running {
    pub fn connect(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// `headers` may have a Host or a Content-Length of their own.
    pub fn send(&self, line: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let usual = [format!("Host: {}", self.address), format!("Content-Length: {}", body.len())];
        let is_given = |usual: &&String| headers.iter().any(|header| header.starts_with(&usual[..5]));
        let all =
            usual.iter().filter(|usual| !is_given(usual)).map(String::as_str).chain(headers.iter().copied());
        let head =
            format!("{line} HTTP/1.1\r\n{}\r\nConnection: close\r\n\r\n", Vec::from_iter(all).join("\r\n"));
        self.connect(&[head.as_bytes(), body].concat())
    }

    pub fn ask(&self, line: &str, headers: &[&str]) -> Answer {
        Answer::read(self.send(line, headers, b""))
    }

    pub fn start(&self, request: Value) -> TcpStream {
        self.send("POST /v1/completions", &[], request.to_string().as_bytes())
    }

    pub fn complete(&self, request: Value) -> Answer {
        Answer::read(self.start(request))
    }

    /// The sum of the samples of `name` whose labels have `label` in them.
    pub fn metric(&self, name: &str, label: &str) -> usize {
        let text = self.ask("GET /metrics", &[]).body;
        let lines =
            text.lines().filter(|line| line.starts_with(&format!("surefoot_{name}")) && line.contains(label));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
            .reduce(|a, b| a + b)
            .unwrap()
    }
}
