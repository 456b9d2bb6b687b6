//! Compiles CUDA kernels on a machine without a GPU. The test runs again in a process whose driver
//! is `driver.rs`, where CubeCL hands each launched kernel to NVRTC. `ptxas` then assembles it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use burn::tensor::Device;
use rayon::prelude::*;

/// The compute capability, the target, and the KiB of shared memory for one cube.
pub type Card = (u32, &'static str, u32);

/// What `ptxas` says of one kernel.
#[derive(Debug)]
pub struct Assembled {
    pub name: String,
    pub report: String,
}

/// The kernels that `launch` runs on each of the `cards`. It is `None` in the process that
/// launches, and where the test skips. Call this once, from the test's own thread.
pub fn assemble(cards: &[Card], launch: impl Fn(&Device)) -> Option<Vec<Assembled>> {
    if env::var_os("FAKE_CUDA_DEVICE").is_some() {
        launch(&Device::cuda(0));
        return None;
    }
    let test = thread::current().name().unwrap().to_owned();
    let Some(toolkit) = env::var_os("DSV_CUDA_TOOLKIT").map(PathBuf::from) else {
        let _ = writeln!(
            std::io::stderr(),
            "SKIPPED {test}: DSV_CUDA_TOOLKIT is not set"
        );
        return None;
    };
    // The PTX stays beside the test program, for reading.
    let program = env::current_exe().unwrap();
    let folder = program.with_extension("cuda");
    let _ = fs::remove_dir_all(&folder);
    build_driver(&folder);
    let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let libraries = [folder.clone()]
        .into_iter()
        .chain(env::split_paths(&libraries));
    let libraries = env::join_paths(libraries).unwrap();

    let of_card = |&(capability, target, shared_kib): &Card| {
        fs::create_dir(folder.join(target)).unwrap();
        run(Command::new(&program)
            .args(["--exact", &test])
            .env("FAKE_CUDA_DEVICE", format!("{capability} {shared_kib}"))
            .env("FAKE_CUDA_PTX", folder.join(target))
            .env("CUDA_PATH", &toolkit)
            .env("LD_LIBRARY_PATH", &libraries));
        let files = fs::read_dir(folder.join(target)).unwrap();
        let files = Vec::from_iter(files.map(|entry| entry.unwrap().path()));
        let each = files.par_iter().map(|ptx| ptxas(&toolkit, target, ptx));
        each.collect::<Vec<_>>()
    };
    Some(cards.par_iter().flat_map(of_card).collect())
}

fn build_driver(folder: &Path) {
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
    fs::copy(folder.join("libcuda.so"), folder.join("libcublasLt.so")).unwrap();
}

fn ptxas(toolkit: &Path, target: &str, ptx: &Path) -> Assembled {
    let text = fs::read_to_string(ptx).unwrap();
    let (_, entry) = text.split_once(".entry ").unwrap();
    Assembled {
        name: entry.split('(').next().unwrap().to_owned(),
        report: run(Command::new(toolkit.join("bin/ptxas"))
            .args(["-v", "-arch", target, "-o"])
            .args([&ptx.with_extension("cubin"), ptx])),
    }
}

/// Returns the standard error of a command that must succeed.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{out}{log}");
    log.into_owned()
}
