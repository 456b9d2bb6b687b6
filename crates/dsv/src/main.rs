//! The `dsv` command. Results go to standard output, and progress to standard error.

mod args;
mod commands;
mod console;
mod signals;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // Without a desktop session, Mesa's device-selection layer prints Wayland errors.
        // SAFETY: no other thread exists yet to read the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let error = match commands::run(args::Cli::parse().command) {
        Ok(code) => return code,
        Err(error) => error,
    };
    // A reader such as `head` that has seen enough is no fault to report.
    if error
        .downcast_ref::<std::io::Error>()
        .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
    {
        eprintln!("error: {error}");
    }
    ExitCode::FAILURE
}
