//! Builds `driver.rs`, and puts it in the place of NVIDIA's libraries for a process.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

pub struct StandIn {
    /// The real one, for NVRTC.
    pub toolkit: PathBuf,
    folder: PathBuf,
}

impl StandIn {
    /// `None` where the test skips.
    pub fn build(folder: &Path) -> Option<Self> {
        let Some(toolkit) = env::var_os("DSV_CUDA_TOOLKIT").map(PathBuf::from) else {
            let test = thread::current().name().unwrap().to_owned();
            let _ = writeln!(
                std::io::stderr(),
                "SKIPPED {test}: DSV_CUDA_TOOLKIT is not set"
            );
            return None;
        };
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("driver.rs"), include_str!("driver.rs")).unwrap();
        run(Command::new("rustc")
            .args([
                "--edition=2024",
                "--crate-type=cdylib",
                "driver.rs",
                "-olibcuda.so",
            ])
            .current_dir(folder));
        for name in ["libcublasLt.so", "libnccl.so.2"] {
            fs::copy(folder.join("libcuda.so"), folder.join(name)).unwrap();
        }
        Some(Self {
            toolkit,
            folder: folder.to_owned(),
        })
    }

    /// Gives `command` a `card` such as `86 99`, and a folder for its kernels' PTX.
    pub fn serve<'a>(&self, command: &'a mut Command, card: &str, ptx: &Path) -> &'a mut Command {
        fs::create_dir_all(ptx).unwrap();
        let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = [self.folder.clone()]
            .into_iter()
            .chain(env::split_paths(&others));
        command
            .env("FAKE_CUDA_DEVICE", card)
            .env("FAKE_CUDA_PTX", ptx)
            .env("XDG_CACHE_HOME", &self.folder)
            .env("CUDA_PATH", &self.toolkit)
            .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
    }
}

/// Returns the standard error of a command that must succeed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{out}{log}");
    log.into_owned()
}
