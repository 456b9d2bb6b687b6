//! Guards against clips that land in the wrong bucket, lie on their side or change colour.

use std::fs;
use std::path::Path;
use std::process::Command;

use dsv_data::{Aspect, Decoder, Video};
use tempfile::tempdir;

use crate::support::{has_ffmpeg, real_videos};
use crate::{decoder, survey, write};

fn bucketed(size: &str, fps: u32) -> Decoder {
    decoder(size, fps)
        .with_aspects(&Aspect::usual(size.parse().unwrap()), 4)
        .unwrap()
}

fn decode(file: &Path, decoder: &Decoder) -> Result<Video, String> {
    let root = tempdir().unwrap();
    let copy = root.path().join(file.file_name().unwrap());
    fs::copy(file, &copy).unwrap();
    fs::write(copy.with_extension("txt"), "a video").unwrap();
    let (clips, _) = survey(root.path(), decoder).map_err(|error| error.to_string())?;
    Ok(decoder.decode(&clips[0]).unwrap())
}

#[test]
fn buckets_are_few_and_no_larger_than_the_size() {
    let sizes = |size: &str, aspects: &[Aspect]| {
        let decoder = decoder(size, 12).with_aspects(aspects, 16).unwrap();
        Vec::from_iter(decoder.sizes().iter().map(ToString::to_string))
    };
    let usual = |size: &str| sizes(size, &Aspect::usual(size.parse().unwrap()));
    assert_eq!(
        usual("32x352x640"),
        ["32x352x640", "32x640x352", "32x464x464"]
    );
    assert_eq!(usual("16x64x64"), ["16x64x64"]);
    let asked = ["16:9", "17:9", "1:1"].map(|text| text.parse().unwrap());
    assert_eq!(sizes("1x192x192", &asked), ["1x192x192", "1x144x256"]);
}

#[test]
fn pixel_aspect_range_and_matrix_are_honoured() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    let (y, u, v) = (120.0, 100.0, 170.0);
    write(
        root.path(),
        "in.yuv",
        [[y as u8; 256], [u as u8; 256], [v as u8; 256]].concat(),
    );
    // The luma weights of red and blue, and the black level and spans, are those of the standards.
    for (matrix, red, blue, range, black, luma, chroma) in [
        ("smpte170m", 0.299, 0.114, "pc", 0.0, 255.0, 255.0),
        ("smpte170m", 0.299, 0.114, "tv", 16.0, 219.0, 224.0),
        ("bt709", 0.2126, 0.0722, "tv", 16.0, 219.0, 224.0),
        ("bt709", 0.2126, 0.0722, "pc", 0.0, 255.0, 255.0),
    ] {
        let args = format!(
            "-v error -y -f rawvideo -pix_fmt yuv444p -s 16x16 -r 12 -i in.yuv -vf setsar=1/2 \
             -colorspace {matrix} -color_range {range} -c:v ffv1 out.mkv"
        );
        let status = Command::new("ffmpeg")
            .args(args.split(' '))
            .current_dir(root.path())
            .status();
        assert!(status.unwrap().success());
        let video = decode(&root.path().join("out.mkv"), &bucketed("1x8x16", 12)).unwrap();
        assert_eq!(video.size().dims(), [1, 16, 8]);

        let light: f64 = (y - black) / luma;
        let r = light + 2.0 * (1.0 - red) * (v - 128.0) / chroma;
        let b = light + 2.0 * (1.0 - blue) * (u - 128.0) / chroma;
        let g = (light - red * r - blue * b) / (1.0 - red - blue);
        for (&found, expected) in video.rgb().iter().zip([r, g, b].iter().cycle()) {
            assert!(
                (f64::from(found) - 255.0 * expected).abs() < 2.0,
                "{matrix} {range}: {found}, {}",
                255.0 * expected
            );
        }
    }
}

#[test]
fn rotated_videos_stand_upright() {
    let Some(videos) = real_videos("awkward") else {
        return;
    };
    for turns in 0..4 {
        let file = videos.join(format!("video_{}.mov", 90 * turns));
        let video = decode(&file, &bucketed("1x36x64", 30)).unwrap();
        // The frame as it is stored, turned here.
        let mut command = Command::new("ffmpeg");
        command.args(["-noautorotate", "-i"]).arg(&file);
        command.args("-frames:v 1 -s 64x36 -pix_fmt rgb24 -f rawvideo -".split(' '));
        let mut image =
            image::RgbImage::from_raw(64, 36, command.output().unwrap().stdout).unwrap();
        for _ in 0..turns {
            image = image::imageops::rotate90(&image);
        }
        assert_eq!(
            video.size().dims(),
            [1, image.height() as usize, image.width() as usize]
        );
        let gap: usize = image
            .iter()
            .zip(video.rgb())
            .map(|(a, b)| usize::from(a.abs_diff(*b)))
            .sum();
        assert!(gap < 3 * image.len(), "{turns} turns: {gap}");
    }
}

#[test]
fn videos_with_odd_timing_give_all_their_frames() {
    let Some(videos) = real_videos("awkward") else {
        return;
    };
    for (name, fps, frames) in [
        ("no_duration.webm", 15, 74),
        ("test_non_zero_start.mp4", 30, 12),
    ] {
        let message = decode(&videos.join(name), &bucketed("99x8x16", fps)).unwrap_err();
        assert!(
            message.contains(&format!("too short: {frames} of the 99")),
            "{message}"
        );
    }
}
