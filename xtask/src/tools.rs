//! The programs that the tests use, and their installation on Debian and its relatives.

use std::process::{Command, Stdio};

struct Tool {
    packages: &'static [&'static str],
    present: fn() -> bool,
    /// Tells the tests that they may not skip.
    variable: &'static str,
}

const TOOLS: [Tool; 3] = [
    Tool {
        packages: &["ffmpeg"],
        present: || succeeds(&["ffmpeg", "-version"]),
        variable: "DSV_REQUIRE_FFMPEG",
    },
    Tool {
        packages: &["mesa-vulkan-drivers", "libvulkan1"],
        present: has_software_vulkan,
        variable: "DSV_REQUIRE_WGPU",
    },
    Tool {
        packages: &["chromium"],
        present: || {
            let named = std::env::var("DSV_CHROMIUM");
            succeeds(&[named.as_deref().unwrap_or("chromium"), "--version"])
        },
        variable: "DSV_REQUIRE_CHROMIUM",
    },
];

fn succeeds(words: &[&str]) -> bool {
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .stdin(Stdio::null())
        .output()
        .is_ok_and(|output| output.status.success())
}

/// Whether Mesa's lavapipe and the loader that finds it are both installed.
fn has_software_vulkan() -> bool {
    let drivers = std::fs::read_dir("/usr/share/vulkan/icd.d")
        .into_iter()
        .flatten()
        .flatten();
    let libraries = Command::new("/sbin/ldconfig").arg("-p").output();
    drivers
        .into_iter()
        .any(|entry| entry.file_name().to_string_lossy().starts_with("lvp_icd"))
        && libraries
            .is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("libvulkan.so.1"))
}

/// Installs as root, or through a `sudo` that asks for no password.
fn install(packages: &[&str]) -> crate::Outcome {
    let is_root = Command::new("id")
        .arg("-u")
        .output()
        .is_ok_and(|output| output.stdout == b"0\n");
    if !succeeds(&["apt-get", "--version"]) || !(is_root || succeeds(&["sudo", "-n", "true"])) {
        return Err("that takes apt-get and root".to_owned());
    }
    let apt = |args: &[&str]| {
        let sudo: &[&str] = if is_root { &[] } else { &["sudo", "-n"] };
        let words = [
            sudo,
            &["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"],
            args,
        ]
        .concat();
        crate::run(Command::new(words[0]).args(&words[1..]))
    };
    eprintln!("installing {}", packages.join(" "));
    // One unreachable source fails the update, though the others may hold the packages.
    let _ = apt(&["update"]);
    apt(&[&["install", "-y", "--no-install-recommends"], packages].concat())
}

/// Installs what is missing, or prints how to. Returns the variable of each tool that is present.
pub fn provide() -> Vec<&'static str> {
    // One at a time, so that a package that this system lacks does not hold up the others.
    for tool in TOOLS.iter().filter(|tool| !(tool.present)()) {
        if let Err(cause) = install(tool.packages) {
            eprintln!("Some tests will be skipped, for lack of a tool ({cause}). On Debian, run:");
            eprintln!("    sudo apt-get install {}", tool.packages.join(" "));
        }
    }
    TOOLS
        .iter()
        .filter(|tool| (tool.present)())
        .map(|tool| tool.variable)
        .collect()
}
