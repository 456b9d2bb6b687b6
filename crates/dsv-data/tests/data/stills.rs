//! Guards against stills that are passed over, or taken for the frames of one clip.

use std::fs;
use std::path::Path;

use dsv_data::{Decoder, Rules};
use image::{RgbImage, RgbaImage};
use tempfile::tempdir;

use crate::{account, assert_lines, decoder, survey, write, write_frames};

fn with_stills() -> Decoder {
    let buckets = decoder("2x16x32", 12).with_aspects(&["1:2".parse().unwrap()], 8);
    buckets.unwrap().with_stills(true)
}

fn still(root: &Path, name: &str, [width, height]: [u32; 2]) {
    write(root, name, "");
    RgbImage::from_pixel(width, height, [90; 3].into())
        .save(root.join(name))
        .unwrap();
    fs::write(root.join(name).with_extension("txt"), name).unwrap();
}

#[test]
fn stills_of_each_format_are_one_frame_in_a_folder_a_manifest_and_a_tar() {
    let root = tempdir().unwrap();
    let root = root.path();
    let names = ["a.png", "b.JPG", "c.webp", "d.bmp", "e.tiff", "f.gif"];
    for name in names {
        still(
            root,
            &format!("flat/{name}"),
            if name == "a.png" { [20, 40] } else { [40, 20] },
        );
    }
    let expected = [
        "a 1x32x16",
        "b 1x16x32",
        "c 1x16x32",
        "d 1x16x32",
        "e 1x16x32",
        "f 1x16x32",
    ];
    let rows = String::from_iter(names.map(|name| format!("flat/{name},x\n")));
    write(root, "list.csv", format!("image,text\n{rows}"));
    let mut tar = tar::Builder::new(fs::File::create(root.join("shard.tar")).unwrap());
    tar.append_dir_all("", root.join("flat")).unwrap();
    tar.finish().unwrap();
    for path in ["flat", "list.csv", "shard.tar"].map(|name| root.join(name)) {
        let [clips, skipped, warned] = account(&path, &with_stills(), Rules::default());
        assert_lines(&clips, &expected);
        assert_eq!([skipped, warned].concat(), [""; 0]);
        for clip in survey(&path, &with_stills()).unwrap().0 {
            let video = with_stills().decode(&clip).unwrap();
            assert!(
                video.rgb().iter().all(|value| value.abs_diff(90) < 3),
                "{}",
                clip.id
            );
        }
    }
    let [_, skipped, _] = account(&root.join("flat"), &decoder("2x8x8", 12), Rules::default());
    assert_lines(&skipped, &["data.stills is false"; 6]);
}

#[test]
fn numbered_pictures_with_captions_of_their_own_are_stills() {
    let root = tempdir().unwrap();
    let root = root.path();
    write_frames(root, "walk", 3, 0);
    for name in ["photos/img_1.png", "photos/img_2.png"] {
        still(root, name, [40, 20]);
    }
    write(root, "photos.txt", "holiday");
    let clips = |rules| account(root, &with_stills(), rules)[0].clone();
    assert_eq!(
        clips(Rules::default()),
        [
            "photos/img_1 1x16x32",
            "photos/img_2 1x16x32",
            "walk 2x16x32"
        ]
    );
    assert_eq!(
        clips(Rules::version_1()),
        ["photos 2x16x32", "walk 2x16x32"]
    );
}

#[test]
fn colours_under_transparent_pixels_do_not_show_and_half_a_jpeg_is_skipped() {
    let root = tempdir().unwrap();
    let root = root.path();
    let hidden = RgbaImage::from_fn(64, 32, |x, _| {
        if x % 2 == 0 {
            [255, 0, 0, 0]
        } else {
            [0, 0, 200, 255]
        }
        .into()
    });
    hidden.save(root.join("a.png")).unwrap();
    write(root, "a.txt", "blue");
    still(root, "b.jpg", [400, 200]);
    let whole = fs::read(root.join("b.jpg")).unwrap();
    write(root, "b.jpg", &whole[..whole.len() * 3 / 4]);

    let (clips, skipped) = survey(root, &with_stills()).unwrap();
    assert_lines(&skipped, &["b: "]);
    let video = with_stills().decode(&clips[0]).unwrap();
    assert_eq!(video.rgb()[3 * 16..][..3], [0, 0, 100]);
}
