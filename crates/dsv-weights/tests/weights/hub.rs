//! Guards against needless downloads, half files in the cache, and waiting on a hub that is down.

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use dsv_weights::{Error, Hub, Place};
use tempfile::{TempDir, tempdir};

use crate::server::{COMMIT, Server};
use crate::{assert_says, fixture};

const VAE: &str = "vae/diffusion_pytorch_model.safetensors";

fn pipeline(most: usize) -> (Server, Hub, TempDir) {
    let (server, cache) = (
        Server::start(fixture("wan-pipeline"), most),
        tempdir().unwrap(),
    );
    let hub = Hub::new(&server.endpoint, cache.path());
    (server, hub, cache)
}

fn fingerprint(name: &str, component: &str, hub: &Hub) -> Result<String, Error> {
    Place::open_with(name, hub)?
        .component(component)?
        .weights()?
        .fingerprint(|_| true)
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let (server, mut hub, _cache) = pipeline(usize::MAX);
    let local = fingerprint(
        fixture("wan-pipeline").to_str().unwrap(),
        "transformer",
        &hub,
    )
    .unwrap();
    assert_eq!(
        fingerprint("owner/name", "transformer", &hub).unwrap(),
        local
    );
    let fetched = server.fetched();
    assert_eq!(
        fetched.len(),
        4,
        "a config, an index and two shards: {fetched:?}"
    );

    server.requests.lock().unwrap().clear();
    assert_eq!(
        fingerprint("owner/name/transformer", "transformer", &hub).unwrap(),
        local
    );
    hub.offline = true;
    assert_eq!(
        fingerprint("owner/name", "transformer", &hub).unwrap(),
        local
    );
    assert_says(
        fingerprint("owner/name", "vae", &hub),
        &["owner/name", "HF_HUB_OFFLINE"],
    );
    assert_eq!(server.requests.lock().unwrap().len(), 0);
}

#[test]
fn a_broken_download_is_never_used_and_goes_on_later() {
    let whole = fs::read(fixture("wan-pipeline").join(VAE)).unwrap();
    let (_server, hub, _cache) = pipeline(whole.len() / 6);
    let place = Place::open_with("owner/name", &hub).unwrap();
    assert_says(place.file(VAE), &["broke off"]);
    assert_eq!(place.present(VAE), None);
    assert!(fs::read(place.file(VAE).unwrap()).unwrap() == whole);
}

#[test]
fn callers_that_want_one_file_share_one_download() {
    let (server, hub, _cache) = pipeline(usize::MAX);
    let place = Place::open_with("owner/name", &hub).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| place.file(VAE).unwrap());
        }
    });
    assert_eq!(server.fetched(), [VAE]);
}

#[test]
fn renamed_private_and_missing_models() {
    let (_server, mut hub, _cache) = pipeline(usize::MAX);
    let expected = fingerprint("owner/name", "vae", &hub).unwrap();
    assert_eq!(fingerprint("owner/old", "vae", &hub).unwrap(), expected);
    assert_says(
        fingerprint("owner/name", "unet", &hub),
        &["has no", "unet/config.json"],
    );
    assert_says(
        fingerprint("owner/private", "vae", &hub),
        &["not a folder", "HF_TOKEN"],
    );
    hub.token = Some("secret".into());
    assert_eq!(fingerprint("owner/private", "vae", &hub).unwrap(), expected);
    assert!(!format!("{hub:?}").contains("secret"));
}

#[test]
fn a_pickle_is_reported_without_being_fetched() {
    let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(folder.path().join("pytorch_model.bin"), "pickle").unwrap();
    let server = Server::start(folder.path().to_owned(), usize::MAX);
    let place = Place::open_with("owner/name", &Hub::new(&server.endpoint, cache.path())).unwrap();
    assert_says(place.weights(), &["pickle"]);
    assert!(server.fetched().is_empty());
}

#[test]
fn a_hub_that_is_silent_or_hangs_up_gives_one_message_quickly() {
    let (listener, cache) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        tempdir().unwrap(),
    );
    let mut hub = Hub::new(
        &format!("http://{}", listener.local_addr().unwrap()),
        cache.path(),
    );
    hub.timeout = Duration::from_millis(300);
    let started = Instant::now();
    let expected = ["cannot fetch owner/name", &hub.endpoint, "HF_ENDPOINT"];
    assert_says(fingerprint("owner/name", "vae", &hub), &expected);
    std::thread::spawn(move || listener.incoming().for_each(drop));
    assert_says(fingerprint("owner/name", "vae", &hub), &expected);
    assert!(started.elapsed() < Duration::from_secs(10));
}

#[test]
fn a_busy_hub_is_asked_again_and_never_means_that_a_file_is_absent() {
    let (server, mut hub, _cache) = pipeline(usize::MAX);
    hub.backoff = Duration::from_millis(1);
    let place = Place::open_with("owner/name/vae", &hub).unwrap();
    place.weights().unwrap();
    server.answer_with(&["503 Down"; 6]);
    assert_says(place.optional("config.json"), &["owner/name", "status 503"]);
    let later = ["86400", "Fri, 01 Jan 2100 00:00:00 GMT"];
    for after in later {
        server.answer_with(&[&format!("429 Busy\r\nRetry-After: {after}")]);
        assert_says(place.optional("config.json"), &["status 429", "try again"]);
        assert_eq!(server.requests.lock().unwrap().len(), 1);
    }

    let listed = format!("200 OK\r\nX-Repo-Commit: {COMMIT}");
    server.answer_with(&[
        "429 Busy\r\nRetry-After: 1",
        "500 Oops",
        &listed,
        "502 Oops",
    ]);
    let started = Instant::now();
    let config = place.optional("config.json").unwrap().unwrap();
    assert!(started.elapsed() >= Duration::from_secs(1));
    let expected = fs::read(fixture("wan-pipeline").join("vae/config.json"));
    assert_eq!(fs::read(config).unwrap(), expected.unwrap());
}

#[test]
fn an_absent_file_is_asked_for_once() {
    let (server, mut hub, _cache) = pipeline(usize::MAX);
    let place = |hub: &Hub| Place::open_with("owner/name/vae", hub).unwrap();
    place(&hub).file("config.json").unwrap();
    server.answer_with(&[]);
    for _ in 0..2 {
        assert_eq!(place(&hub).optional("extra.toml").unwrap(), None);
    }
    assert_eq!(server.requests.lock().unwrap().len(), 1);

    // Another address's 404 says nothing of this hub.
    let empty = tempdir().unwrap();
    let wrong = Server::start(empty.path().to_owned(), usize::MAX);
    let root = |endpoint| Place::open_with("owner/name", &Hub::new(endpoint, &hub.cache)).unwrap();
    assert_eq!(
        root(&wrong.endpoint).find(&["model_index.json"]).unwrap(),
        None
    );
    root(&server.endpoint).file("model_index.json").unwrap();

    // A file that was never asked for passes as absent only once the weights are cached.
    let online = place(&hub);
    hub.offline = true;
    assert_eq!(place(&hub).find(&["extra.toml"]).unwrap(), None);
    assert_says(place(&hub).optional("other.toml"), &["HF_HUB_OFFLINE"]);
    online.weights().unwrap();
    assert_eq!(place(&hub).optional("other.toml").unwrap(), None);
}

#[test]
fn a_download_must_match_its_hash() {
    // The digests of "abc", from sha256sum and git hash-object.
    for header in [
        "X-Linked-Etag: \"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\"",
        "ETag: W/\"f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f\"",
    ] {
        let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
        let server = Server::start(folder.path().to_owned(), usize::MAX);
        let hub = Hub::new(&server.endpoint, cache.path());
        let place = Place::open_with("owner/name", &hub).unwrap();
        let fetch = |text: &str| {
            fs::write(folder.path().join("file"), text).unwrap();
            server.answer_with(&[&format!("200 OK\r\nX-Repo-Commit: {COMMIT}\r\n{header}")]);
            place.file("file")
        };
        assert_says(fetch("abd"), &["file does not match the hash"]);
        assert_eq!(server.fetched(), ["file"; 2]);
        assert_eq!(place.present("file"), None);
        assert_eq!(fs::read(fetch("abc").unwrap()).unwrap(), b"abc");
    }
}

#[test]
fn a_revision_is_resolved_once_and_all_files_come_from_its_commit() {
    let (server, hub, cache) = pipeline(usize::MAX);
    let expected = fingerprint("owner/name@v2/vae", "vae", &hub).unwrap();
    let requests = server.requests.lock().unwrap().clone();
    let first = requests
        .iter()
        .take_while(|it| it.contains("/owner/name/resolve/v2/"));
    let rest = &requests[first.count()..];
    assert!(rest.len() < requests.len() && rest.iter().all(|it| it.contains(COMMIT)));
    let reference = cache.path().join("models--owner--name/refs/v2");
    assert_eq!(fs::read_to_string(reference).unwrap(), COMMIT);

    server.answer_with(&["404 No\r\nX-Error-Code: RevisionNotFound"]);
    let by_commit = fingerprint(&format!("owner/name@{COMMIT}"), "vae", &hub);
    assert_eq!(by_commit.unwrap(), expected);
    assert_says(
        fingerprint("owner/name@v3", "vae", &hub),
        &["has no revision v3"],
    );
    assert_says(fingerprint("owner/name@..", "vae", &hub), &["no folder"]);
}
