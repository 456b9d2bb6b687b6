//! Guards against manifests being misread, and against one bad clip ending a job.

use std::fs;

use dsv_data::{Columns, Source};
use tempfile::tempdir;

use crate::support::has_ffmpeg;
use crate::{decoder, grey_video, pairs, survey, survey_source, write, write_frames};

#[test]
fn every_way_of_saving_a_manifest_gives_the_same_clips() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    write(root.path(), "videos/001_050/11.mp4", grey_video(128));
    write(root.path(), "videos/12.mp4", grey_video(128));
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
        let (clips, skipped) = survey(root.path(), &decoder("2x8x8", 12)).unwrap();
        assert_eq!(
            pairs(&clips),
            [("11", "a \"café\",\nat night"), ("12", "rain")]
        );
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
    write(root.path(), "good.mp4", grey_video(128));
    write(root.path(), "blank.mp4", grey_video(128));
    fs::write(file("page.mp4"), "\n<!DOCTYPE html><html>403</html>").unwrap();
    fs::write(file("cut.mp4"), &fs::read(file("good.mp4")).unwrap()[..100]).unwrap();
    fs::write(file("list.mp4"), "ffconcat version 1.0\nfile good.mp4\n").unwrap();
    let rows = "videoid,name\ngood,a\ngone,b\ngood,c\nblank, \nfile://good,d\ngood,e,f\npage,g\ncut,h\nlist,i\n";
    fs::write(file("rows.csv"), rows).unwrap();

    let (clips, skipped) = survey(&file("rows.csv"), &decoder("2x8x8", 12)).unwrap();
    assert_eq!(clips.len(), 1);
    let expected = [
        "gone: no video file",
        "good: an earlier clip",
        "blank: no caption",
        "file://good: bad row: line 6 holds a URL",
        "line 7: bad row: line 7 has 3 cells",
        "page: the file is an HTML page",
        "cut: truncated",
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
        ("url,words\n1,a\n", "found [url, words]"),
        ("path,text,prompt\n1,a,b\n", "both `text` and `prompt`"),
        ("videoid,name\n1.05E+09,a\n", "a spreadsheet reformatted"),
        ("videoid;name\n1.053.841;a\n", "a spreadsheet reformatted"),
        (
            "text,path\n\"a,1.mp4\nb,2.mp4\n",
            "line 2 has an unclosed quote",
        ),
        (
            &unclosed.replace("videoid,name\n1,", "[{\"vid\": "),
            "line 1 is over 1 MiB",
        ),
        ("videoid,name\n1,a\n2,b\n", "all 2 were skipped"),
        (
            "videoid,name\r\n1,a\r\n2,\"b\r\n3,c\r\n",
            "line 3 has an unclosed quote",
        ),
        (&unclosed, "line 2 is over 1 MiB"),
    ] {
        fs::write(&path, text).unwrap();
        let message = survey(&path, &decoder("2x8x8", 12))
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
    fs::write(&path, "videoid,name").unwrap();
    fs::write(root.path().join("more.csv"), "path,text").unwrap();
    assert!(
        Source::open(root.path(), None, &Columns::default())
            .unwrap_err()
            .to_string()
            .contains("2 manifests")
    );
}

#[test]
fn every_way_of_saving_json_gives_the_same_clips() {
    let root = tempdir().unwrap();
    write_frames(root.path(), "11", 2, 0);
    write_frames(root.path(), "12", 2, 0);
    let (a, b) = (
        r#"{"vid": 11.0, "caption": "a \"café\" ]},\n\\"}"#,
        r#"{"caption": "rain", "more": [{}, NaN, -Infinity], "vid": "12"}"#,
    );
    let list = format!("\u{feff}[\r\n{a},\r\n{b}\r\n]\r\n").replace(", ", ",\r\n");
    let lines = format!("{a}\r\n\r\n{b}");
    for bytes in [
        list.clone().into_bytes(),
        list.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        lines.clone().into_bytes(),
        lines.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        lines.chars().map(|c| c as u8).collect(),
    ] {
        write(root.path(), "rows.json", bytes);
        let (clips, skipped) = survey(root.path(), &decoder("2x8x8", 12)).unwrap();
        assert_eq!(
            pairs(&clips),
            [("11", "a \"café\" ]},\n\\"), ("12", "rain")]
        );
        assert_eq!(skipped, [""; 0]);
    }
    for (text, cause) in [
        (
            format!("{{\"vid\": \"broken\n{b}"),
            "line 1 starts no valid JSON",
        ),
        (format!("[\n{b},\n"), "cut short"),
    ] {
        write(root.path(), "rows.json", text);
        let (clips, skipped) = survey(root.path(), &decoder("2x8x8", 12)).unwrap();
        assert_eq!(pairs(&clips), [("12", "rain")]);
        assert!(skipped[0].contains(cause), "{skipped:?}");
    }
}

#[test]
fn spaces_after_delimiters_are_not_part_of_a_caption() {
    let root = tempdir().unwrap();
    write_frames(root.path(), "a", 2, 0);
    write_frames(root.path(), "b", 2, 0);
    write(
        root.path(),
        "rows.csv",
        "path, caption\na, rain\nb, \"a \"\"b\"\"\"\n",
    );
    let (clips, _) = survey(root.path(), &decoder("2x8x8", 12)).unwrap();
    assert_eq!(pairs(&clips), [("a", "rain"), ("b", "a \"b\"")]);
}

#[test]
fn named_columns_override_the_usual_ones() {
    let root = tempdir().unwrap();
    write_frames(root.path(), "a", 2, 0);
    write(
        root.path(),
        "rows.csv",
        "path,caption,Take,Long text\nb,short,a,long\n",
    );
    let mut columns = Columns::default();
    (columns.video, columns.caption) = (Some("take".into()), Some("long_text".into()));
    let source = Source::open(root.path(), None, &columns).unwrap();
    let (clips, _) = survey_source(&source, &decoder("2x8x8", 12)).unwrap();
    assert_eq!(pairs(&clips), [("a", "long")]);
}
