//! A hub on the loopback interface, which serves one folder as `owner/name`.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct Server {
    pub endpoint: String,
    /// The method and the path of each request.
    pub requests: Arc<Mutex<Vec<String>>>,
    /// A status with headers for each of the next requests, in place of the right one.
    pub script: Arc<Mutex<VecDeque<String>>>,
}

impl Server {
    /// Hangs up after `most` bytes of any body. `owner/old` is the model's former name, and
    /// `owner/private` is the same model for the token `secret`.
    pub fn start(folder: PathBuf, most: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        let script = Arc::<Mutex<VecDeque<String>>>::default();
        let next = script.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let scripted = next.lock().unwrap().pop_front();
                answer(stream.unwrap(), &folder, most, &log, scripted);
            }
        });
        Self {
            endpoint,
            requests,
            script,
        }
    }

    pub fn answer_with(&self, statuses: &[&str]) {
        *self.script.lock().unwrap() = statuses.iter().map(|&it| it.to_owned()).collect();
        self.requests.lock().unwrap().clear();
    }

    /// The files whose contents were asked for.
    pub fn fetched(&self) -> Vec<String> {
        let requests = self.requests.lock().unwrap();
        let gets = requests.iter().filter(|request| request.starts_with("GET"));
        gets.map(|request| request.split_once(COMMIT).unwrap().1[1..].to_owned())
            .collect()
    }
}

fn answer(
    mut stream: TcpStream,
    folder: &Path,
    most: usize,
    log: &Mutex<Vec<String>>,
    scripted: Option<String>,
) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let request: Vec<_> = lines[0].split(' ').collect();
    let (method, path) = (request[0], request[1]);
    log.lock().unwrap().push(format!("{method} {path}"));
    let parts: Vec<_> = path.splitn(6, '/').collect();
    let allowed = parts[2] == "name" || header("Authorization: Bearer ") == Some("secret");
    let from =
        header("Range: bytes=").map_or(0, |from| from.trim_end_matches('-').parse().unwrap());
    let (status, body) = match std::fs::read(folder.join(parts[5])) {
        _ if parts[2] == "old" => (
            format!("307 Moved\r\nLocation: {}", path.replace("/old/", "/name/")),
            vec![],
        ),
        _ if !allowed => ("401 Unauthorized".into(), vec![]),
        Err(_) => ("404 Not Found".into(), vec![]),
        Ok(bytes) => {
            let status = if from > 0 { 206 } else { 200 };
            (
                format!("{status} OK\r\nX-Repo-Commit: {COMMIT}"),
                bytes[from..].to_vec(),
            )
        }
    };
    let status = scripted.unwrap_or(status);
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let sent = if method == "GET" {
        body.len().min(most)
    } else {
        0
    };
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
}
