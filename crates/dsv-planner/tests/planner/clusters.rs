//! Guards against a cluster file that is misread, or refused without its cause.

use std::path::Path;

use dsv_planner::{Cluster, Job, Model, plan};

const EXAMPLE: &str = include_str!("../../../../clusters/h100-infiniband.toml");

#[test]
fn the_examples_load_and_the_first_is_the_default() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../clusters");
    for entry in folder.read_dir().unwrap() {
        Cluster::read(&entry.unwrap().path()).unwrap();
    }
    let from_windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    assert_eq!(from_windows.parse(), Ok(Cluster::default()));

    let one_host = Cluster::read(&folder.join("pcie.toml")).unwrap();
    let job = Job::new(Model::new(1, 4, 64, 64), 8192, 16);
    let refusal = plan(&job, &one_host).unwrap_err().to_string();
    assert!(refusal.contains("add a [network]"), "{refusal}");
    let missing = Cluster::read(&folder.join("none.toml")).unwrap_err();
    assert!(missing.to_string().contains("none.toml"));
}

#[test]
fn each_mistake_gets_one_line_with_its_cause() {
    for (from, to, expected) in [
        ("version = 1", "", "must start with `version = 1`"),
        ("version = 1", "version = 2\nracks = 4", "has version 2"),
        ("gpus = 8", "gpu = 8", "line 10, `gpu = 8`: unknown field"),
        ("gpus = 8", "gpus = 0", "host.gpus is 0"),
        ("gpus = 8", "", "missing field `gpus`"),
        ("\"nvlink\"", "\"usb\"", "`pcie`"),
        ("= 360", "= \"360 GB/s\"", "line 12"),
        ("= 45", "= nan", "network.gbytes_per_second is NaN"),
        ("= 79", "= 80000", "gpu.memory_gib is 80000"),
        ("= 1.0", "= 1,0", "line 7"),
    ] {
        let refusal = EXAMPLE.replace(from, to).parse::<Cluster>().unwrap_err();
        let refusal = refusal.to_string();
        assert!(
            refusal.contains(expected) && !refusal.contains('\n'),
            "{refusal}"
        );
    }
}
