//! What the integration tests of several crates need from outside: FFmpeg and real clips.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

/// Writes past the test harness's capture, so that a skip is never silent.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {why}",
        thread.name().unwrap_or("a test")
    );
}

/// Whether FFmpeg runs. With `DSV_REQUIRE_FFMPEG` set, its absence fails the test.
pub fn has_ffmpeg() -> bool {
    let found = Command::new("ffmpeg").arg("-version").output().is_ok();
    if !found {
        assert!(
            std::env::var_os("DSV_REQUIRE_FFMPEG").is_none(),
            "FFmpeg is required"
        );
        skip("FFmpeg is not installed");
    }
    found
}

/// A folder of real videos under `DSV_TEST_DATA`.
pub fn real_videos(folder: &str) -> Option<PathBuf> {
    let Some(root) = std::env::var_os("DSV_TEST_DATA") else {
        skip("DSV_TEST_DATA is not set");
        return None;
    };
    has_ffmpeg().then(|| PathBuf::from(root).join(folder))
}
