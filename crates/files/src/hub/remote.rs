//! One repository on the Hub: what files it has, and their bytes.

use std::ops::Range;

use serde::Deserialize;
use surefoot_core::{Error, ErrorKind, Result};
use ureq::http::Method;

use super::cache::{is_commit, is_safe_name};
use super::http::{Client, Fault, Response};
use crate::message::printable;

/// Bytes in the description of a repository.
const LONGEST_LISTING: usize = 16_000_000;

/// What the Hub says of a file. Its `name`, `commit` and `etag` are safe in a path.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) commit: String,
    /// The file's name among the cache's blobs, and as a rule its checksum.
    pub(super) etag: String,
    pub(super) size: u64,
}

pub(super) struct Remote<'a> {
    pub(super) client: Client<'a>,
    pub(super) repository: &'a str,
}

impl Remote<'_> {
    fn address(&self, revision: &str, name: &str) -> String {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"-._/".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let revision = revision.replace('/', "%2F");
        format!("{}/resolve/{revision}/{}", self.repository, name.bytes().map(escape).collect::<String>())
    }

    /// "NAME of OWNER/MODEL", for messages.
    pub(super) fn title(&self, name: &str) -> String {
        format!("{} of {}", printable(name), self.repository)
    }

    /// `None` if there is no such file.
    pub(super) fn entry(&self, revision: &str, name: &str) -> Result<Option<Entry>> {
        if !is_safe_name(name) {
            return Err(self
                .client
                .nonsense(format!("it names a file outside the model's folder, {name:?}")));
        }
        // A large file's redirect says all that is needed, and its storage may not answer a HEAD.
        let described = |response: &Response| response.header("x-linked-size").is_some();
        let address = self.address(revision, name);
        let response = self
            .client
            .retrying(&self.title(name), |_| self.client.request(&Method::HEAD, &address, None, described))?;
        match (response.status, response.header("x-error-code")) {
            (404, None | Some("EntryNotFound")) => return Ok(None),
            (400.., _) => return Err(self.refusal(&response)),
            _ => {}
        }
        let etag = response.first_header("x-linked-etag").or(response.header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let plain = |etag: &&str| {
            (1..=128).contains(&etag.len())
                && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let size = response.first_header("x-linked-size").or(response.header("content-length"));
        let lacks =
            |header| self.client.nonsense(format!("it gives no valid {header} for {}", self.title(name)));
        let commit = response.first_header("x-repo-commit").filter(|commit| is_commit(commit));
        Ok(Some(Entry {
            name: name.to_owned(),
            commit: commit.ok_or_else(|| lacks("X-Repo-Commit"))?.to_owned(),
            etag: etag.filter(plain).ok_or_else(|| lacks("ETag"))?.to_owned(),
            size: size.and_then(|size| size.parse().ok()).ok_or_else(|| lacks("size"))?,
        }))
    }

    /// The names of all its files.
    pub(super) fn names(&self, revision: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Description {
            siblings: Vec<File>,
        }
        #[derive(Deserialize)]
        struct File {
            rfilename: String,
        }

        let address = format!("api/models/{}/revision/{}", self.repository, revision.replace('/', "%2F"));
        let body = self.client.retrying(&self.title("the list of files"), |_| {
            let response = self.client.request(&Method::GET, &address, None, |_| false)?;
            if response.status != 200 {
                return Err(self.refusal(&response).into());
            }
            let mut body = Vec::new();
            while let Some(piece) = self.client.piece(&response)? {
                body.extend(piece);
                if body.len() > LONGEST_LISTING {
                    return Err(self.client.nonsense("its list of files is past the limit of 16 MB").into());
                }
            }
            Ok(body)
        })?;
        let description: Description = serde_json::from_slice(&body)
            .map_err(|error| self.client.nonsense(format!("its list of files is not valid ({error})")))?;
        Ok(description.siblings.into_iter().map(|file| file.rfilename).collect())
    }

    /// Hands exactly the bytes in `range` to `take`, in order, asking again for the rest after each fault.
    pub(super) fn read(
        &self,
        entry: &Entry,
        mut range: Range<u64>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let address = self.address(&entry.commit, &entry.name);
        self.client.retrying(&self.title(&entry.name), |further| {
            if range.is_empty() {
                return Ok(());
            }
            let last = if range.end < entry.size { (range.end - 1).to_string() } else { String::new() };
            let wanted = (range != (0..entry.size)).then(|| format!("{}-{last}", range.start));
            let response = self.client.request(&Method::GET, &address, wanted.as_deref(), |_| false)?;
            let start = response
                .header("content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split('-').next());
            // A server may ignore the range and send everything.
            let mut at = match (response.status, start.and_then(|start| start.parse().ok())) {
                (200, _) => 0,
                (206, Some(start)) if start <= range.start => start,
                (206, _) => {
                    return Err(self.client.nonsense("it sends another part than was asked for").into());
                }
                _ => return Err(self.refusal(&response).into()),
            };
            while !range.is_empty() {
                let Some(piece) = self.client.piece(&response)? else {
                    return Err(Fault::passing(format!("it ends after {at} of {} bytes", entry.size)));
                };
                let within = |offset: u64| (offset - at).min(piece.len() as u64) as usize;
                let new = &piece[within(range.start)..within(range.end)];
                take(new)?;
                *further |= !new.is_empty();
                range.start += new.len() as u64;
                at += piece.len() as u64;
            }
            Ok(())
        })
    }

    /// Explains an answer of 400 or above.
    fn refusal(&self, response: &Response) -> Error {
        let (page, token) = (format!("{}/{}", self.client.endpoint, self.repository), &self.client.token);
        let said = response.header("x-error-message").unwrap_or_default();
        let mut kind = ErrorKind::Model;
        let (why, fix) = match (response.status, response.header("x-error-code"), token) {
            // To a token that it accepts, the Hub answers 403 or 404. A mirror may not tell the cases apart.
            (401, Some("RepoNotFound"), Some(token)) if said.is_empty() => {
                let (why, fix) = token.refused();
                (
                    format!("{why}, or the Hub has no such model"),
                    format!("{fix} If that does not help, check the spelling."),
                )
            }
            (401, _, Some(token)) => {
                let (why, fix) = token.refused();
                (why, fix.to_owned())
            }
            (_, Some("GatedRepo"), Some(_)) => (
                "it is gated, and the token's account has not been given access".to_owned(),
                format!("Ask for access at {page}, and check that the token may read gated repositories."),
            ),
            (_, Some("GatedRepo"), _) => (
                "it is gated: its owner wants you to accept terms first".to_owned(),
                format!(
                    "Accept them at {page}, then set HF_TOKEN to a token of that account, or run `hf auth login`."
                ),
            ),
            (_, Some("RevisionNotFound"), _) => (
                "it has no such branch, tag or commit".to_owned(),
                format!("Check what follows the @ against {page}/commits."),
            ),
            // To keep private names secret, the Hub answers a misspelt name as it answers a private one.
            (401 | 404, ..) => (
                "there is no such file or folder here, and the Hub has no such model, or it is private"
                    .to_owned(),
                "Check the spelling. A private model needs a token that may read it, in HF_TOKEN.".to_owned(),
            ),
            (status, ..) => {
                kind = if status == 403 { kind } else { ErrorKind::Io };
                let why = format!("the server refuses with status {status} {}", printable(said));
                (
                    why.trim_end().to_owned(),
                    format!("Check the spelling, and that {page} opens for you from this network."),
                )
            }
        };
        Error::new(kind, format!("cannot download {}", self.repository), why, fix)
    }
}
