//! Project commands: `cargo xtask pipeline | test | bench | drop-in | semver | dist`. It only runs other
//! programs, so it has no dependencies and builds in seconds.

mod dist;
mod notices;
mod pipeline;
mod semver;
mod tools;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, io};

const USAGE: &str = "\
usage: cargo xtask COMMAND [ARGS]

  pipeline  prepare, train stage 1, train stage 2, evaluate, sample and report
            takes --prompt TEXT and the arguments of `dsv train`
  test      install FFmpeg, Chromium and a software Vulkan driver if missing, then run every test
            takes the arguments of `cargo test`
  bench     run the benchmarks; `cargo xtask bench --help` lists its arguments
  drop-in   build and run examples/drop-in, which uses Burn's default features
            takes --device wgpu|cuda
  semver    check that programs written against the last release still build
            takes another revision to compare with
  dist      write an archive of the program and its manual to target/dist, and try it";

type Outcome = Result<(), String>;

fn main() -> ExitCode {
    let args: Result<Vec<String>, _> = env::args_os()
        .skip(1)
        .map(|arg| arg.into_string())
        .collect();
    let outcome = match args.as_deref().map(<[String]>::split_first) {
        Ok(Some((command, rest))) if command == "pipeline" => pipeline::run(rest),
        Ok(Some((command, rest))) if command == "test" => test(rest),
        Ok(Some((command, rest))) if command == "bench" => {
            run(cargo(&["run", "--release", "--package", "dsv-benches", "--"]).args(rest))
        }
        Ok(Some((command, rest))) if command == "drop-in" => drop_in(rest),
        Ok(Some((command, rest))) if command == "semver" => semver::run(rest),
        Ok(Some((command, rest))) if command == "dist" => dist::run(rest),
        Ok(Some((flag, _))) if ["-h", "--help", "help"].contains(&flag.as_str()) => {
            println!("{USAGE}");
            Ok(())
        }
        Ok(_) => Err(format!("name a command\n{USAGE}")),
        Err(arg) => Err(format!("{arg:?} is not UTF-8")),
    };
    outcome.map_or_else(
        |message| {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn test(args: &[String]) -> Outcome {
    let mut command = cargo(&["test", "--release", "--workspace"]);
    // With its tool present, a test that cannot use it must fail rather than skip.
    for variable in tools::provide() {
        command.env(variable, "1");
    }
    run(command.args(args))
}

fn drop_in(args: &[String]) -> Outcome {
    // Checked here too, because the example's own answer comes after a long build.
    if !["", "--device=wgpu", "--device=cuda"].contains(&args.join("=").as_str()) {
        return Err("drop-in takes only --device wgpu or --device cuda".to_owned());
    }
    let example = root().join("examples/drop-in");
    run(cargo(&["run", "--"]).args(args).current_dir(&example))?;
    run(cargo(&["test", "--test", "kernels", "--"])
        .args(args)
        .current_dir(&example))
}

/// The checkout.
fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().expect("xtask lies in the checkout")
}

fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(args);
    // These describe xtask. The build script of `ring` watches them, so passing them on would
    // rebuild it and all above it after each plain cargo command.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

fn run(command: &mut Command) -> Outcome {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    let line = words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ");
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("`{line}` ended with {status}")),
        Err(error) => Err(format!("`{line}` could not start: {error}")),
    }
}
