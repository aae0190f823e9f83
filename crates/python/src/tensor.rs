//! Tensors.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use surefoot::{DType, Error, ErrorKind, Operand, Result};

use crate::calls::call;
use crate::devices::Device;

const TYPES: [(&str, DType); 4] =
    [("float32", DType::F32), ("float16", DType::F16), ("bfloat16", DType::BF16), ("float64", DType::F64)];

fn dtype(name: &str) -> Result<DType> {
    TYPES.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(|| {
        let (expected, fix) =
            ("float32, float16, bfloat16 or float64", "Convert it, as with astype(\"float32\").");
        Error::mismatch(ErrorKind::DType, "cannot make a tensor of that type", expected, name, fix)
    })
}

#[pyclass(frozen, module = "surefoot._native")]
pub struct Tensor(pub surefoot::Tensor);

#[derive(FromPyObject)]
enum Other<'py> {
    Tensor(Bound<'py, Tensor>),
    Number(f64),
}

impl Tensor {
    fn map(
        &self,
        py: Python<'_>,
        op: impl FnOnce(&surefoot::Tensor) -> Result<surefoot::Tensor> + Send,
    ) -> PyResult<Self> {
        call(py, || op(&self.0).map(Self))
    }
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(
        py: Python<'_>,
        bytes: &[u8],
        shape: Vec<usize>,
        type_name: &str,
        device: &Device,
    ) -> PyResult<Self> {
        call(py, || surefoot::Tensor::from_bytes(bytes, &shape, dtype(type_name)?, &device.0).map(Self))
    }

    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    fn dtype(&self) -> Option<&'static str> {
        TYPES.iter().find(|it| it.1 == self.0.dtype()).map(|it| it.0)
    }

    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        Ok(PyByteArray::new(py, &call(py, || self.0.to_bytes())?))
    }

    fn to_device(&self, py: Python<'_>, device: &Device) -> PyResult<Self> {
        self.map(py, |own| own.to_device(&device.0))
    }

    fn cast(&self, py: Python<'_>, type_name: &str) -> PyResult<Self> {
        self.map(py, |own| own.cast(dtype(type_name)?))
    }

    fn reshape(&self, py: Python<'_>, shape: Vec<usize>) -> PyResult<Self> {
        self.map(py, |own| own.reshape(&shape))
    }

    fn transpose(&self, py: Python<'_>, first: usize, second: usize) -> PyResult<Self> {
        self.map(py, |own| own.transpose(first, second))
    }

    fn narrow(&self, py: Python<'_>, axis: usize, start: usize, len: usize) -> PyResult<Self> {
        self.map(py, |own| own.narrow(axis, start, len))
    }

    fn softmax(&self, py: Python<'_>, axis: usize) -> PyResult<Self> {
        self.map(py, |own| own.softmax(axis))
    }

    fn sum(&self, py: Python<'_>, axis: usize) -> PyResult<Self> {
        self.map(py, |own| own.sum(axis))
    }

    fn matmul(&self, py: Python<'_>, other: &Self) -> PyResult<Self> {
        self.map(py, |own| own.matmul(&other.0))
    }

    /// `sign` is one of `+`, `-`, `*` and `/`.
    fn combine(&self, py: Python<'_>, sign: char, other: Other<'_>) -> PyResult<Self> {
        let other: Operand<'_> = match &other {
            Other::Tensor(tensor) => (&tensor.get().0).into(),
            Other::Number(number) => (*number).into(),
        };
        self.map(py, |own| match sign {
            '+' => own.add(other),
            '-' => own.sub(other),
            '*' => own.mul(other),
            _ => own.div(other),
        })
    }
}
