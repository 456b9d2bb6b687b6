//! Guards against needless downloads, half files in the cache, and waiting on a hub that is down.

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use dsv_weights::{Error, Hub, Place};
use tempfile::{TempDir, tempdir};

use crate::server::Server;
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
