//! Images for a model to see.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::calls::call;

#[pyclass(frozen, module = "surefoot._native")]
pub struct Image(pub surefoot::Image);

#[pymethods]
impl Image {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call(py, || surefoot::Image::open(&path).map(Self))
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        call(py, || surefoot::Image::from_bytes(bytes).map(Self))
    }

    #[staticmethod]
    fn from_data_url(py: Python<'_>, url: &str) -> PyResult<Self> {
        call(py, || surefoot::Image::from_data_url(url).map(Self))
    }

    #[staticmethod]
    fn from_rgb(py: Python<'_>, width: usize, height: usize, pixels: &[u8]) -> PyResult<Self> {
        call(py, || surefoot::Image::from_rgb(width, height, pixels).map(Self))
    }
}
