//! Guards against training on other pixels or other moments than a player shows, with the FFmpeg on
//! the path and with each of `DSV_TEST_FFMPEGS`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use dsv_data::{Decoder, Rules};
use tempfile::{TempDir, tempdir};

use crate::support::{has_ffmpeg, skip};
use crate::{account, assert_lines, decoder, survey, write};

const ORANGE: [u8; 3] = [200, 100, 40];

/// Makes the captioned file `name` with the usual FFmpeg, whichever one decodes it.
fn make(root: &Path, name: &str, source: &str, options: &str) {
    let mut command = Command::new("ffmpeg");
    command.envs(env::var_os("DSV_USUAL_PATH").map(|path| ("PATH", path)));
    command.args(["-nostdin", "-v", "error", "-f", "lavfi", "-i", source]);
    let made = command
        .args(options.split_whitespace())
        .arg(name)
        .current_dir(root)
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    fs::write(root.join(name).with_extension("txt"), name).unwrap();
}

fn folder() -> Option<TempDir> {
    has_ffmpeg().then(|| tempdir().unwrap())
}

/// Each clip's id, with the first pixel of each of its frames.
fn colours(path: &Path, decoder: &Decoder) -> Vec<(String, Vec<[u8; 3]>)> {
    let (clips, skipped) = survey(path, decoder).unwrap();
    assert_eq!(skipped, [""; 0]);
    let of = |clip: &dsv_data::Clip| {
        let video = decoder.decode(clip).unwrap();
        let [_, height, width] = video.size().dims();
        let pixels = video.rgb().as_chunks().0.iter().step_by(height * width);
        (clip.id.clone(), pixels.copied().collect())
    };
    clips.iter().map(of).collect()
}

#[track_caller]
fn assert_near(id: &str, found: [u8; 3], expected: [u8; 3], bound: u8) {
    let near = found
        .iter()
        .zip(expected)
        .all(|(a, b)| a.abs_diff(b) <= bound);
    assert!(near, "{id}: {found:?} for {expected:?}");
}

#[test]
fn hdr_wide_and_untagged_colours_come_out_as_they_went_in() {
    let Some(root) = folder() else { return };
    let orange = |size| {
        format!(
            "color=0xC86428:s={size}:r=12:d=0.5,format=rgb24,scale=out_color_matrix=bt709,format=yuv420p"
        )
    };
    make(root.path(), "untagged-hd.mp4", &orange("1280x720"), "");
    make(
        root.path(),
        "tagged-hd.mp4",
        &orange("1280x720"),
        "-colorspace bt709",
    );
    // zimg converts, and is the oracle.
    for transfer in ["smpte2084", "arib-std-b67", "bt2020-10"] {
        let named = transfer.replace("bt2020-10", "2020_10");
        let options = format!(
            "-vf setparams=range=tv:color_primaries=bt709:color_trc=bt709:colorspace=bt709,\
             zscale=t=linear,format=gbrpf32le,zscale=p=bt2020,\
             zscale=t={named}:m=bt2020nc:r=tv:npl=203,format=yuv420p10le \
             -c:v ffv1 -color_primaries bt2020 -color_trc {transfer} -colorspace bt2020nc"
        );
        make(
            root.path(),
            &format!("{transfer}.mkv"),
            &orange("64x64"),
            &options,
        );
    }
    let found = colours(root.path(), &decoder("2x8x8", 12));
    assert_eq!(found.len(), 5);
    for (id, frames) in found {
        assert_near(&id, frames[0], ORANGE, 5);
    }
}

#[test]
fn what_is_transparent_shows_black() {
    let Some(root) = folder() else { return };
    let half = "color=0xC86428@0.5:s=64x64:r=12:d=0.5,format=rgba";
    make(root.path(), "png.mov", half, "-c:v png");
    make(
        root.path(),
        "prores.mov",
        half,
        "-c:v prores_ks -pix_fmt yuva444p10le",
    );
    for (id, frames) in colours(root.path(), &decoder("2x8x8", 12)) {
        assert_near(&id, frames[0], ORANGE.map(|it| it / 2), 5);
    }
}

#[test]
fn the_containers_of_cameras_are_read_upright_and_without_combs() {
    let Some(root) = folder() else { return };
    // The two fields are black and white, and a player shows one of them.
    let combed =
        "nullsrc=s=720x576:r=25:d=0.5,geq=lum=if(mod(Y\\,2)\\,235\\,16):cb=128:cr=128,setfield=tff";
    make(
        root.path(),
        "a.MTS",
        combed,
        "-c:v mpeg2video -flags +ildct+ilme -top 1 -f mpegts",
    );
    let black = "color=black:s=352x288:r=25:d=0.5";
    for (name, options) in [("b.3gp", ""), ("c.mxf", ""), ("d.MOD", "-f mpeg")] {
        make(root.path(), name, black, options);
    }
    let found = colours(root.path(), &decoder("2x8x8", 12));
    assert_eq!(found.len(), 4);
    for (id, frames) in found {
        assert_near(&id, frames[1], [0; 3], 12);
    }

    // A 3 x 3 matrix follows the track's volume. This one turns it by a quarter.
    let root = tempdir().unwrap();
    make(root.path(), "turned.mp4", black, "");
    let mut bytes = fs::read(root.path().join("turned.mp4")).unwrap();
    let matrix = bytes.windows(4).rposition(|it| it == b"tkhd").unwrap() + 44;
    let turn = [0, 1 << 16, 0, -(1_i32 << 16), 0]
        .map(i32::to_be_bytes)
        .concat();
    bytes[matrix..][..turn.len()].copy_from_slice(&turn);
    write(root.path(), "turned.mp4", bytes);
    let buckets = decoder("2x16x32", 12)
        .with_aspects(&["1:2".parse().unwrap()], 8)
        .unwrap();
    assert_eq!(
        account(root.path(), &buckets, Rules::default())[0],
        ["turned 2x32x16"]
    );
}

#[test]
fn damage_inside_a_clip_is_found_but_not_by_version_1() {
    let Some(root) = folder() else { return };
    for name in ["good.mp4", "hole.mp4"] {
        make(
            root.path(),
            name,
            "testsrc2=s=128x128:r=12:d=2",
            "-threads 1 -movflags +faststart -pix_fmt yuv420p",
        );
    }
    let mut bytes = fs::read(root.path().join("hole.mp4")).unwrap();
    bytes[2800..3800].fill(0);
    write(root.path(), "hole.mp4", bytes);
    let [clips, skipped, _] = account(root.path(), &decoder("8x16x16", 12), Rules::default());
    assert_eq!(clips, ["good 8x16x16"]);
    assert_lines(&skipped, &["hole: truncated or damaged"]);
    assert_eq!(
        account(root.path(), &decoder("8x16x16", 12), Rules::version_1())[0].len(),
        2
    );
}

#[test]
fn rows_and_windows_give_the_frames_of_their_times() {
    let Some(root) = folder() else { return };
    // The level rises by 5 with each of 48 frames.
    let ramp = "nullsrc=s=32x32:r=12:d=4,format=gbrp,geq=r=5*N:g=5*N:b=5*N";
    make(root.path(), "a.mp4", ramp, "-pix_fmt yuv420p -crf 5 -g 10");
    let frames = |manifest: &str, decoder: &Decoder| {
        write(root.path(), "list.csv", manifest);
        let number = |colour: &[u8; 3]| (f32::from(colour[1]) / 5.0).round() as u32;
        let numbers = |(id, frames): (_, Vec<_>)| {
            format!("{id} {:?}", Vec::from_iter(frames.iter().map(number)))
        };
        Vec::from_iter(colours(root.path(), decoder).into_iter().map(numbers))
    };
    let three = decoder("3x8x8", 12).with_lengths(&[2]).unwrap();
    let rows = "video,start_time,end_time,caption\na.mp4,2.0,4.0,x\na.mp4,0:01,1.15,x\na.mp4,,,x\na.mp4,60,64,x\n";
    let expected = [
        "a@2-4 [24, 25, 26]",
        "a@1-1.15 [12, 13]",
        "a [0, 1, 2]",
        "a@60-64 [0, 1, 2]",
    ];
    assert_eq!(frames(rows, &three), expected);
    let rows = "video,start_frame,end_frame,caption\na.mp4,12,36,x\n";
    let expected = [
        "a@12f-36f [12, 13, 14]",
        "a@12f-36f+8 [20, 21, 22]",
        "a@12f-36f+16 [28, 29, 30]",
    ];
    assert_eq!(
        frames(rows, &three.clone().with_windows(3).unwrap()),
        expected
    );
    assert_eq!(
        frames(
            "video,caption\na.mp4,x\n",
            &three.clone().with_windows(99).unwrap()
        )
        .len(),
        16
    );

    write(
        root.path(),
        "list.csv",
        "video,start,end,caption\na.mp4,9,10,x\na.mp4,3,2,x\na.mp4,soon,2,x\n",
    );
    let [_, skipped, _] = account(root.path(), &three, Rules::default());
    assert_lines(
        &skipped,
        &["ends before it starts", "\"soon\"", "a@9-10: too short"],
    );
    assert_eq!(
        account(root.path(), &three, Rules::version_1())[0],
        ["a 3x8x8"]
    );
}

#[test]
fn short_and_slow_clips_are_used_with_a_warning() {
    let Some(root) = folder() else { return };
    make(
        root.path(),
        "one.mp4",
        "color=red:s=32x32:r=12",
        "-frames:v 1",
    );
    make(
        root.path(),
        "short.mp4",
        "color=red:s=32x32:r=24",
        "-frames:v 10",
    );
    make(root.path(), "slow.mp4", "color=red:s=32x32:r=5:d=2", "");
    let lengths = decoder("8x8x8", 12).with_lengths(&[2, 6, 4]).unwrap();
    let [clips, skipped, warned] = account(root.path(), &lengths, Rules::default());
    assert_eq!(clips, ["short 4x8x8", "slow 8x8x8"]);
    assert_lines(
        &skipped,
        &["one: too short: 1 of the 2 frames needed, counted at data.fps"],
    );
    assert_lines(
        &warned,
        &[
            "5 frames at data.fps = 12, and trains at 4",
            "slow: it has 5 frames a second",
        ],
    );
}

/// Runs the tests above again with each other FFmpeg. One before version 4 must be named as the cause.
#[test]
fn other_versions_of_ffmpeg_agree() {
    let usual = env::var_os("PATH").unwrap();
    if env::var_os("DSV_USUAL_PATH").is_some() || !has_ffmpeg() {
        return;
    }
    let Some(folders) = env::var_os("DSV_TEST_FFMPEGS") else {
        return skip("DSV_TEST_FFMPEGS is not set");
    };
    for folder in env::split_paths(&folders) {
        let version = Command::new(folder.join("ffmpeg"))
            .arg("-version")
            .output()
            .unwrap();
        let too_old = version.stdout.starts_with(b"ffmpeg version 2.");
        let mut tests = Command::new(env::current_exe().unwrap());
        tests
            .arg("playing::")
            .env("PATH", &folder)
            .env("DSV_USUAL_PATH", &usual);
        let output = tests.output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let as_expected = if too_old {
            text.contains("must be version 4.0")
        } else {
            output.status.success()
        };
        assert!(as_expected, "{}: {text}", folder.display());
    }
}
