//! Guards a run on two hosts, which are network namespaces of the test's own with a veth pair between them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::{Folder, assert_close, succeed, support};

/// The rate's decay would otherwise follow `--steps`, which differs between the runs that are compared.
const JOB: &str = "train short.toml --limit 4 --density 0.5 --save-every 2 \
                   --set train.decay_steps=1000 --resume --out";

/// The process that holds a host's namespaces.
struct Host(Child);

impl Host {
    /// `command` makes the namespaces, and is then given what to run in them.
    fn new(command: &mut Command) -> Option<Self> {
        command.args(["sh", "-c", "ip link set lo up && echo && exec cat"]);
        let mut host = Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .ok()?,
        );
        BufReader::new(host.0.stdout.take()?).lines().next()?.ok()?;
        Some(host)
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--user",
            "--net",
            "--preserve-credentials",
            "--target",
            &self.0.id().to_string(),
        ]);
        command
    }

    fn ip(&self, args: &str) {
        succeed(self.enter().arg("ip").args(args.split(' ')));
    }

    /// Starts `dsv` as one of two ranks.
    fn start(&self, folder: &Folder, rank: usize, args: &str, secret: &str) -> Child {
        let mut command = self.enter();
        command
            .arg(env!("CARGO_BIN_EXE_dsv"))
            .args(args.split(' '))
            .current_dir(folder.0.path());
        command.envs([
            ("RANK", &*rank.to_string()),
            ("WORLD_SIZE", "2"),
            ("LOCAL_RANK", "0"),
            ("LOCAL_WORLD_SIZE", "1"),
            ("MASTER_ADDR", "192.0.2.1"),
            ("DSV_SECRET", secret),
        ]);
        command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn joined_hosts() -> Option<[Host; 2]> {
    let first = Host::new(Command::new("unshare").args(["--map-root-user", "--net"]))?;
    let second = Host::new(first.enter().args(["unshare", "--net"]))?;
    let pair = format!(
        "ip link add wire type veth peer name wire netns {}",
        second.0.id()
    );
    first
        .enter()
        .args(pair.split(' '))
        .status()
        .ok()
        .filter(|it| it.success())?;
    for (host, number) in [(&first, 1), (&second, 2)] {
        host.ip(&format!("address add 192.0.2.{number}/24 dev wire"));
        host.ip("link set wire up");
    }
    Some([first, second])
}

/// The log of a rank that ends with this `code`.
fn ends(rank: Child, code: i32) -> String {
    let output = rank.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{log}");
    log
}

#[test]
fn two_hosts_keep_strangers_out_outlive_a_cut_link_and_give_one_ranks_losses() {
    let Some(hosts) = joined_hosts() else {
        return support::skip("network namespaces with a veth pair cannot be made here");
    };
    let folder = Folder::new();
    let start = |rank: usize, args: &str, secret| hosts[rank].start(&folder, rank, args, secret);
    let endless = format!("{JOB} two --steps 9000");
    let leader = start(0, &endless, "ours");
    for guess in ["", "theirs"] {
        assert!(ends(start(1, &endless, guess), 1).contains("DSV_SECRET differs"));
    }
    let mut ranks = [leader, start(1, &endless, "ours")];
    while folder.steps_logged("two") < 3 {
        assert!(ranks[0].try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    hosts[1].ip("link set wire down");
    for (rank, other) in ranks.into_iter().zip([1, 0]) {
        let log = ends(rank, 1);
        assert!(
            log.contains(&format!("error: rank {other} ")) && !log.contains("anyone who"),
            "{log}"
        );
    }

    hosts[1].ip("link set wire up");
    let steps = folder.steps_logged("two") + 3;
    let resume = format!("{JOB} two --steps {steps}");
    let [log, _] = [0, 1]
        .map(|rank| start(rank, &resume, ""))
        .map(|rank| ends(rank, 0));
    assert!(
        log.contains("from step") && log.contains("anyone who"),
        "{log}"
    );
    folder.dsv(&format!("{JOB} one --steps {steps}"));
    assert_close(
        &folder.column("two", "loss"),
        &folder.column("one", "loss"),
        1e-4,
        "two hosts",
    );

    for rank in [0, 1].map(|rank| start(rank, "doctor --ranks 2 --device cpu", "ours")) {
        ends(rank, 0);
    }
    folder.dsv("plan --model small --tokens 65536 --gpus 16 --set parallel.cluster=cluster.toml");
}
