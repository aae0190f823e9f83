//! Files as people have them, against what `make_fixtures.py` recorded of Pillow and torchvision.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::Value;
use surefoot_core::{ErrorKind, Result};
use surefoot_images::{Filter, Image, Pixels};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(path(name)).unwrap()
}

fn rows(name: &str) -> Vec<Value> {
    serde_json::Deserializer::from_slice(&file(name)).into_iter().map(Result::unwrap).collect()
}

fn size(row: &Value) -> (usize, usize) {
    serde_json::from_value(row["size"].clone()).unwrap()
}

fn decoded(bytes: &[u8]) -> Result<Pixels> {
    Image::from_bytes(bytes)?.decode()
}

fn largest_difference(pixels: &Pixels, expected: &Value) -> u8 {
    let expected = BASE64_STANDARD.decode(expected.as_str().unwrap()).unwrap();
    assert_eq!(pixels.rgb().len(), expected.len());
    pixels.rgb().iter().zip(expected).map(|(ours, theirs)| ours.abs_diff(theirs)).max().unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn every_form_has_the_pixels_that_pillow_sees() {
    let differences = rows("decoded.jsonl").into_iter().filter_map(|row| {
        let name = row["file"].as_str().unwrap();
        let image = Image::open(path(name)).unwrap();
        let pixels = image.decode().unwrap();
        assert_eq!(
            [(image.width(), image.height()), (pixels.width(), pixels.height())],
            [size(&row); 2],
            "{name}"
        );
        let difference = largest_difference(&pixels, &row["rgb"]);
        (difference > 0).then(|| format!("{name}: {difference}"))
    });
    assert_eq!(Vec::from_iter(differences), [""; 0]);
}

#[test]
fn resizing_gives_the_pixels_of_torchvision() {
    let noise = decoded(&file("noise.png")).unwrap();
    for row in rows("resized.jsonl") {
        let mut filters = [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos].into_iter();
        let filter = filters.find(|it| row["filter"] == format!("{it:?}").to_uppercase()).unwrap();
        let (width, height) = size(&row);
        let resized = noise.resized(width, height, filter).unwrap();
        assert_eq!(largest_difference(&resized, &row["rgb"]), 0, "{filter:?} {resized:?}");
        assert_eq!(noise.resized(noise.width(), noise.height(), filter).unwrap(), noise);
    }
    assert_refused(noise.resized(0, 5, Filter::Bicubic), "0x5");
    assert_refused(noise.resized(60_000, 60_000, Filter::Bicubic), "70 megapixels");
    let column = Image::from_rgb(1, 60_000, vec![7; 180_000]).unwrap().decode().unwrap();
    assert_eq!(column.resized(2_000, 2, Filter::Lanczos).unwrap().rgb(), [7; 12_000]);
}

#[test]
fn a_cut_file_is_refused_unless_it_has_every_pixel() {
    for row in rows("decoded.jsonl") {
        let name = row["file"].as_str().unwrap();
        let bytes = file(name);
        let whole = decoded(&bytes).unwrap();
        // That file's EXIF comes after its pixels.
        let upright =
            if name == "turned_late.png" { decoded(&file("rgb.png")).unwrap() } else { whole.clone() };
        for length in 0..bytes.len() {
            match decoded(&bytes[..length]) {
                Ok(pixels) => {
                    assert!(pixels == whole || pixels == upright, "{name} cut to {length} of {}", bytes.len())
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::Input, "{name}"),
            }
        }
    }
}

#[test]
fn a_jpeg_that_ends_before_its_pixels_do_is_refused() {
    for name in ["rgb.jpg", "full_chroma.jpg", "restarts.jpg", "grey.jpg"] {
        let bytes = file(name);
        let scan = bytes.windows(2).position(|marker| marker == b"\xff\xda").unwrap();
        let half = &bytes[..(scan + bytes.len()) / 2];
        assert_refused(decoded(half), "this JPEG file is damaged or cut short");
        assert_refused(decoded(&[half, b"\xff\xd9"].concat()), "this JPEG file is damaged or cut short");
    }
}

#[test]
fn another_format_is_refused_by_name() {
    for (start, name) in [
        (&b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"[..], "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "AVIF"),
        (b"\0\0\0\x14ftypqt  ", "video"),
        (b"<?xml version=\"1.0\"?>\n<svg xmlns=\"http://www.w3.org/2000/svg\"/>", "SVG"),
        (b"<!DOCTYPE html><svg/>", "web page"),
        (b"%PDF-1.7", "PDF"),
        (b"BM\x36\0\0\0", "BMP"),
        (b"II*\0\x08\0\0\0", "TIFF"),
        (b"", "empty"),
        (b"Hello", "no known format"),
    ] {
        assert_refused(Image::from_bytes(start), name);
    }
    assert_refused(Image::open(path("absent.png")), "absent.png");
    assert_refused(Image::open(path("")), "Give the path of an image's file");
}

#[test]
fn limits_are_checked_from_the_header_alone() {
    let claiming = |width: u16, height: u16| {
        let mut bytes = file("rgb.jpg");
        let frame = bytes.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
        bytes[frame + 5..frame + 9].copy_from_slice([height, width].map(u16::to_be_bytes).as_flattened());
        Image::from_bytes(bytes)
    };
    for (width, height) in [(8_160, 6_144), (9_248, 6_936), (1_290, 50_000)] {
        assert_eq!(claiming(width, height).unwrap().height(), usize::from(height));
    }
    assert_refused(claiming(12_000, 9_000), "12000x9000 pixels, and the limit is 70 megapixels");
    assert_refused(Image::from_rgb(65_536, 1, vec![0; 65_536 * 3]), "65535 on a side");
    assert_refused(Image::from_rgb(usize::MAX, usize::MAX, []), "on a side");
    assert_refused(Image::from_rgb(0, 0, []), "empty");
    assert_refused(Image::from_rgb(2, 2, [0; 16]), "take 12 bytes, not 16");
    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len(Image::MAX_BYTES as u64 + 1).unwrap();
    assert_refused(Image::open(large.path()), "limit of 50 MB");
}

#[test]
fn images_have_one_digest_only_if_they_are_equal() {
    let rgb = |width, height, value| Image::from_rgb(width, height, [value; 18]).unwrap();
    let all = || {
        let files = ["rgb.png", "turned_2.png", "turned_3.png"].map(|name| Image::open(path(name)).unwrap());
        [files, [rgb(2, 3, 0), rgb(3, 2, 0), rgb(2, 3, 1)]].concat()
    };
    for (i, first) in all().iter().enumerate() {
        for (j, second) in all().iter().enumerate() {
            assert_eq!([first == second, first.digest() == second.digest()], [i == j; 2]);
        }
    }
    assert_eq!(format!("{:?}", all()[0]), "Image(21x13)");
}

#[test]
fn base64_is_read_as_programs_write_it_and_nothing_is_fetched() {
    let bytes = file("rgb.jpg");
    let (image, usual) = (Image::from_bytes(&*bytes).unwrap(), BASE64_STANDARD.encode(&bytes));
    let lines = usual.as_bytes().chunks(76).map(|line| format!("{}\r\n", line.escape_ascii()));
    for text in [lines.collect(), BASE64_URL_SAFE_NO_PAD.encode(&bytes), usual.clone()] {
        assert_eq!(Image::from_base64(&text).unwrap(), image);
        for head in ["data:image/png;base64", "DATA:;BASE64", "data:image/jpeg;name=a.jpg;base64"] {
            assert_eq!(Image::from_data_url(&format!("{head},{text}")).unwrap(), image);
            assert_eq!(Image::from_base64(&format!("{head},{text}")).unwrap(), image);
        }
    }
    for text in ["https://example.invalid/a.png", path("rgb.png").to_str().unwrap(), "data:image/png,a", "é"]
    {
        assert_refused(Image::from_data_url(text), "no path is opened");
        assert_refused(Image::from_base64(text), "no path is opened");
    }
}
