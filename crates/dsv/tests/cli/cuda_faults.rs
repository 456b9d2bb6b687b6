//! Guards that a fault of CUDA or NCCL ends the program with one message. A stand-in driver has them.

use crate::Folder;
use crate::stand_in::StandIn;

#[test]
fn a_full_card_an_old_driver_and_a_broken_network_are_named() {
    let folder = Folder::new();
    let Some(driver) = StandIn::build(&folder.path("driver")) else {
        return;
    };
    let train = "train short.toml --device cuda --limit 4 --steps 900";
    for (fault, command, cause) in [
        (
            "memory",
            format!("{train} --model small"),
            "--set train.memory_gib",
        ),
        (
            "memory",
            "sample small --device cuda --prompt red --out red.gif".into(),
            "ran out of memory",
        ),
        (
            "stream",
            train.into(),
            "the GPU's runtime failed: Can create",
        ),
        ("version", train.into(), "the driver supports only 12.4"),
        (
            "network",
            format!("{train} --ranks 2"),
            "NCCL: remote process exited",
        ),
    ] {
        let mut command = folder.command(&command);
        driver.serve(&mut command, "86 99", &folder.path("ptx"));
        let output = command.env("FAKE_CUDA_FAULT", fault).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1)
                && log.contains(cause)
                && log.contains("NCCL_DEBUG=WARN") == (fault == "network")
                && log.matches("error: ").count() == 1
                && !log.contains("panicked"),
            "{fault}: {log}"
        );
    }
}
