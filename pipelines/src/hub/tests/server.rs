//! A Hub on loopback, which can be told to fail.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use super::machine::{FIRST, Files, Machine, write};

const CERTIFICATE: &str = include_str!("server.pem");
pub(super) const ALWAYS: usize = usize::MAX;

/// What happens in place of a proper answer.
#[derive(Clone)]
pub(super) enum Fault {
    /// A status line, perhaps with headers after it, and no body.
    Status(String),
    /// This body, whatever the range.
    Body(String),
    /// The connection ends after half of the body.
    Cut,
    /// Nothing comes after half of the body, until the client gives up.
    Stall,
    /// `main` moves to this commit. The answer is proper.
    Push(&'static str),
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) target: String,
    pub(super) headers: BTreeMap<String, String>,
}

struct Rule {
    /// It applies to the requests whose target has this in it.
    part: &'static str,
    times: usize,
    fault: Fault,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) commits: BTreeMap<&'static str, Files>,
    pub(super) main: &'static str,
    pub(super) requests: Vec<Request>,
    /// Whether the listing has only names, as a mirror's may.
    pub(super) lists_only_names: bool,
    /// Whether its ETags are no hashes.
    pub(super) has_own_etags: bool,
    /// Where large files are redirected to.
    pub(super) storage: Option<String>,
    rules: Vec<Rule>,
    is_stopped: bool,
}

pub(super) struct Server {
    pub(super) url: String,
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Server {
    /// Serves these files as the commit `FIRST`.
    pub(super) fn new(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let state = State { commits: BTreeMap::from([(FIRST, files)]), main: FIRST, ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if shared.lock().unwrap().is_stopped {
                    break;
                }
                let shared = Arc::clone(&shared);
                thread::spawn(move || accept(stream, &shared));
            }
        });
        Self { url: format!("http://{address}"), address, state }
    }

    /// A machine that has this server as its endpoint, and trusts it.
    pub(super) fn machine(&self, variables: &[(&str, &str)]) -> Machine {
        let endpoint = format!("{}/", self.url);
        let own = [("HF_ENDPOINT", endpoint.as_str()), ("SSL_CERT_FILE", "~/trusted.pem")];
        let machine = Machine::new(&[&own, variables].concat());
        write(&machine.home.path().join("trusted.pem"), CERTIFICATE);
        machine
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn push(&self, commit: &'static str, files: Files) {
        let mut state = self.state();
        state.commits.insert(commit, files);
        state.main = commit;
    }

    pub(super) fn fail(&self, part: &'static str, times: usize, fault: Fault) {
        self.state().rules.push(Rule { part, times, fault });
    }

    pub(super) fn recover(&self) {
        self.state().rules.clear();
    }

    /// The requests for a body whose target has this `part`.
    pub(super) fn gets(&self, part: &str) -> Vec<Request> {
        let mut requests = self.state().requests.clone();
        requests.retain(|request| request.method == "GET" && request.target.contains(part));
        requests
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_stopped = true;
        }
        // This wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}

pub(super) fn status(line: &str) -> Fault {
    Fault::Status(line.to_owned())
}

/// The name that the Hub gives these contents.
pub(super) fn etag(path: &str, text: &str) -> String {
    let hash = if is_large(path) {
        digest(&SHA256, text.as_bytes())
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0{text}", text.len()).as_bytes())
    };
    String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")))
}

fn is_large(path: &str) -> bool {
    path.ends_with(".safetensors")
}

/// Speaks HTTP or HTTPS, as the client does. As a proxy, it plays the far end of the tunnel itself.
fn accept(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    const TLS_HANDSHAKE: u8 = 22;
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first)?;
    match first[0] {
        b'C' => {
            let request = read_request(&mut stream)?;
            state.lock().unwrap().requests.push(request);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            accept(stream, state)
        }
        TLS_HANDSHAKE => {
            let connection = ServerConnection::new(Arc::new(tls_config())).unwrap();
            serve(StreamOwned::new(connection, stream), state)
        }
        _ => serve(stream, state),
    }
}

fn tls_config() -> ServerConfig {
    let certificate = CertificateDer::from_pem_slice(CERTIFICATE.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(CERTIFICATE.as_bytes()).unwrap();
    #[allow(deprecated, reason = "the client has the same provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    builder.with_no_client_auth().with_single_cert(vec![certificate], key).unwrap()
}

fn read_request(stream: &mut impl Read) -> io::Result<Request> {
    let mut lines = BufReader::new(stream).lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let words = Vec::from_iter(first.split(' '));
    let mut headers = BTreeMap::new();
    for line in lines {
        match line?.split_once(": ") {
            Some((name, value)) => headers.insert(name.to_lowercase(), value.to_owned()),
            None => break,
        };
    }
    Ok(Request { method: words[0].to_owned(), target: words[1].to_owned(), headers })
}

fn serve(mut stream: impl Read + Write, state: &Mutex<State>) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let fault = state.next_fault(&request);
    if let Some(Fault::Push(commit)) = fault {
        state.main = commit;
    }
    let Answer { head, body } = match &fault {
        Some(Fault::Status(head)) => Answer::empty(head),
        Some(Fault::Body(body)) => Answer { head: "200 OK".to_owned(), body: body.clone() },
        _ => state.answer(&request).unwrap_or(Answer::empty("404 Not Found")),
    };
    drop(state);

    let sent = match fault {
        _ if request.method == "HEAD" => "",
        Some(Fault::Cut | Fault::Stall) => &body[..body.len() / 2],
        _ => &body,
    };
    let length = body.len();
    let text = format!("HTTP/1.1 {head}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{sent}");
    stream.write_all(text.as_bytes())?;
    stream.flush()?;
    if matches!(fault, Some(Fault::Stall)) {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

struct Answer {
    /// The status, and the headers after it.
    head: String,
    body: String,
}

impl Answer {
    fn empty(head: &str) -> Self {
        Self { head: head.to_owned(), body: String::new() }
    }
}

impl State {
    fn next_fault(&mut self, request: &Request) -> Option<Fault> {
        let rule = self.rules.iter_mut().find(|rule| rule.times > 0 && request.target.contains(rule.part))?;
        rule.times -= 1;
        Some(rule.fault.clone())
    }

    fn answer(&self, request: &Request) -> Option<Answer> {
        if let Some((_, query)) = request.target.split_once("/api/models/owner/name/revision/") {
            return self.listing(query.strip_suffix("?blobs=true")?);
        }
        let (commit, path) = request.target.split_once("/owner/name/resolve/")?.1.split_once('/')?;
        let text = self.commits.get(commit)?.get(path)?;
        let mut etag = etag(path, text);
        if self.has_own_etags {
            etag.truncate(12);
        }
        let size = text.len();
        if let Some(storage) = self.storage.as_ref().filter(|_| is_large(path)) {
            let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}");
            let location = format!("location: {storage}{}", request.target);
            return Some(Answer::empty(&format!("302 Found\r\netag: \"other\"\r\n{linked}\r\n{location}")));
        }
        let Some(range) = request.headers.get("range") else {
            return Some(Answer { head: format!("200 OK\r\netag: W/\"{etag}\""), body: text.clone() });
        };
        let from: usize = range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()?;
        let head = format!("206 Partial Content\r\ncontent-range: bytes {from}-{}/{size}", size - 1);
        Some(Answer { head, body: text[from..].to_owned() })
    }

    fn listing(&self, revision: &str) -> Option<Answer> {
        let commit = if ["main", "refs%2Fpr%2F1"].contains(&revision) { self.main } else { revision };
        let mut siblings = Vec::new();
        for (path, text) in self.commits.get(commit)? {
            let (etag, size) = (etag(path, text), text.len());
            siblings.push(if self.lists_only_names {
                json!({"rfilename": path})
            } else if is_large(path) {
                json!({"rfilename": path, "size": size, "blobId": FIRST, "lfs": {"sha256": etag, "size": size}})
            } else {
                json!({"rfilename": path, "size": size, "blobId": etag})
            });
        }
        let body = json!({"id": "owner/name", "sha": commit, "siblings": siblings}).to_string();
        Some(Answer { head: "200 OK".to_owned(), body })
    }
}
