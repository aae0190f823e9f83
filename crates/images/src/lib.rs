//! Decodes and resizes images as people save them. Internal to Surefoot: use the surefoot crate.
//!
//! An [`Image`] is a file of which only the header has been read, and [`Image::decode`] gives its [`Pixels`].

#![forbid(unsafe_code)]

mod encoded;
mod file;
mod format;
mod image;
mod limits;
mod pixels;

pub use crate::image::Image;
pub use crate::pixels::{Filter, Pixels};
