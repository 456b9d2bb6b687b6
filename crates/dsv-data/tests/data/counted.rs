//! Guards against files and captions that are lost or misread with no word.

use std::fs;
use std::path::Path;

use dsv_data::{Columns, Rules, Source};
use tempfile::tempdir;

use crate::support::has_ffmpeg;
use crate::{
    account, assert_lines, decoder, grey_video, pairs, survey, survey_source, write, write_frames,
};

/// 一只猫在跑. Its first six bytes alone are valid UTF-8 too.
const GBK: &[u8] = b"\xd2\xbb\xd6\xbb\xc3\xa8\xd4\xda\xc5\xdc";

#[test]
fn every_media_file_is_used_or_counted() {
    let root = tempdir().unwrap();
    let root = root.path();
    write_frames(root, "walk", 2, 0);
    for name in [
        "a/b/c/d/deep.mp4",
        "bare.png",
        "more.zip",
        "phone.HEIC",
        "walk.jpg",
        "walk/cover.png",
        "notes.md",
    ] {
        write(root, name, "x");
    }
    let [clips, skipped, _] = account(root, &decoder("2x8x8", 12), Rules::default());
    assert_eq!(clips, ["walk 2x8x8"]);
    let expected = [
        "4 levels",
        "bare.txt",
        "unpack it",
        "convert it",
        "walk/cover.png",
        "thumbnail",
    ];
    assert_lines(&skipped, &expected);

    write(root, "list.csv", "path,text\nwalk,x\n");
    let [_, skipped, _] = account(root, &decoder("2x8x8", 12), Rules::default());
    assert_lines(
        &skipped,
        &["bare.png: not used: no row", "phone.HEIC", "walk.jpg"],
    );
}

#[test]
fn text_that_is_not_unicode_is_named_until_its_encoding_is_given() {
    let root = tempdir().unwrap();
    let root = root.path();
    for name in ["gbk", "utf8"] {
        write_frames(root, &format!("clips/{name}"), 2, 0);
    }
    write(root, "clips/gbk.txt", GBK);
    write(root, "clips/utf8.txt", "一只猫在跑");
    write(
        root,
        "list.csv",
        [b"path,text\nclips/gbk,", GBK, b"\nclips/utf8,", &GBK[..6]].concat(),
    );
    write(
        root,
        "list.jsonl",
        [br#"{"path":"clips/gbk","text":""#, GBK, br#""}"#].concat(),
    );
    let decoder = decoder("2x8x8", 12);
    let given = Rules::default().with_encoding("GBK").unwrap();
    for (path, named) in [
        ("clips", "gbk: "),
        ("list.csv", "list.csv: "),
        ("list.jsonl", "list.jsonl: "),
    ] {
        let path = root.join(path);
        assert_lines(&account(&path, &decoder, Rules::default())[2], &[named]);
        assert_lines(&account(&path, &decoder, given)[2], &[]);
        let source = Source::open_with(&path, None, &Columns::default(), given).unwrap();
        let (clips, _) = survey_source(&source, &decoder).unwrap();
        assert!(
            clips.iter().all(|clip| clip.caption.starts_with("一只猫")),
            "{clips:?}"
        );
    }
    assert!(Rules::default().with_encoding("klingon").is_err());
}

#[test]
fn names_match_in_any_letter_case() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    let root = root.path();
    for name in ["Videos/Beach.MP4", "Videos/hill.mp4"] {
        write(root, name, grey_video(50));
    }
    write(root, "Videos/beach.TXT", "sand");
    write(root, "Videos/HILL.txt", "grass");
    let decoder = decoder("2x8x8", 12);
    let (clips, _) = survey(&root.join("Videos"), &decoder).unwrap();
    assert_eq!(pairs(&clips), [("Beach", "sand"), ("hill", "grass")]);
    for rows in [
        "beach,x\nHILL.MP4,y\n",
        "videos/BEACH.mp4,x\nVIDEOS/Hill,y\n",
    ] {
        write(root, "list.csv", format!("video,caption\n{rows}"));
        let [clips, skipped, _] = account(root, &decoder, Rules::default());
        assert_eq!((clips.len(), skipped), (2, vec![]));
        assert_eq!(account(root, &decoder, Rules::version_1())[0], [""; 0]);
    }
}

#[test]
fn parquet_is_a_manifest() {
    let root = tempdir().unwrap();
    let root = root.path();
    for name in ["7", "8", "9"] {
        write_frames(root, &format!("videos/{name}"), 5, 0);
    }
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    for compression in ["snappy", "zstd", "gzip"] {
        fs::copy(
            fixtures.join(compression).with_extension("parquet"),
            root.join("all.parquet"),
        )
        .unwrap();
        let (clips, skipped) = survey(root, &decoder("2x8x8", 12)).unwrap();
        assert_eq!(pairs(&clips), [("7", "一只猫"), ("8@0.25-", "a dog")]);
        assert_lines(&skipped, &["9: no caption"]);
        assert_eq!(decoder("2x8x8", 12).decode(&clips[1]).unwrap().rgb()[0], 40);
    }
    write(root, "all.parquet", "PAR1");
    let refusal = survey(&root.join("all.parquet"), &decoder("2x8x8", 12)).unwrap_err();
    assert!(refusal.to_string().contains("all.parquet"), "{refusal}");
}

#[test]
fn a_list_of_videos_pairs_with_a_list_of_prompts_by_line() {
    let root = tempdir().unwrap();
    let root = root.path();
    for name in ["videos/a", "videos/b"] {
        write_frames(root, name, 2, 0);
    }
    write(root, "videos.txt", "\u{feff}videos/a\r\nvideos/b");
    write(root, "prompt.txt", "one, with \"quotes\"\ntwo\n\n");
    for path in [root.to_owned(), root.join("videos.txt")] {
        let (clips, _) = survey(&path, &decoder("2x8x8", 12)).unwrap();
        assert_eq!(
            pairs(&clips),
            [("videos/a", "one, with \"quotes\""), ("videos/b", "two")]
        );
    }
    write(root, "prompt.txt", "one\nstill one\ntwo\n");
    let refusal = survey(&root.join("videos.txt"), &decoder("2x8x8", 12)).unwrap_err();
    assert!(refusal.to_string().contains("it has 2 lines"), "{refusal}");

    write(root, "list.csv", "video,caption\nelsewhere.mp4,x\n");
    let refusal = survey(root, &decoder("2x8x8", 12)).unwrap_err();
    assert!(refusal.to_string().contains("--videos"), "{refusal}");
}
