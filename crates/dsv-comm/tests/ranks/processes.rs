//! Ranks as processes. Each test starts copies of this program that run only that test.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use burn::tensor::{DType, Device, Tensor};
use dsv_comm::{CudaTransport, Error, Launch, Timeouts, World};
use dsv_planner::{Layout, Strategy};

use crate::attention::{Case, patterns};
use crate::launchers::launch;
use crate::{has, read};

const SILENCE: Duration = Duration::from_secs(3);

/// Set in the copies, to a folder for what they have to say.
const FOLDER: &str = "DSV_TEST_RANKS";

fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let thread = std::thread::current();
    command.args([thread.name().unwrap(), "--exact", "--nocapture"]);
    command.stdout(Stdio::null());
    command
}

/// Runs `work` in `ranks` processes. This one gets what each returned, or nothing for one that died.
fn in_processes(ranks: usize, work: impl Fn(&World) -> String) -> Option<Vec<String>> {
    let mut timeouts = Timeouts::default();
    timeouts.silence = SILENCE;
    if let Some(folder) = std::env::var_os(FOLDER) {
        let launch = Launch::from_environment().unwrap().unwrap();
        let world = World::join(&launch, timeouts).unwrap();
        std::fs::write(
            PathBuf::from(folder).join(launch.rank.to_string()),
            work(&world),
        )
        .unwrap();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let world = World::spawn(ranks, timeouts, |_| {
        let mut command = this_test();
        command.env(FOLDER, folder.path());
        command
    });
    let own = work(&world.unwrap());
    let said = |rank: usize| std::fs::read_to_string(folder.path().join(rank.to_string()));
    let others = (1..ranks).map(|rank| said(rank).unwrap_or_default());
    Some(std::iter::once(own).chain(others).collect())
}

fn check_every_strategy(
    world: &World,
    dtype: DType,
    device: &Device,
    waits_for_each: u64,
) -> String {
    for pattern in [None, patterns()[1], patterns()[3]] {
        let mut case = Case::new(pattern, dtype, device);
        case.waits_for_each = waits_for_each;
        for strategy in Strategy::all(world.ranks(), 5) {
            case.check(world, strategy, Layout::default());
        }
    }
    "done".into()
}

#[test]
fn four_processes_give_one_ranks_results_though_one_is_busy() {
    let said = in_processes(4, |world| {
        if world.rank() == 2 {
            std::thread::sleep(2 * SILENCE);
        }
        check_every_strategy(world, DType::F32, &Device::flex(), 1)
    });
    said.inspect(|said| assert_eq!(said, &["done"; 4]));
}

/// Rank 0 sends rank 2, its own child, a signal while the others wait for it.
#[cfg(unix)]
fn after_signal(signal: &str, expected: &str) {
    let said = in_processes(4, |world| {
        let wait = || -> Result<(), Error> {
            let ids = world.all_gather_bytes(std::process::id().to_string().as_bytes())?;
            if world.rank() == 0 {
                let kill = format!("kill -{signal} {}", String::from_utf8_lossy(&ids[2]));
                assert!(
                    Command::new("sh")
                        .args(["-c", &kill])
                        .status()
                        .unwrap()
                        .success()
                );
            } else if world.rank() == 2 {
                std::thread::sleep(Duration::from_secs(100));
            }
            world.barrier()
        };
        wait().unwrap_err().to_string()
    });
    said.inspect(|said| assert_eq!(said, &[expected, expected, "", expected]));
}

#[cfg(unix)]
#[test]
fn a_killed_process_is_named_by_all() {
    after_signal("KILL", "rank 2 died, or its connection broke");
}

#[cfg(unix)]
#[test]
fn a_stopped_process_is_named_by_all() {
    after_signal("STOP", "rank 2 stopped answering for 3s");
}

#[test]
fn a_process_that_ends_at_once_is_named_at_once() {
    let world = World::spawn(2, Timeouts::default(), |_| {
        let mut command = this_test();
        command.arg("--list");
        command
    });
    let refusal = world.unwrap_err().to_string();
    assert!(
        refusal.starts_with("rank 1 ended before the run began"),
        "{refusal}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn one_host_listens_on_loopback_and_turns_wrong_ranks_away() {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let join = move |variables: &str| {
        let launch = launch(&format!("{variables} DSV_PORT={port}"))
            .unwrap()
            .unwrap();
        World::join(&launch, Timeouts::default())
            .unwrap_err()
            .to_string()
    };
    let first = std::thread::spawn(move || join("RANK=0 WORLD_SIZE=2"));
    let listening = format!(":{port:04X} 00000000:0000 0A");
    let address = loop {
        assert!(!first.is_finished(), "{:?}", first.join());
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        match table.find(&listening) {
            Some(end) => break table[end - 8..end].to_owned(),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    assert_eq!(
        address,
        format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]))
    );
    assert!(join("RANK=0 WORLD_SIZE=2").contains("cannot listen on port"));
    assert!(join("RANK=1 WORLD_SIZE=2 DSV_JOB=other").contains("another run"));
    assert!(join("RANK=1 WORLD_SIZE=2 DSV_SECRET=guess").contains("DSV_SECRET differs"));
    let refusal = join("RANK=1 WORLD_SIZE=3");
    assert_eq!(
        refusal,
        "rank 1 was started as one of 3 ranks, but the run has 2"
    );
    assert_eq!(first.join().unwrap(), refusal);
}

/// Four processes share the first GPU. NCCL allows that when each seems to have its own host.
fn over_cuda(transport: CudaTransport) {
    if !has(
        cubecl::Device::cuda(0).is_ok(),
        "a CUDA device",
        "DSV_REQUIRE_CUDA",
    ) {
        return;
    }
    let apart = |rank: usize| {
        let mut command = this_test();
        command
            .env("NCCL_HOSTID", format!("rank{rank}"))
            .env(FOLDER, "none");
        command
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1");
        command
    };
    // Rank 0 needs those variables too, so it is a copy as well.
    if std::env::var_os(FOLDER).is_none() {
        return assert!(apart(0).status().unwrap().success());
    }
    let world = match Launch::from_environment().unwrap() {
        Some(launch) => World::join(&launch, Timeouts::default()),
        None => World::spawn(4, Timeouts::default(), apart),
    };
    let (world, device) = (world.unwrap(), Device::cuda(0));
    world.use_cuda(&device, transport).unwrap();
    check_every_strategy(&world, DType::BF16, &device, 0);
    let waits = world.counts().host_waits;
    let own = Tensor::<1>::from_floats([1.0, 2.0, 3.0, 4.0], &device) * world.rank() as f32;
    let sum = [6.0, 12.0, 18.0, 24.0];
    let shard = world.reduce_scatter(own.clone()).unwrap();
    assert_eq!(read(world.all_gather(shard, 4).unwrap()), sum);
    assert_eq!(read(world.all_reduce(own).unwrap()), sum);
    assert_eq!(world.counts().host_waits, waits);
    world.barrier().unwrap();
}

#[test]
fn four_processes_on_one_gpu_over_nccl() {
    over_cuda(CudaTransport::Nccl);
}

#[test]
fn four_processes_on_one_gpu_over_the_copy_engine() {
    over_cuda(CudaTransport::CopyEngine);
}
