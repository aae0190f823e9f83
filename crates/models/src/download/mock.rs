//! A Hub on the loopback interface, with a second origin for large files, as the real one has.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sha2::Digest;

pub const REPOSITORY: &str = "owner/model";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    /// Whether it asks for the bytes of a large file.
    pub fn is_for_weights(&self) -> bool {
        self.path.starts_with("/storage/")
    }
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// The connection is closed after this many bytes of the body.
    pub cut: Option<usize>,
    /// A wait before the second half of what is sent.
    pub stall: Duration,
}

impl Answer {
    pub fn refusal(status: u16, code: &str) -> Self {
        Self { status, headers: [("x-error-code", code.to_owned())].into(), ..Self::default() }
    }
}

type Mischief = Box<dyn FnMut(&Request, &mut Answer) + Send>;

#[derive(Default)]
struct State {
    commits: BTreeMap<String, Files>,
    references: BTreeMap<String, String>,
    storage: String,
    log: Vec<Request>,
    mischief: Option<Mischief>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(files: Files) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let [endpoint, storage] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(&state));
            let address = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = Arc::clone(&state);
                    thread::spawn(move || serve(&stream, &state));
                }
            });
            address
        });
        let mock = Self { endpoint, state };
        mock.state().storage = storage;
        mock.push("main", files);
        mock
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Points a branch at a new commit, and returns its hash.
    pub fn push(&self, branch: &str, files: Files) -> String {
        let mut state = self.state();
        let commit = format!("{:040x}", state.commits.len() + 1);
        state.commits.insert(commit.clone(), files);
        state.references.insert(branch.replace('/', "%2F"), commit.clone());
        commit
    }

    /// Lets `mischief` change every answer from now on.
    pub fn meddle(&self, mischief: impl FnMut(&Request, &mut Answer) + Send + 'static) {
        self.state().mischief = Some(Box::new(mischief));
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().log)
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    match is_large(name) {
        true => format!("{:x}", sha2::Sha256::digest(bytes)),
        false => format!(
            "{:x}",
            sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
        ),
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let request =
        Request { method: words.next()?, path: words.next()?, headers: lines.filter_map(header).collect() };
    state.lock().unwrap().log.push(request.clone());
    // As a proxy, it answers for whatever it is asked to connect to.
    if request.method == "CONNECT" {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        return serve(stream, state);
    }

    let mut state = state.lock().unwrap();
    let mut answer = state.answer(&request);
    state.mischief.iter_mut().for_each(|mischief| mischief(&request, &mut answer));
    drop(state);
    let headers: String = answer.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let (status, len) = (answer.status, answer.body.len());
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n");
    let sent = if request.method == "HEAD" { 0 } else { answer.cut.unwrap_or(len).min(len) };
    stream.write_all(&[head.as_bytes(), &answer.body[..sent / 2]].concat()).ok()?;
    thread::sleep(answer.stall);
    stream.write_all(&answer.body[sent / 2..sent]).ok()
}

impl State {
    fn answer(&self, request: &Request) -> Answer {
        let routes = [
            format!("/{REPOSITORY}/resolve/"),
            format!("/api/models/{REPOSITORY}/revision/"),
            "/storage/".into(),
        ];
        let Some(rest) = routes.iter().find_map(|route| request.path.strip_prefix(route)) else {
            return Answer::refusal(401, "RepoNotFound");
        };
        let (revision, name) = rest.split_once('/').unwrap_or((rest, ""));
        let commit = self.references.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else { return Answer::refusal(404, "RevisionNotFound") };
        let mut answer = Answer { status: 200, ..Answer::default() };
        if name.is_empty() {
            let names: Vec<_> = files.keys().map(|name| json!({ "rfilename": name })).collect();
            return Answer { body: json!({ "sha": commit, "siblings": names }).to_string().into(), ..answer };
        }
        let Some(bytes) = files.get(&name.replace("%20", " ")) else {
            return Answer::refusal(404, "EntryNotFound");
        };
        let tag = format!("\"{}\"", etag(name, bytes));
        if !request.is_for_weights() {
            answer.headers.insert("x-repo-commit", commit.to_owned());
            if is_large(name) {
                let location = format!("{}/storage/{commit}/{name}", self.storage);
                let size = bytes.len().to_string();
                answer.headers.extend([
                    ("location", location),
                    ("x-linked-etag", tag),
                    ("x-linked-size", size),
                ]);
                return Answer { status: 302, ..answer };
            }
            answer.headers.insert("etag", tag);
        }
        let Some((first, last)) = request.headers.get("range").and_then(|range| range[6..].split_once('-'))
        else {
            return Answer { body: bytes.clone(), ..answer };
        };
        let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(bytes.len() - 1));
        answer.headers.insert("content-range", format!("bytes {first}-{last}/{}", bytes.len()));
        Answer { status: 206, body: bytes[first..=last].to_vec(), ..answer }
    }
}
