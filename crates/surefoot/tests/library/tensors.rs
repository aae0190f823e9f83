//! Tensor ops against PyTorch, and on random shapes and views against the reference.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use surefoot::{Conv2d, DType, Device, ErrorKind, Kernel, Result, Tensor};

use crate::{examples, tiny};

pub static DEVICES: LazyLock<Vec<Device>> =
    LazyLock::new(|| tiny::devices().iter().map(|name| Device::open(name).unwrap()).collect());

pub static REFERENCE: LazyLock<Device> = LazyLock::new(|| {
    surefoot::backend::register(Arc::new(examples::own_backend::Plain)).unwrap();
    Device::open("plain:0").unwrap()
});

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1e-2,
        DType::F16 => 2e-3,
        DType::F32 => 3e-5,
        _ => 1e-7,
    }
}

#[track_caller]
pub fn assert_close(what: &str, found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(found.shape(), expected.shape(), "{what}");
    for (a, b) in found.to_vec::<f64>().unwrap().into_iter().zip(expected.to_vec::<f64>().unwrap()) {
        let is_same = a == b || (a.is_nan() && b.is_nan());
        assert!(
            is_same || (a - b).abs() <= tolerance * (1.0 + b.abs()),
            "{what}: {found:?} has {a}, not {b}"
        );
    }
}

fn fixture(device: &Device) -> BTreeMap<String, Tensor> {
    surefoot::load_safetensors("tests/library/fixtures/tensors.safetensors", device).unwrap()
}

fn results(given: &BTreeMap<String, Tensor>, dtype: DType) -> Result<Vec<(&'static str, Tensor)>> {
    let names = ["x", "gain", "bias", "long", "w", "q", "k", "v", "image", "filters"];
    let [x, gain, bias, long, w, q, k, v, image, filters] =
        &names.map(|name| given[name].cast(dtype).unwrap());
    let column = x.narrow(0, 0, 1)?.narrow(2, 0, 1)?.reshape(&[5, 1])?;
    let row = x.narrow(1, 0, 1)?.narrow(2, 0, 1)?.reshape(&[2])?;
    let parts = [&x.narrow(1, 1, 2)?, x, &x.narrow(1, 0, 0)?, &x.narrow(1, 4, 1)?];
    let options = Conv2d::new().stride([2, 1]).padding([1, 2]).dilation([1, 3]).groups(2);
    Ok(vec![
        ("arithmetic", x.transpose(0, 2)?.narrow(0, 3, 6)?.sub(&column)?.div(4.0)?.mul(&row)?),
        ("concatenate", Tensor::concatenate(&parts, 1)?.reshape(&[4, 280])?),
        ("sum", long.sum(1)?),
        ("mean", x.transpose(1, 2)?.mean(1)?),
        ("max", long.max(1)?),
        ("min", x.min(0)?),
        ("batched", x.matmul(w)?),
        ("matrix by vector", x.matmul(gain)?),
        ("vector by matrix", gain.matmul(w)?),
        ("transposed", x.transpose(1, 2)?.narrow(1, 0, 9)?.matmul(&x.narrow(0, 0, 1)?.narrow(2, 0, 4)?)?),
        ("softmax", x.softmax(2)?),
        ("softmax across", x.softmax(1)?),
        ("layer_norm", x.layer_norm(gain, bias, 0.25)?),
        ("rms_norm", x.rms_norm(gain, 0.25)?),
        ("gelu", x.gelu()?),
        ("gelu_tanh", x.gelu_tanh()?),
        ("silu", x.silu()?),
        ("attention", q.attention(k, v, false)?),
        ("causal", q.attention(k, v, true)?),
        ("conv2d", image.narrow(1, 0, 2)?.conv2d(filters, None, &Conv2d::new())?),
        ("conv2d options", image.conv2d(filters, Some(&bias.narrow(0, 0, 6)?), &options)?),
    ])
}

#[test]
fn ops_agree_with_pytorch() {
    for device in DEVICES.iter().chain([&*REFERENCE]) {
        let given = fixture(device);
        for dtype in TYPES.into_iter().chain((device.id() == "cpu").then_some(DType::F64)) {
            for (name, result) in results(&given, dtype).unwrap() {
                assert_eq!((result.dtype(), result.device()), (dtype, device), "{name}");
                assert_close(name, &result, &given[name], tolerance(dtype));
            }
        }
        let epsilon = 0.25;
        let norms = [
            ("kernel layer_norm", Kernel::LayerNorm { epsilon }),
            ("kernel rms_norm", Kernel::RmsNorm { epsilon }),
        ];
        for (name, kernel) in norms.into_iter().chain([("gelu", Kernel::Gelu), ("silu", Kernel::Silu)]) {
            let result = device.run(kernel, &given["x"].cast(DType::F32).unwrap()).unwrap();
            assert_close(name, &result, &given[name], 3e-5);
        }
    }
}

/// A tensor of `shape` that is a transposed, narrowed or repeated view, by the bits of `seed`.
fn view(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
    let (axis, last, mut stored) = (seed as usize / 4 % shape.len(), shape.len() - 1, shape.to_vec());
    match seed % 4 {
        1 => stored.swap(axis, last),
        2 => stored[axis] += 8,
        3 => stored[axis] = 1,
        _ => {}
    }
    let tensor = Tensor::random(&stored, seed, dtype, device)?;
    match seed % 4 {
        1 => tensor.transpose(axis, last),
        2 => tensor.narrow(axis, seed as usize / 64 % 9, shape[axis]),
        _ => tensor.broadcast(shape),
    }
}

fn side() -> impl Strategy<Value = usize> {
    prop_oneof![1 => Just(0), 2 => Just(1), 6 => 2..70_usize, 6 => (1..18_usize).prop_map(|eighths| 8 * eighths)]
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn random_shapes_and_views_agree_with_the_reference(
        (batch, rows, inner, cols) in (1..4_usize, side(), side(), side()),
        seeds: [u64; 3],
        dtype in prop::sample::select(&TYPES),
        axis in 0..3_usize,
    ) {
        let compute = |device| -> Result<_> {
            let (a, b) = (view(&[batch, rows, inner], seeds[0], dtype, device)?, view(&[inner, cols], seeds[1], dtype, device)?);
            let c = view(&[batch, rows, inner], seeds[2], dtype, device)?;
            let row = view(&[inner], seeds[2], dtype, device)?;
            Ok([
                a.matmul(&b),
                a.matmul(&c.transpose(1, 2)?),
                a.maximum(&c),
                a.add(&row),
                a.sum(axis),
                a.min(axis),
                a.softmax(axis),
                a.layer_norm(&row, &row, 1e-2),
                a.attention(&c, &c, axis == 0),
                a.cast(TYPES[axis]),
                a.reshape(&[inner, rows * batch]),
                Tensor::concatenate(&[&a, &c, &a], axis),
            ])
        };
        let expected = compute(&REFERENCE).unwrap();
        for device in DEVICES.iter() {
            for (number, pair) in compute(device).unwrap().into_iter().zip(&expected).enumerate() {
                match pair {
                    (Ok(found), Ok(expected)) => assert_close(&format!("op {number}"), &found, expected, tolerance(dtype)),
                    (found, expected) => assert_eq!(found.err().as_ref(), expected.as_ref().err()),
                }
            }
        }
    }
}

#[test]
fn values_are_written_and_read_and_moved() {
    for device in DEVICES.iter() {
        let mut x =
            Tensor::from_bytes(&[9, 0x00, 0x3c, 0x00, 0xc0, 0xff, 0x7b][1..], &[3], DType::F16, device)
                .unwrap();
        let before = x.narrow(0, 1, 2).unwrap();
        x.write(&[0.1_f32, 1e6, 3.0]).unwrap();
        assert_eq!(x.to_vec::<f32>().unwrap(), [0.099_975_586, f32::INFINITY, 3.0]);
        assert_eq!(before.to_device(&REFERENCE).unwrap().to_vec::<f64>().unwrap(), [-2.0, 65504.0]);

        let noise = Tensor::random(&[300_001], 5, DType::F32, device).unwrap();
        let moments = [noise.mean(0), noise.mul(&noise).unwrap().mean(0)]
            .map(|it| it.unwrap().to_vec::<f32>().unwrap()[0]);
        assert!(moments[0].abs() < 0.01 && (moments[1] - 1.0).abs() < 0.01, "{moments:?}");
        // More workgroups than one launch of a portable GPU takes.
        let ones = Tensor::ones(&[9_000_001], DType::F32, device).unwrap();
        assert_eq!(ones.sum(0).unwrap().to_vec::<f32>().unwrap(), [9_000_001.0]);
        assert!(device.is_available() && device.peak_bytes() >= Some(36_000_004));
    }
}

#[test]
fn threads_share_a_device_however_it_was_opened() {
    struct Unpark(std::thread::Thread);
    impl std::task::Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let open = |id| {
        let (mut future, waker) =
            (std::pin::pin!(Device::open_async(id)), Arc::new(Unpark(std::thread::current())).into());
        loop {
            match future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
                std::task::Poll::Ready(device) => return device,
                std::task::Poll::Pending => std::thread::park(),
            }
        }
    };
    assert_eq!(open("cuda:99").unwrap_err().kind(), ErrorKind::Device);
    for device in DEVICES.iter() {
        let ones = &Tensor::ones(&[40, 40], DType::F32, device).unwrap();
        std::thread::scope(|scope| {
            for value in [1.0, 2.0, 3.0, 4.0] {
                scope.spawn(move || {
                    let own = Tensor::full(&[40], value, DType::F32, &open(device.id()).unwrap()).unwrap();
                    assert_eq!(ones.matmul(&own).unwrap().to_vec::<f64>().unwrap(), [40.0 * value; 40]);
                });
            }
        });
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, expected: &str, actual: &str) {
    let error = result.unwrap_err();
    assert_eq!(
        (error.kind(), error.expected(), error.actual()),
        (kind, Some(expected), Some(actual)),
        "{error}"
    );
}

#[test]
fn mistakes_are_typed_and_carry_both_values() {
    use ErrorKind::{Dimension, Shape};
    for device in DEVICES.iter() {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, device);
        let (x, image) = (zeros(&[2, 3]).unwrap(), zeros(&[1, 2, 3, 3]).unwrap());
        assert_refused(x.add(&zeros(&[2]).unwrap()), Shape, "[2, 3]", "[2]");
        assert_refused(x.matmul(&x), Shape, "3 rows on the right", "2");
        assert_refused(x.reshape(&[7]), Shape, "6 values", "7");
        assert_refused(x.narrow(1, 2, 2), Shape, "a range within 0..3", "2..4");
        assert_refused(device.upload(&[1.0], &[2]), Shape, "2 values", "1");
        assert_refused(zeros(&[1 << 16, 1 << 16]), Shape, "at most 2147483647 values", "4294967296");
        assert_refused(x.sum(2), Dimension, "a dimension below 2", "2");
        assert_refused(zeros(&[1; 9]), Dimension, "at most 8 dimensions", "9");
        assert_refused(zeros(&[]).unwrap().matmul(&x), Dimension, "1 or more dimensions", "0");
        assert_refused(x.mul(&x.cast(DType::F16).unwrap()), ErrorKind::DType, "f32", "f16");
        assert_refused(x.add(&x.to_device(&REFERENCE).unwrap()), ErrorKind::Device, device.id(), "plain:0");
        if device.id() != "cpu" {
            assert_refused(x.cast(DType::F64), ErrorKind::DType, "f32, f16 or bf16", "f64");
        }
        let (huge, far) = (usize::MAX, [usize::MAX; 2]);
        let convolved = [Conv2d::new().padding(far), Conv2d::new().dilation(far), Conv2d::new().groups(huge)]
            .map(|options| image.conv2d(&image, None, &options));
        let others = [
            zeros(&[huge, huge, 0]),
            x.reshape(&[huge, huge, huge]),
            x.narrow(0, huge, huge),
            x.broadcast(&[huge, 2, 3]),
        ];
        convolved.into_iter().chain(others).for_each(|result| assert_eq!(result.unwrap_err().kind(), Shape));
        assert_eq!(image.conv2d(&image, None, &Conv2d::new().stride(far)).unwrap().shape(), [1; 4]);
    }
}

#[test]
fn files_come_back_the_same_and_a_failure_harms_none() {
    let (folder, cpu) = (tempfile::tempdir().unwrap(), Device::open("cpu").unwrap());
    let (path, x) =
        (folder.path().join("x.safetensors"), Tensor::random(&[3, 5], 0, DType::F64, &cpu).unwrap());
    let tensors = [
        ("wide", x.transpose(0, 1).unwrap()),
        ("brain", x.cast(DType::BF16).unwrap()),
        ("empty", x.narrow(0, 0, 0).unwrap()),
    ];
    surefoot::save_safetensors(&path, tensors.iter().map(|(name, tensor)| (name, tensor))).unwrap();
    assert_eq!(
        surefoot::save_safetensors(&path, [("a", &x), ("a", &x)]).unwrap_err().kind(),
        ErrorKind::Serialization
    );
    assert_eq!(surefoot::save_safetensors(folder.path(), [("a", &x)]).unwrap_err().kind(), ErrorKind::Io);
    let loaded = surefoot::load_safetensors(&path, &cpu).unwrap();
    for (name, tensor) in &tensors {
        assert_eq!(loaded[*name].dtype(), tensor.dtype());
        assert_close(name, &loaded[*name], tensor, 0.0);
    }
    let whole = std::fs::read(&path).unwrap();
    for len in 0..whole.len() {
        std::fs::write(&path, &whole[..len]).unwrap();
        assert_eq!(surefoot::load_safetensors(&path, &cpu).unwrap_err().kind(), ErrorKind::Serialization);
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
}
