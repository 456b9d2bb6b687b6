//! Guards against manifests and folders being misread, and against one bad clip ending a job.

use std::fs;
use std::path::Path;

use dsv_data::{Source, Video, VideoFile};
use tempfile::tempdir;

use crate::support::has_ffmpeg;
use crate::{format, survey, write_frames};

fn write_video(path: &Path) {
    let video = Video::new(format("4x16x16", 12), vec![128; 4 * 16 * 16 * 3]).unwrap();
    VideoFile::new(path).unwrap().write(&video).unwrap();
}

#[test]
fn every_way_of_saving_a_manifest_gives_the_same_clips() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    write_video(&root.path().join("videos/001_050/11.mp4"));
    write_video(&root.path().join("videos/12.mp4"));
    let plain = "videoid,contentUrl,duration,page_dir,name\n\
                 11,,PT00H00M04S,001_050,\"a \"\"café\"\",\nat night\"\n12,,PT00H00M04S,,rain\n";
    let other_order = "videoid,name,page_idx,page_dir,duration,contentUrl\r\n\
                       11,\"a \"\"café\"\",\nat night\",1,001_050,,\r\n12,rain,1,002_100,,\r\n";
    let spreadsheet = "\u{feff}My clips;;\n\n;Video ID; Page_Dir ;NAME\n\
                       0;11.0;001_050;\"a \"\"café\"\",\nat night\"\n;;;\n1;12.0;;rain";
    let utf16 = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let windows_1252 = plain.chars().map(|c| c as u8).collect();
    for bytes in [
        plain.into(),
        other_order.into(),
        spreadsheet.into(),
        utf16,
        windows_1252,
    ] {
        fs::write::<_, Vec<u8>>(root.path().join("results.csv"), bytes).unwrap();
        let (clips, skipped) = survey(root.path(), format("2x8x8", 12)).unwrap();
        let clips: Vec<_> = clips
            .iter()
            .map(|clip| (&*clip.id, &*clip.caption))
            .collect();
        assert_eq!(clips, [("11", "a \"café\",\nat night"), ("12", "rain")]);
        assert_eq!(skipped, [""; 0]);
    }
}

#[test]
fn bad_rows_and_files_are_skipped_with_their_reasons() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    let file = |name: &str| root.path().join(name);
    write_video(&file("good.mp4"));
    write_video(&file("blank.mp4"));
    fs::write(file("page.mp4"), "\n<!DOCTYPE html><html>403</html>").unwrap();
    fs::write(file("cut.mp4"), &fs::read(file("good.mp4")).unwrap()[..100]).unwrap();
    fs::write(file("list.mp4"), "ffconcat version 1.0\nfile good.mp4\n").unwrap();
    let rows = "videoid,name\ngood,a\ngone,b\ngood,c\nblank, \n../good,d\ngood,e,f\npage,g\ncut,h\nlist,i\n";
    fs::write(file("rows.csv"), rows).unwrap();

    let (clips, skipped) = survey(&file("rows.csv"), format("2x8x8", 12)).unwrap();
    assert_eq!(clips.len(), 1);
    let expected = [
        "gone: no video file",
        "good: an earlier clip",
        "blank: no caption",
        "../good: bad row: line 6",
        "good: bad row: line 7 has 3 cells",
        "page: the file is an HTML page",
        "cut: cannot be decoded",
        "list: cannot be decoded",
    ];
    assert_eq!(skipped.len(), expected.len(), "{skipped:?}");
    for (line, start) in skipped.iter().zip(expected) {
        assert!(line.starts_with(start), "{line}");
    }
}

#[test]
fn a_manifest_that_cannot_be_used_names_the_cause() {
    let root = tempdir().unwrap();
    let path = root.path().join("rows.csv");
    let unclosed = format!("videoid,name\n1,\"{}", "x\n".repeat(1 << 20));
    for (text, cause) in [
        ("id,text\n1,a\n", "`videoid` and `name`"),
        ("videoid,name\n1,a\n2,b\n", "all 2 were skipped"),
        (
            "videoid,name\r\n1,a\r\n2,\"b\r\n3,c\r\n",
            "line 3 has an unclosed quote",
        ),
        (&unclosed, "line 2 is over 1 MiB"),
    ] {
        fs::write(&path, text).unwrap();
        let message = survey(&path, format("2x8x8", 12)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    fs::write(root.path().join("more.csv"), "").unwrap();
    assert!(
        Source::open(root.path(), None)
            .unwrap_err()
            .to_string()
            .contains("2 manifests")
    );
}

#[test]
fn frame_folders_are_read_in_numeric_order() {
    let root = tempdir().unwrap();
    write_frames(root.path(), "day/walk.v2", 12, 0);
    write_frames(root.path(), "short", 3, 0);
    write_frames(root.path(), "silent", 12, 0);
    fs::remove_file(root.path().join("silent.txt")).unwrap();

    let format = format("11x4x4", 12);
    let (clips, skipped) = survey(root.path(), format).unwrap();
    assert_eq!(
        (&*clips[0].id, &*clips[0].caption),
        ("day/walk.v2", "about day/walk.v2")
    );
    let video = clips[0].decode(format).unwrap();
    let levels: Vec<u8> = video.rgb().iter().step_by(4 * 4 * 3).copied().collect();
    assert_eq!(levels, (1..=11).map(|n| 10 * n).collect::<Vec<_>>());
    assert!(skipped[0].starts_with("silent: no caption"), "{skipped:?}");
    assert_eq!(skipped[1], "short: too short: 3 of the 11 frames needed");
}
