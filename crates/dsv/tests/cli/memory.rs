//! Guards the memory estimate, and that what follows from it changes no result.

use crate::Folder;

fn number_after(text: &str, lead: &str) -> f64 {
    let rest = text.split_once(lead).expect(text).1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn less_memory_recomputes_more_blocks_and_changes_no_result() {
    let folder = Folder::new();
    let train = "train short.toml --size 8x64x64 --steps 4 --dense-steps 2 --density 0.25 \
                 --set model={layers=3,ffn_dim=512}";
    let (_, log) = folder.dsv(&format!("{train} --out all"));
    assert!(log.contains("3 of 3 blocks keep their graph"), "{log}");

    let less = number_after(&log, "a step needs about ") - 0.01;
    let tight = format!("{train} --set train.memory_gib={less}");
    let (_, log) = folder.dsv(&format!("{tight} --out some"));
    assert!(log.contains("2 of 3 blocks keep their graph"), "{log}");
    folder.dsv(&format!("{train} --out none --set train.keep_blocks=0"));
    folder.assert_same("all", "some");
    folder.assert_same("all", "none");

    for (flags, advice) in [
        ("--set train.keep_blocks=3", "lower train.keep_blocks to 2"),
        ("--set train.batch=8", "raise train.accumulate"),
    ] {
        folder.refuses(&format!("{tight} {flags}"), advice);
    }
}

#[test]
fn the_keys_of_other_ranks_cost_graphs_or_else_limit_the_split() {
    let folder = Folder::new();
    let train = "train short.toml --size 4x64x64 --limit 2 --ranks 8 --density 0.07 --dense-steps 0 \
                 --set train={batch=4,eval_samples=1,steps=1} --set model={layers=8,heads=8,head_dim=8}";
    let (_, log) = folder.dsv(&format!("{train} --set parallel.routing=ring --out ring"));
    assert!(log.contains("8 of 8 blocks keep"), "{log}");

    // The log rounds to hundredths.
    let enough = number_after(&log, "a step needs about ") + 0.005;
    let tight = format!("{train} --set train.memory_gib={enough}");
    let kept = |flags: &str| number_after(&folder.dsv(&format!("{tight} {flags}")).1, "; ");
    assert_eq!(kept("--set parallel.head_ranks=8 --out heads"), 8.0);
    let gathering = kept("--set parallel.routing=all-gather --out gathering");
    assert!((2.0..8.0).contains(&gathering), "{gathering}");

    // On so short a sequence the planner's first choice is to gather.
    assert_eq!(kept("--out planned"), gathering);
    folder.assert_same("gathering", "planned");
    assert_eq!(kept("--set train={keep_blocks=8,steps=7} --out all"), 8.0);
    let bytes = &folder.metrics("all")[6]["bytes"];
    assert!(bytes["heads"].as_u64() > Some(0), "{bytes}");
}

/// The estimate and the process's peak in GiB, over two steps and a save.
#[cfg(target_os = "linux")]
fn estimate_and_peak(flags: &str, variables: &[(&str, &str)]) -> (f64, f64) {
    let folder = Folder::new();
    let mut command = folder.command(&format!(
        "train short.toml --out run --steps 9999 --save-every 1 --limit 2 {flags}"
    ));
    let mut running = folder.spawn(command.envs(variables.iter().copied()));
    running.until(|_| folder.steps_logged("run") >= 2);
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
    (
        number_after(&running.log(), "a step needs about "),
        number_after(&status, "VmHWM:") / 1024.0 / 1024.0,
    )
}

/// Three jobs' peaks, less the bare program's, as shares of their estimates.
#[cfg(target_os = "linux")]
fn shares_of_the_estimate(variables: &[(&str, &str)]) -> [f64; 3] {
    let (_, program) = estimate_and_peak("", variables);
    let long = "--size 4x32x32 --set train.batch=32 --set model={layers=4,heads=4,ffn_dim=512}";
    // Nearly all of this one is weights, so a second copy while stepping or saving would show.
    let heavy = "--size 1x16x16 --set model={layers=8,heads=16,ffn_dim=2048}";
    [long, &format!("{long} --set train.keep_blocks=0"), heavy].map(|flags| {
        let (estimate, peak) = estimate_and_peak(flags, variables);
        let share = (peak - program) / estimate;
        println!("{flags}: {share:.2} of the estimate, {estimate} GiB");
        share
    })
}

#[test]
#[cfg(target_os = "linux")]
fn the_estimate_is_near_the_measured_peak() {
    // The allocator then returns freed pages at once, so the peak is what was in use.
    let exact = [("MIMALLOC_PURGE_DELAY", "0"), ("MIMALLOC_ALLOW_THP", "0")];
    for share in shares_of_the_estimate(&exact) {
        assert!((0.7..1.15).contains(&share), "{share}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_plan_for_the_cpu_leaves_room_for_what_the_allocator_holds() {
    // It never returns them here, which is the worst that a fast machine can meet.
    let shares = shares_of_the_estimate(&[("MIMALLOC_PURGE_DELAY", "-1")]);
    let plan = Folder::new().json(
        "plan --model tiny --set device=cpu --size 4x32x32 --memory 8 --json --set train.batch=128 \
         --set model={layers=64,heads=4,ffn_dim=512}",
    );
    let planned = plan["memory_gib"].as_f64().unwrap();
    assert!(planned > 4.0, "the plan does not use the memory: {plan}");
    for share in shares {
        assert!(share * planned < 8.0, "{share} times {planned} GiB");
    }
}
