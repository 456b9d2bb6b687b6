//! Brings one file from the hub into the cache.
//!
//! `hf-hub` gives the cache's layout but not the requests. Its client waits for ever on a silent
//! server, gives up after five seconds when another process is fetching the same file, and looks for
//! the commit in the answer to a GET, where some mirrors send it only for a HEAD.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use hf_hub::Repo;

use crate::digest::{Digest, is_hex};
use crate::request::Failure;
use crate::{Error, Hub};

/// Where Hugging Face's libraries record the files that a commit lacks.
const ABSENT: &str = ".no_exist";
const MAX_REDIRECTS: u32 = 5;
/// Each attempt at a file goes on from where the one before broke off.
const ATTEMPTS: usize = 4;

pub(crate) struct Download<'a> {
    pub hub: &'a Hub,
    pub model: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    pub file: &'a str,
}

/// What the hub says of a file that it has.
pub(crate) struct Listed {
    commit: String,
    digest: Option<Digest>,
}

impl Download<'_> {
    /// The file's path, if it is in the cache.
    pub fn cached(&self) -> Option<PathBuf> {
        Some(self.path("snapshots", &self.pinned()?)).filter(|path| path.exists())
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    pub fn run(&self) -> Result<Option<PathBuf>, Failure> {
        let Some(listed) = self.look_up()? else {
            return Ok(None);
        };
        let path = self.path("snapshots", &listed.commit);
        let blobs = self.folder().join("blobs");
        for folder in [&blobs, path.parent().unwrap_or(&blobs)] {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
        }
        let stem = blake3::hash(format!("{}/{}", listed.commit, self.file).as_bytes()).to_hex();
        let [lock, part] = ["lock", "part"].map(|ending| blobs.join(format!("{stem}.{ending}")));
        let held = File::create(&lock).map_err(Error::io(&lock))?;
        held.lock().map_err(Error::io(&lock))?;
        if !path.exists() {
            // A file that fails its hash is fetched once more, from its start.
            if !(self.fetch(&listed, &part)? || self.fetch(&listed, &part)?) {
                let cause = format!("{} does not match the hash that the hub states", self.file);
                return Err(self.hub.unreachable(self.model, &cause).into());
            }
            fs::rename(&part, &path).map_err(Error::io(&path))?;
        }
        Ok(Some(path))
    }

    /// Completes `part`, and returns whether it is sound. If not, it is removed.
    fn fetch(&self, listed: &Listed, part: &Path) -> Result<bool, Failure> {
        let mut outcome = self.transfer(&listed.commit, part);
        for _ in 1..ATTEMPTS {
            if outcome.as_ref().is_err_and(|failure| failure.is_silence) {
                outcome = self.transfer(&listed.commit, part);
            }
        }
        // The hub has listed the file, so it must not pass for one that is absent.
        outcome.map_err(Error::from)?;
        let matches = listed
            .digest
            .as_ref()
            .map_or(Ok(true), |digest| digest.matches(part));
        let is_sound = matches.map_err(Error::io(part))?;
        if !is_sound {
            fs::remove_file(part).map_err(Error::io(part))?;
        }
        Ok(is_sound)
    }

    /// Asks the hub about the file. `None` is a 404, now or as the cache recorded it.
    pub fn look_up(&self) -> Result<Option<Listed>, Failure> {
        let pinned = self.pinned();
        let endpoint = blake3::hash(self.hub.endpoint.as_bytes()).to_hex();
        let own = format!("{ABSENT}-{}", &endpoint[..16]);
        let is_absent = |commit: &String| {
            [ABSENT, &own]
                .iter()
                .any(|kind| self.path(kind, commit).exists())
        };
        if pinned.as_ref().is_some_and(is_absent) {
            return Ok(None);
        }
        if self.hub.offline {
            return Err(Failure::silence(Error::Unreachable(format!(
                "{} is not a folder, its {} is not in {}, and HF_HUB_OFFLINE forbids a download",
                self.model,
                self.file,
                self.hub.cache.display()
            ))));
        }
        let revision = pinned.as_deref().unwrap_or(self.revision);
        let mut url = self.url(revision);
        for _ in 0..MAX_REDIRECTS {
            let request = self.hub.request("HEAD", &url, 0, self.hub.timeout);
            let response = self.hub.send(&request, self.model, 404)?;
            if response.header("x-error-code") == Some("RevisionNotFound") {
                return Err(Error::Missing(format!(
                    "{} has no revision {revision}; name another, or delete {} to take the newest",
                    self.model,
                    self.folder().display()
                ))
                .into());
            }
            // A commit becomes a folder's name, so it may hold nothing but hexadecimal digits.
            let stated = response
                .header("x-repo-commit")
                .filter(|commit| is_hex(commit));
            if let (Some(commit), None) = (stated, &pinned) {
                record(&self.reference(), commit)?;
            }
            let commit = pinned.clone().or(stated.map(str::to_owned));
            if response.status() == 404 {
                // A 404 that names no commit may come from a wrong address, so it holds for that one alone.
                let kind = if stated.is_some() { ABSENT } else { &own };
                // Without this record the hub is asked again, so a read-only cache is no error.
                let _ = commit.map(|commit| record(&self.path(kind, &commit), ""));
                return Ok(None);
            }
            if let Some(commit) = commit.filter(|_| stated.is_some()) {
                let etag = response.header("x-linked-etag").or(response.header("etag"));
                let digest = etag.and_then(Digest::from_etag);
                return Ok(Some(Listed { commit, digest }));
            }
            // The hub redirects the old name of a model that was renamed.
            let Some(path) = response
                .header("location")
                .filter(|path| path.starts_with('/'))
            else {
                break;
            };
            url = Vec::from_iter(url.split('/').take(3)).join("/") + path;
        }
        Err(self
            .hub
            .unreachable(self.model, "it does not answer as a model hub")
            .into())
    }

    fn folder(&self) -> PathBuf {
        self.hub
            .cache
            .join(Repo::model(self.model.to_owned()).folder_name())
    }

    fn path(&self, kind: &str, commit: &str) -> PathBuf {
        self.folder().join(kind).join(commit).join(self.file)
    }

    fn reference(&self) -> PathBuf {
        self.folder().join("refs").join(self.revision)
    }

    /// The commit of the hub's first answer. All files come from it, so that they belong together.
    fn pinned(&self) -> Option<String> {
        if self.revision.len() == 40 && is_hex(self.revision) {
            return Some(self.revision.to_owned());
        }
        fs::read_to_string(self.reference())
            .ok()
            .filter(|commit| is_hex(commit))
    }

    fn url(&self, revision: &str) -> String {
        format!(
            "{}/{}/resolve/{revision}/{}",
            self.hub.endpoint, self.model, self.file
        )
    }

    /// Appends the rest of the file to `part`.
    fn transfer(&self, commit: &str, part: &Path) -> Result<(), Failure> {
        let failed = Error::io(part);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(part)
            .map_err(&failed)?;
        let mut done = file.metadata().map_err(&failed)?.len();
        let mut request = self.hub.request(
            "GET",
            &self.url(commit),
            MAX_REDIRECTS,
            self.hub.download_timeout,
        );
        if done > 0 {
            request = request.set("Range", &format!("bytes={done}-"));
        }
        let response = self.hub.send(&request, self.model, 416)?;
        if response.status() == 416 && done > 0 {
            // The partial file is complete: the last download stopped just before renaming it.
            return Ok(());
        } else if response.status() >= 300 {
            let cause = format!("status {}", response.status());
            return Err(self.hub.unreachable(self.model, &cause).into());
        }
        if response.status() != 206 {
            file.set_len(0).map_err(&failed)?;
            done = 0;
        }
        let rest = response
            .header("content-length")
            .and_then(|length| length.parse().ok());
        let size = rest.map(|rest| done.saturating_add(rest));
        let (mut body, mut buffer) = (response.into_reader(), vec![0; 1 << 20]);
        loop {
            let count = body.read(&mut buffer).map_err(|error| {
                let cause = format!("{} broke off after {done} bytes: {error}", self.file);
                Failure::silence(self.hub.unreachable(self.model, &cause))
            })?;
            if count == 0 {
                return Ok(file.sync_all().map_err(&failed)?);
            }
            file.write_all(&buffer[..count]).map_err(&failed)?;
            done += count as u64;
            if let Some(progress) = &self.hub.progress {
                progress(self.file, done, size);
            }
        }
    }
}

fn record(path: &Path, text: &str) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    dsv_common::write_atomically(path, |partial| fs::write(partial, text)).map_err(Error::io(path))
}
