//! Requests, with proxies, redirects, retries and cancellation.
//!
//! Redirects are followed here and not by ureq, so that the token goes to the endpoint's own origin alone.
//! Each exchange runs on a thread of its own, so that a stalled one does not keep a caller from cancelling.

use std::cell::Cell;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use surefoot_core::{Error, ErrorKind, Result};
use ureq::http::{HeaderMap, Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};

use super::config::{HubConfig, Patience, Token};
use crate::message::printable;

const MOST_REDIRECTS: usize = 10;
/// A server that asks for a longer wait before the next try gets no next try. The Hub counts over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);
/// How often a wait looks for cancellation.
pub(super) const POLL: Duration = Duration::from_millis(25);
const PIECE_BYTES: usize = 128 << 10;
const PIECES_IN_FLIGHT: usize = 16;

/// Why one try failed.
pub(super) enum Fault {
    /// Another try may work, after the pause that the server asked for, if any.
    Passing(String, Option<Duration>),
    Final(Error),
}

impl Fault {
    pub(super) fn passing(why: impl Into<String>) -> Self {
        Self::Passing(why.into(), None)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// The error for a download that may work another time.
pub(super) fn cannot_download(what: &str, why: impl Into<String>, fix: &str) -> Error {
    Error::new(ErrorKind::Io, format!("cannot download {what}"), why, fix)
}

/// The caller's wish to stop.
#[derive(Clone, Copy)]
pub(super) struct Cancel<'a>(pub(super) Option<&'a AtomicBool>);

impl Cancel<'_> {
    pub(super) fn check(self) -> Result<()> {
        if self.0.is_some_and(|flag| flag.load(Relaxed)) {
            let fix = "The next try continues where this one stopped.";
            return Err(Error::new(ErrorKind::Cancelled, "the download stopped", "it was cancelled", fix));
        }
        Ok(())
    }

    pub(super) fn sleep(self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            self.check()?;
            thread::sleep(left.min(POLL));
        }
        self.check()
    }

    /// `None` once the sender is gone.
    fn receive<T>(self, receiver: &Receiver<T>, patience: Duration) -> Result<Option<T>, Fault> {
        let start = Instant::now();
        loop {
            self.check()?;
            match receiver.recv_timeout(POLL) {
                Ok(message) => return Ok(Some(message)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) if start.elapsed() < patience => {}
                Err(RecvTimeoutError::Timeout) => {
                    return Err(Fault::passing(format!("the server was silent for {patience:?}")));
                }
            }
        }
    }
}

/// An answer whose body may still be arriving.
pub(super) struct Response {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    /// The headers of the redirects that led here, the first first.
    pub(super) earlier: Vec<HeaderMap>,
    /// An empty piece marks the end.
    body: Receiver<Result<Vec<u8>, String>>,
}

impl Response {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// How long the server asks to be left alone.
    fn pause(&self) -> Option<Duration> {
        // As in `"api";r=0;t=55`: no requests remain, for 55 seconds and a part of one.
        let until_reset = |limit: &str| {
            let number = |name| {
                let mut parameters = limit.split(';').filter_map(|parameter| parameter.split_once('='));
                parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u32>().ok()
            };
            number("t").filter(|_| number("r").unwrap_or(0) == 0).map(|seconds| u64::from(seconds) + 1)
        };
        let limits = self.headers.get_all("ratelimit").iter().filter_map(|value| value.to_str().ok());
        let reset = limits.flat_map(|limits| limits.split(',')).filter_map(until_reset).max();
        let seconds =
            reset.filter(|_| self.status == 429).or_else(|| self.header("retry-after")?.parse().ok());
        seconds.map(Duration::from_secs)
    }

    /// A header from the first answer on the way here that has it.
    pub(super) fn first_header(&self, name: &str) -> Option<&str> {
        self.earlier.iter().chain([&self.headers]).find_map(|headers| headers.get(name))?.to_str().ok()
    }
}

pub(super) struct Client<'a> {
    pub(super) endpoint: String,
    pub(super) cancel: Cancel<'a>,
    pub(super) token: Option<Token>,
    origin: Origin,
    /// The endpoint has refused the token and answered without it, so it is sent no more.
    is_anonymous: Cell<bool>,
    patience: Patience,
    direct: Agent,
    /// For http and for https. An unusable setting is an error only once it is needed.
    proxied: [Option<Result<Agent>>; 2],
    no_proxy: String,
}

#[derive(PartialEq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let secure = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Some(Self { secure, host: uri.host()?.to_ascii_lowercase(), port })
    }

    /// Whether a NO_PROXY list names this host or a domain above it.
    fn is_among(&self, list: &str) -> bool {
        let with_port = format!("{}:{}", self.host, self.port);
        list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).any(|entry| {
            let domain = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
            let within = |host: &str| host == domain || host.ends_with(&format!(".{domain}"));
            entry == "*" || within(self.host.trim_matches(['[', ']'])) || within(&with_port)
        })
    }
}

fn agent(proxy: Option<Proxy>, patience: Patience) -> Agent {
    // The caller has stopped waiting long before these end an abandoned exchange's thread.
    let late = Some(2 * patience.answer.max(patience.piece));
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far easier to build than AWS-LC"
    )]
    let cryptography = std::sync::Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(cryptography);
    Agent::config_builder()
        .proxy(proxy)
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("surefoot/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(late)
        .timeout_per_read(late)
        .build()
        .new_agent()
}

impl<'a> Client<'a> {
    pub(super) fn new(config: &HubConfig, patience: Patience, cancel: Cancel<'a>) -> Result<Self> {
        let endpoint = config.endpoint();
        let origin = Origin::of(&endpoint).ok_or_else(|| {
            let why = format!("{:?} is not an http or https address", printable(&endpoint));
            Error::new(
                ErrorKind::Usage,
                "cannot use HF_ENDPOINT",
                why,
                "Write it as https://HOST, or unset it.",
            )
        })?;
        let proxied = [["http_proxy", "HTTP_PROXY"], ["https_proxy", "HTTPS_PROXY"]].map(|[lower, upper]| {
            let proxy = Proxy::new(&config.text(&[lower, upper, "all_proxy", "ALL_PROXY"])?).ok();
            let proxy =
                proxy.filter(|proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https));
            // The setting may hold a password, so it is not shown.
            Some(proxy.map(|proxy| agent(Some(proxy), patience)).ok_or_else(|| {
                let what = format!("cannot use the proxy in {upper} or ALL_PROXY");
                let why = "it is not the address of an HTTP or HTTPS proxy (SOCKS is not supported)";
                Error::new(ErrorKind::Usage, what, why, format!("Set {upper} to http://HOST:PORT."))
            }))
        });
        Ok(Self {
            endpoint,
            cancel,
            origin,
            token: config.token()?,
            is_anonymous: Cell::new(false),
            patience,
            direct: agent(None, patience),
            proxied,
            no_proxy: config.text(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
        })
    }

    /// Tries until it works. A try that gets further than any before says so, and then costs no retry.
    pub(super) fn retrying<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Fault>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut further = false;
            let (why, asked) = match attempt(&mut further) {
                Ok(done) => return Ok(done),
                Err(Fault::Final(error)) => return Err(error),
                Err(Fault::Passing(why, asked)) => (why, asked),
            };
            failures = if further { 0 } else { failures };
            let pause = asked.unwrap_or(self.patience.pause * (1 << failures));
            if failures == self.patience.retries || pause > LONGEST_PAUSE {
                let remedy = match asked {
                    Some(pause) => format!("Wait for {} s, as the server asks,", pause.as_secs()),
                    None => "Check the connection, HF_ENDPOINT and HTTPS_PROXY,".to_owned(),
                };
                let fix = format!("{remedy} and try again: what has arrived is kept.");
                return Err(cannot_download(what, printable(&why), &fix));
            }
            match asked.filter(|pause| !pause.is_zero()) {
                Some(pause) => tracing::warn!(
                    "waiting {} s, as asked, before trying {what} again: {why}",
                    pause.as_secs()
                ),
                None => tracing::debug!("trying {what} again: {why}"),
            }
            failures += 1;
            self.cancel.sleep(pause)?;
        }
    }

    /// Asks for `path` at the endpoint. Redirects are followed until `enough` is content with one.
    pub(super) fn request(
        &self,
        method: &Method,
        path: &str,
        range: Option<&str>,
        enough: impl Fn(&Response) -> bool,
    ) -> Result<Response, Fault> {
        let (mut url, mut earlier) = (format!("{}/{path}", self.endpoint), Vec::new());
        while earlier.len() <= MOST_REDIRECTS {
            let response = Response { earlier, ..self.exchange_as_user(method, &url, range)? };
            match (response.status, response.header("location")) {
                (301..=303 | 307 | 308, Some(location)) if !enough(&response) => url = join(&url, location),
                (status @ (408 | 429 | 500..), _) => {
                    let limited = match (status, self.token.is_none() || self.is_anonymous.get()) {
                        (429, true) => " (the rate limit is reached; a token in HF_TOKEN allows more)",
                        (429, false) => " (the rate limit is reached)",
                        _ => "",
                    };
                    return Err(Fault::Passing(
                        format!("the server answers {status}{limited}"),
                        response.pause(),
                    ));
                }
                _ => return Ok(response),
            }
            earlier = response.earlier;
            earlier.push(response.headers);
        }
        Err(self.nonsense("it redirects in a circle").into())
    }

    /// The next piece of a body; `None` at its end.
    pub(super) fn piece(&self, response: &Response) -> Result<Option<Vec<u8>>, Fault> {
        match self.cancel.receive(&response.body, self.patience.piece)? {
            Some(Ok(piece)) => Ok(Some(piece).filter(|piece| !piece.is_empty())),
            Some(Err(why)) => Err(Fault::passing(format!("the connection was lost ({why})"))),
            None => Err(Fault::passing("the connection was lost")),
        }
    }

    /// The error for an answer that no Hub would give.
    pub(super) fn nonsense(&self, why: impl AsRef<str>) -> Error {
        let what = format!("cannot use the answer of {}", self.origin.host);
        let fix = "Check HF_ENDPOINT, and whether a proxy or a login page is in the way.";
        Error::new(ErrorKind::Io, what, printable(why.as_ref()), fix)
    }

    /// With the token, where it belongs. The Hub refuses an expired one even for a public model, which needs none.
    fn exchange_as_user(&self, method: &Method, url: &str, range: Option<&str>) -> Result<Response, Fault> {
        let is_sent = !self.is_anonymous.get() && Origin::of(url).as_ref() == Some(&self.origin);
        let token = self.token.as_ref().filter(|_| is_sent);
        let response = self.exchange(method, url, range, token)?;
        let Some(token) = token.filter(|_| response.status == 401) else { return Ok(response) };
        let anonymous = self.exchange(method, url, range, None)?;
        if matches!(anonymous.status, 401 | 403) {
            return Ok(response);
        }
        self.is_anonymous.set(true);
        let (why, fix) = token.refused();
        tracing::warn!("{why}, so only public models can be downloaded. {fix}");
        Ok(anonymous)
    }

    fn exchange(
        &self,
        method: &Method,
        url: &str,
        range: Option<&str>,
        token: Option<&Token>,
    ) -> Result<Response, Fault> {
        let origin = Origin::of(url)
            .ok_or_else(|| self.nonsense("it redirects to something that is no web address"))?;
        let proxied =
            self.proxied[usize::from(origin.secure)].clone().filter(|_| !origin.is_among(&self.no_proxy));
        let route = if proxied.is_some() { " through the proxy" } else { "" };
        let agent = proxied.transpose()?.unwrap_or_else(|| self.direct.clone());
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {}", token.secret));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={range}"));
        }
        let request = request.body(()).map_err(|error| self.nonsense(error.to_string()))?;

        let ((head_sender, head), (body_sender, body)) =
            (mpsc::channel(), mpsc::sync_channel(PIECES_IN_FLIGHT));
        let work = move || match agent.run(request) {
            Ok(response) => {
                let (parts, body) = response.into_parts();
                let (mut reader, mut open) = (body.into_reader(), head_sender.send(Ok(parts)).is_ok());
                while open {
                    let mut piece = vec![0; PIECE_BYTES];
                    let read = reader.read(&mut piece).map_err(|error| error.to_string());
                    piece.truncate(*read.as_ref().unwrap_or(&0));
                    open = !piece.is_empty() & body_sender.send(read.map(|_| piece)).is_ok();
                }
            }
            Err(error) => drop(head_sender.send(Err(error.to_string()))),
        };
        let unreachable = |why: String| format!("{} cannot be reached{route} ({why})", origin.host);
        thread::Builder::new()
            .name("download".into())
            .spawn(work)
            .map_err(|error| Fault::passing(error.to_string()))?;
        let patience = if method == Method::HEAD { self.patience.answer } else { self.patience.piece };
        match self.cancel.receive(&head, patience)?.unwrap_or_else(|| Err("no answer".to_owned())) {
            Ok(parts) => Ok(Response {
                status: parts.status.as_u16(),
                headers: parts.headers,
                earlier: Vec::new(),
                body,
            }),
            Err(why) if why.contains("ertificate") => {
                let fix =
                    "Check the clock, and add your network's certificate authority to the system's store.";
                let why = printable(&unreachable(why));
                Err(Error::new(ErrorKind::Io, "cannot download securely", why, fix).into())
            }
            Err(why) => Err(Fault::passing(unreachable(why))),
        }
    }
}

/// The address that a redirect from `url` to `location` means.
fn join(url: &str, location: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let rest = rest.split('?').next().unwrap_or_default();
    match location.split('/').next().unwrap_or_default() {
        first if first.ends_with(':') => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        "" => format!("{scheme}://{}{location}", rest.split('/').next().unwrap_or_default()),
        _ => format!("{scheme}://{}/{location}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_as_in_a_browser() {
        let from = "https://hub.test/a/b?x=/y";
        assert_eq!(join(from, "http://cdn.test/c"), "http://cdn.test/c");
        assert_eq!(join(from, "//cdn.test/c"), "https://cdn.test/c");
        assert_eq!(join(from, "/c?next=http://d"), "https://hub.test/c?next=http://d");
        assert_eq!(join(from, "c"), "https://hub.test/a/c");
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let same = |url| Origin::of(url) == Origin::of("https://hub.test");
        assert!(same("https://HUB.test:443/a"));
        for other in
            ["http://hub.test", "https://hub.test:444", "https://cdn.hub.test", "https://hub.test@cdn.test"]
        {
            assert!(!same(other), "{other}");
        }
    }

    #[test]
    fn no_proxy_names_hosts_and_the_domains_above_them() {
        let origin = Origin::of("https://cdn.hub.test").unwrap();
        for list in ["*", "a, hub.test", ".hub.test", "*.hub.test", "CDN.hub.test:443"] {
            assert!(origin.is_among(list), "{list}");
        }
        for list in ["", "ub.test", "hub.test:80", ","] {
            assert!(!origin.is_among(list), "{list}");
        }
    }
}
