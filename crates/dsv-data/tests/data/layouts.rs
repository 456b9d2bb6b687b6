//! Guards against a data set's layout going unrecognised, or pairing a video with the wrong caption.

use std::fs;
use std::path::Path;

use dsv_data::{Columns, Source};
use tempfile::tempdir;

use crate::support::has_ffmpeg;
use crate::{decoder, grey_video, pairs, survey, survey_source, write, write_frames};

/// Each clip's caption and the grey level of its video, to the nearest 50.
fn seen(path: &Path, videos: Option<&Path>) -> (Vec<(String, u8)>, Vec<String>) {
    let decoder = decoder("2x8x8", 12);
    let source = Source::open(path, videos, &Columns::default()).unwrap();
    let (clips, skipped) = survey_source(&source, &decoder).unwrap();
    let level = |clip| (decoder.decode(clip).unwrap().rgb()[0] + 25) / 50 * 50;
    (
        clips
            .iter()
            .map(|clip| (clip.caption.clone(), level(clip)))
            .collect(),
        skipped,
    )
}

fn dark_and_light() -> Vec<(String, u8)> {
    vec![("dark".into(), 50), ("light".into(), 200)]
}

fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        // Written directly, because the builder refuses a name with `..`.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        builder.append(&header, *bytes).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn manifests_find_their_videos() {
    if !has_ffmpeg() {
        return;
    }
    let (dark, light) = (grey_video(50), grey_video(200));
    for (manifest, text, files) in [
        (
            "OpenVid-1M.csv",
            "video,caption,aesthetic score,frame,fps,seconds\n---a.mp4,dark,5,4,12,0.3\nb.mp4,light,5,4,12,0.3\n",
            ["video/---a.mp4", "video/b.mp4"],
        ),
        (
            "VidGen_1M_video_caption.json",
            r#"[{"vid": "-a-Scene-1", "caption": "dark"}, {"vid": "b-Scene-2", "caption": "light"}]"#,
            [
                "VidGen_video_0/-a-Scene-1.mp4",
                "VidGen_video_1/b-Scene-2.mp4",
            ],
        ),
        (
            "metadata.jsonl",
            "{\"file_name\": \"x/1.mp4\", \"text\": \"dark\"}\n{\"text\": [\"light\", \"pale\"], \"File Name\": \"y/1.mp4\"}",
            ["x/1.mp4", "y/1.mp4"],
        ),
        (
            "list.tsv",
            "id\tprompt\tpath\n7\tdark\t.\\videos\\a.mp4\n8\tlight\thttp:b.mp4\n",
            ["videos/a.mp4", "videos/http:b.mp4"],
        ),
        (
            "results.csv",
            "videoid,page_dir,name\n1,002,dark\n2,,light\n",
            ["videos/002/1.mp4", "videos/001/2.mp4"],
        ),
    ] {
        let root = tempdir().unwrap();
        write(root.path(), manifest, text);
        write(root.path(), files[0], &dark);
        write(root.path(), files[1], &light);
        assert_eq!(
            seen(root.path(), None),
            (dark_and_light(), vec![]),
            "{manifest}"
        );
    }

    let root = tempdir().unwrap();
    write(
        root.path(),
        "lists/all.csv",
        "path,text\n/old/x/1.mp4,dark\n/old/y/1.mp4,light\n1.mp4,either\n",
    );
    write(root.path(), "new/x/1.mp4", &dark);
    write(root.path(), "new/y/1.mp4", &light);
    let (clips, skipped) = seen(&root.path().join("lists"), Some(&root.path().join("new")));
    assert_eq!(clips, dark_and_light());
    assert!(
        skipped[0].contains("have this name; give the path"),
        "{skipped:?}"
    );
}

#[test]
fn shards_read_the_same_packed_or_unpacked() {
    if !has_ffmpeg() {
        return;
    }
    let (dark, light) = (grey_video(50), grey_video(200));
    let members: [(&str, &[u8]); 6] = [
        ("00000.txt", b"dark"),
        ("00000.json", b"{}"),
        ("00000.mp4", &dark),
        ("00001.json", br#"{"videoid": 1, "caption": "lost"}"#),
        ("00002.json", br#"{"id": 2, "caption": "light"}"#),
        ("00002.mp4", &light),
    ];
    let root = tempdir().unwrap();
    let whole = tar(&members);
    write(root.path(), "packed/00000.tar", &whole);
    write(
        root.path(),
        "packed/input.csv",
        "videoid,name\n1,unrelated\n",
    );
    for (name, bytes) in members {
        write(root.path(), &format!("unpacked/00000/{name}"), bytes);
    }
    write(
        root.path(),
        "unpacked/input.csv",
        "videoid,name\n1,unrelated\n",
    );
    write(root.path(), "unpacked/00000_stats.json", r#"{"count": 3}"#);
    for path in ["packed", "packed/00000.tar", "unpacked", "unpacked/00000"] {
        let (clips, skipped) = seen(&root.path().join(path), None);
        assert_eq!(clips, dark_and_light(), "{path}");
        assert!(
            skipped.len() == 1 && skipped[0].contains("001: no video file"),
            "{skipped:?}"
        );
    }

    write(root.path(), "cut/00000.tar", &whole[..whole.len() - 1600]);
    let (clips, skipped) = seen(&root.path().join("cut"), None);
    assert_eq!(clips, dark_and_light()[..1]);
    assert!(skipped[0].contains("cut short"), "{skipped:?}");
}

#[test]
fn a_member_is_read_in_place_whatever_its_name() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    let members: [(&str, &[u8]); 2] = [("../a.mp4", &grey_video(50)), ("../a.txt", b"dark")];
    write(root.path(), "data/a,b:c.tar", tar(&members));
    assert_eq!(
        seen(&root.path().join("data"), None).0,
        dark_and_light()[..1]
    );
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
}

#[test]
fn an_action_class_is_the_caption() {
    let root = tempdir().unwrap();
    for name in [
        "ApplyEyeMakeup/v_ApplyEyeMakeup_g08_c01",
        "HandstandPushups/v_HandStandPushups_g01_c02",
    ] {
        write_frames(root.path(), name, 2, 0);
        fs::remove_file(root.path().join(format!("{name}.txt"))).unwrap();
    }
    let (clips, _) = survey(root.path(), &decoder("2x8x8", 12)).unwrap();
    let captions: Vec<_> = pairs(&clips)
        .into_iter()
        .map(|(_, caption)| caption)
        .collect();
    assert_eq!(captions, ["Apply Eye Makeup", "Handstand Pushups"]);
}

#[test]
fn frame_folders_are_read_in_numeric_order() {
    let root = tempdir().unwrap();
    write_frames(root.path(), "day/walk.v2", 12, 0);
    write_frames(root.path(), "short", 3, 0);
    write_frames(root.path(), "silent", 12, 0);
    fs::remove_file(root.path().join("silent.txt")).unwrap();

    let decoder = decoder("11x4x4", 12);
    let (clips, skipped) = survey(root.path(), &decoder).unwrap();
    assert_eq!(
        (&*clips[0].id, &*clips[0].caption),
        ("day/walk.v2", "about day/walk.v2")
    );
    let video = decoder.decode(&clips[0]).unwrap();
    let levels: Vec<u8> = video.rgb().iter().step_by(4 * 4 * 3).copied().collect();
    assert_eq!(levels, (1..=11).map(|n| 10 * n).collect::<Vec<_>>());
    assert!(skipped[0].starts_with("silent: no caption"), "{skipped:?}");
    assert_eq!(
        skipped[1],
        "short: too short: 3 of the 11 frames needed, counted at data.fps"
    );
}
