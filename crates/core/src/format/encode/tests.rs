use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::encoder;
use crate::{ErrorKind, Format};

fn written() -> Vec<Format> {
    Format::ALL.into_iter().filter(|&format| encoder(format).is_some()).collect()
}

fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; format.bytes(values.len()).unwrap()];
    format.encode(values, &mut bytes).unwrap();
    bytes
}

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let mut decoded = vec![0.0; values.len()];
    format.decode(&encode(format, values), &mut decoded).unwrap();
    decoded
}

/// The gap between two levels, as a share of the greatest magnitude in a block.
fn step(format: Format) -> f32 {
    match format {
        Format::F32 => 0.0,
        Format::F16 => 1.0 / 1024.0,
        Format::BF16 | Format::Q8_0 => 1.0 / 127.0,
        Format::Q6_K => 1.0 / 31.0,
        Format::Q5_0 | Format::Q5_1 | Format::Q5_K => 1.0 / 15.0,
        _ => 1.0 / 7.0,
    }
}

/// No value is off by more than 1.25 steps, and a block's RMS error is within 0.55 of one, beyond what
/// the least F16 scale costs.
fn assert_close(format: Format, values: &[f32]) {
    let len = format.block_len();
    for (block, decoded) in values.chunks(len).zip(round_trip(format, values).chunks(len)) {
        let step = f64::from(block.iter().fold(0.0, |peak, x| x.abs().max(peak)) * step(format));
        let misses = || block.iter().zip(decoded).map(|(&a, &b)| (f64::from(a) - f64::from(b)).abs());
        let rms = (misses().map(|miss| miss * miss).sum::<f64>() / len as f64).sqrt();
        assert!(rms <= 0.55 * step + 2e-6, "{format}: RMS error {rms} with a step of {step}");
        assert!(misses().all(|miss| miss <= 1.25 * step + 2e-6), "{format}: {block:?} became {decoded:?}");
    }
}

/// Two super-blocks within ±1, whose groups of 16 differ in spread, mean and tails.
fn rows() -> impl Strategy<Value = Vec<f32>> {
    let spread = prop_oneof![4 => 0.0..0.5f32, 1 => Just(0.0), 1 => 0.0..1e-4f32];
    let mean = prop_oneof![3 => Just(0.0), 1 => -0.5..0.5f32];
    let group = (prop::array::uniform16(-1.0..1.0f32), spread, mean, 0..4)
        .prop_map(|(values, spread, mean, tails)| values.map(|x| mean + spread * x.powi(2 * tails + 1)));
    prop::collection::vec(group, 32).prop_map(|groups| groups.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn values_come_back_close_at_every_magnitude(values in rows(), exponent in -45..5) {
        let values: Vec<_> = values.iter().map(|&x| (f64::from(x) * 10f64.powi(exponent)) as f32).collect();
        written().into_iter().for_each(|format| assert_close(format, &values));
    }

    #[test]
    fn values_come_back_close_at_the_limit(values in rows()) {
        let peak = values.iter().fold(f32::MIN_POSITIVE, |peak, x| x.abs().max(peak));
        for format in written() {
            let limit = encoder(format).unwrap().1;
            assert_close(format, &values.iter().map(|x| x / peak * limit).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_block_does_not_depend_on_its_neighbours(values in rows()) {
        for format in written() {
            let alone = values.chunks(format.block_len()).flat_map(|block| encode(format, block));
            prop_assert_eq!(encode(format, &values), alone.collect::<Vec<_>>(), "{}", format);
        }
    }

    #[test]
    fn any_bytes_decode_and_then_encode_or_are_refused(
        bytes in prop::collection::vec(any::<u8>(), 1024),
        from in prop::sample::select(&Format::ALL[..]),
        to in prop::sample::select(written()),
    ) {
        let mut values = [0.0; 256];
        from.decode(&bytes[..from.bytes(256).unwrap()], &mut values).unwrap();
        if values.iter().all(|x| x.abs() <= encoder(to).unwrap().1) {
            assert_close(to, &values);
        } else {
            let error = to.encode(&values, &mut vec![0; to.bytes(256).unwrap()]).unwrap_err();
            prop_assert_eq!(error.kind(), ErrorKind::Model);
        }
    }
}

#[test]
fn constant_blocks_come_back() {
    for format in written() {
        assert_eq!(round_trip(format, &[0.0; 256]), [0.0; 256], "{format}");
        for value in [1.0, -1.0, 0.3, -700.0] {
            for decoded in round_trip(format, &[value; 256]) {
                assert!((decoded / value - 1.0).abs() < 4e-3, "{format}: {value} became {decoded}");
            }
        }
    }
}

#[test]
fn values_on_a_grid_come_back_exactly() {
    for (format, levels) in [(Format::Q4_0, 16), (Format::Q5_0, 32), (Format::Q5_1, 32)] {
        let values: Vec<_> = (0..96).map(|i| (i * 7 % levels - levels / 2) as f32 * 0.25).collect();
        assert_eq!(round_trip(format, &values), values, "{format}");
    }
}

#[test]
fn unfit_values_are_named_and_nothing_is_written() {
    for format in written() {
        let too_large = encoder(format).unwrap().1.next_up();
        for bad in [f32::NAN, f32::NEG_INFINITY, too_large, -too_large] {
            let mut values = [1.0; 512];
            values[300] = bad;
            let mut bytes = vec![7; format.bytes(512).unwrap()];
            let error = format.encode(&values, &mut bytes).unwrap_err();
            assert!(error.to_string().contains(&format!("{bad:e} as {format}")), "{error}");
            assert!(bytes.iter().all(|&byte| byte == 7));
        }
    }
}

#[test]
fn other_formats_and_partial_blocks_are_refused() {
    let error = Format::Q2_K.encode(&[0.0; 256], &mut [0; 84]).unwrap_err().to_string();
    assert!(error.contains("q2_k") && error.contains("q4_k"), "{error}");
    assert_eq!(Format::Q8_0.encode(&[0.0; 33], &mut [0; 34]).unwrap_err().kind(), ErrorKind::Shape);
}
