//! The `dsv` command. Results go to standard output, and progress to standard error.

mod args;
mod check;
mod commands;
mod console;
mod evaluation;
mod gpu_faults;
mod kernel_cache;
mod logging;
mod ranks;
mod signals;

use std::io;
use std::process::ExitCode;
use std::sync::Once;

use clap::Parser;

/// A short step is bound by the host, much of whose time goes to small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let unset = |name| std::env::var_os(name).is_none();
    // Without a desktop session, Mesa's device-selection layer prints Wayland errors.
    let mesa = unset("XDG_RUNTIME_DIR").then_some(("NODEVICE_SELECT", "1"));
    let loopback = unset("NCCL_SOCKET_IFNAME") && dsv_train::Ranks::on_one_host();
    let nccl = loopback.then_some(("NCCL_SOCKET_IFNAME", "lo"));
    for (name, value) in mesa.into_iter().chain(nccl) {
        // SAFETY: no other thread exists yet to read the environment.
        unsafe { std::env::set_var(name, value) };
    }
    let cli = args::Cli::parse();
    let level = cli.log_level();
    logging::install(level);
    gpu_faults::install(matches!(cli.command, args::Command::Doctor { .. }));
    if cli.command.compiles_kernels() {
        kernel_cache::install();
    }
    commands::run(cli.command, level).unwrap_or_else(|error| fail(&error))
}

/// Reports the error, once, and ends the program from any thread. Exit handlers are skipped: they
/// unload NVRTC, which crashes the device's thread if that is still compiling a kernel.
fn fail(error: &anyhow::Error) -> ! {
    static ONCE: Once = Once::new();
    // A pipe that a reader such as `head` has closed is not reported.
    let closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if !error.downcast_ref().is_some_and(closed) && !ranks::leaves_to_rank_0(error) {
        let text = gpu_faults::explain(&error.to_string())
            .map_or_else(|| logging::escaped(error), str::to_owned);
        ONCE.call_once(|| tracing::error!("error: {text}"));
    }
    signal_hook::low_level::exit(1)
}
