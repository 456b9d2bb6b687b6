//! Guards against frames that are stretched, mistimed or lost, on the way in and on the way out.

use std::fs;

use dsv_data::{Size, Source, Video, VideoFile, check};
use image::AnimationDecoder;
use tempfile::tempdir;

use crate::support::{has_ffmpeg, real_videos};
use crate::{decoder, format, survey};

/// 16 x 48 pixels: red at the sides, and grey at `level` in the middle 24 columns.
fn banded_frame(level: u8) -> Vec<u8> {
    let pixel = |at: usize| {
        if (12..36).contains(&(at % 48)) {
            [level; 3]
        } else {
            [255, 0, 0]
        }
    };
    (0..16 * 48).flat_map(pixel).collect()
}

#[test]
fn frames_are_picked_by_time_and_cropped_not_squeezed() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    // The level rises by 40 every quarter of a second.
    let rgb = (0..24)
        .flat_map(|frame| banded_frame(40 + 40 * (frame / 6)))
        .collect();
    let name = "-i http:%d 'x'";
    let file = VideoFile::new(&root.path().join(format!("{name}.mp4"))).unwrap();
    file.write(&Video::new(format("24x16x48", 24), rgb).unwrap())
        .unwrap();
    fs::write(root.path().join(format!("{name}.txt")), "bands").unwrap();

    let wanted = decoder("4x8x8", 4);
    let video = wanted
        .decode(&survey(root.path(), &wanted).unwrap().0[0])
        .unwrap();
    for (frame, level) in video.rgb().chunks(8 * 8 * 3).zip([40, 80, 120, 160]) {
        assert!(
            frame.iter().all(|value| value.abs_diff(level) < 20),
            "{level}: {frame:?}"
        );
    }
    let message = survey(root.path(), &decoder("5x8x8", 4))
        .unwrap_err()
        .to_string();
    assert!(message.contains("4 of the 5 frames"), "{message}");
}

#[test]
fn images_are_cropped_not_squeezed() {
    let root = tempdir().unwrap();
    fs::create_dir(root.path().join("a")).unwrap();
    fs::write(root.path().join("a.txt"), "bands").unwrap();
    let image = image::RgbImage::from_raw(48, 16, banded_frame(90)).unwrap();
    image.save(root.path().join("a/0.png")).unwrap();
    let wanted = decoder("1x8x8", 12);
    let video = wanted
        .decode(&survey(root.path(), &wanted).unwrap().0[0])
        .unwrap();
    assert_eq!(video.rgb(), [90; 8 * 8 * 3]);
}

#[test]
fn a_gif_keeps_the_pixels_and_the_duration() {
    let root = tempdir().unwrap();
    let path = root.path().join("new/out.gif");
    let rgb: Vec<u8> = (0..12).flat_map(|frame| banded_frame(frame * 20)).collect();
    VideoFile::new(&path)
        .unwrap()
        .write(&Video::new(format("12x16x48", 12), rgb.clone()).unwrap())
        .unwrap();

    let decoder =
        image::codecs::gif::GifDecoder::new(std::io::Cursor::new(fs::read(path).unwrap()));
    let frames = decoder.unwrap().into_frames().collect_frames().unwrap();
    let pixels = frames.iter().flat_map(|frame| frame.buffer().pixels());
    assert_eq!(
        pixels
            .flat_map(|pixel| pixel.0[..3].to_vec())
            .collect::<Vec<_>>(),
        rgb
    );
    let duration: std::time::Duration = frames
        .iter()
        .map(|frame| std::time::Duration::from(frame.delay()))
        .sum();
    assert_eq!(duration.as_millis(), 1000);
}

#[test]
fn rendered_clips_show_what_their_captions_say() {
    let decoder = decoder("2x32x32", 12);
    for (clip, _) in check(&Source::rendered(), &decoder, &mut |_| {}).unwrap() {
        let video = decoder.decode(&clip).unwrap();
        let centre = |frame: &[u8]| {
            let lit = frame
                .chunks(3)
                .enumerate()
                .filter(|(_, pixel)| pixel.iter().any(|&v| v > 128));
            let lit: Vec<usize> = lit.map(|(at, _)| at).collect();
            let mean = |of: fn(&usize) -> usize| {
                lit.iter().map(of).sum::<usize>() as f32 / lit.len() as f32
            };
            [mean(|at| at % 32), mean(|at| at / 32)]
        };
        let (first, last) = video.rgb().split_at(32 * 32 * 3);
        let ([x0, y0], [x1, y1]) = (centre(first), centre(last));
        let moves = [
            ("left", x0 - x1),
            ("right", x1 - x0),
            ("up", y0 - y1),
            ("down", y1 - y0),
        ];
        let seen: Vec<_> = moves
            .iter()
            .filter(|(_, by)| *by > 2.0)
            .map(|(name, _)| *name)
            .collect();
        let words: Vec<_> = clip.caption.split(' ').collect();
        assert_eq!(seen, [words[4]]);
        let at = (y0 as usize * 32 + x0 as usize) * 3;
        let colour = match [0, 1, 2].map(|channel| first[at + channel] > 128) {
            [true, false, false] => "red",
            [false, true, false] => "green",
            [false, false, true] => "blue",
            [true, true, false] => "yellow",
            [true, false, true] => "purple",
            [true, true, true] => "white",
            _ => "none",
        };
        assert_eq!(colour, words[1]);
    }
}

#[test]
fn impossible_sizes_are_refused() {
    assert_eq!("16X256x512".parse::<Size>().unwrap().dims(), [16, 256, 512]);
    for text in [
        "",
        "256x256",
        "0x8x8",
        "-1x8x8",
        "2000x8x8",
        "1x8x5000",
        "1024x4096x4096",
    ] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
}

#[test]
fn awkward_real_videos_are_decoded_or_skipped() {
    let Some(videos) = real_videos("awkward") else {
        return;
    };
    let root = tempdir().unwrap();
    let mut count = 0;
    for entry in fs::read_dir(videos).unwrap().map(Result::unwrap) {
        let copy = root.path().join(entry.file_name());
        if ["mp4", "mov", "mkv", "webm"]
            .iter()
            .any(|kind| copy.extension().is_some_and(|own| own == *kind))
        {
            fs::copy(entry.path(), &copy).unwrap();
            fs::write(copy.with_extension("txt"), "a video").unwrap();
            count += 1;
        }
    }
    let (clips, skipped) = survey(root.path(), &decoder("2x16x24", 25)).unwrap();
    let expected = [
        "flower_audio_only: the file has no video stream",
        "testsrc2_mpeg4: too short: 1 of the 2 frames needed, counted at data.fps",
    ];
    assert_eq!(skipped, expected);
    assert_eq!(clips.len(), count - 2);
}
