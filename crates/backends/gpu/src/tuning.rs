//! Environment variables that override a back end's sizes, such as `slices=16,grid=100`.

use std::ops::RangeInclusive;

use surefoot_core::{Error, ErrorKind, Result};

/// A size's name, the values that the kernels are right for, and the size itself.
pub type Size<'a> = (&'static str, RangeInclusive<usize>, &'a mut usize);

/// The error for a value of `variable`.
pub fn refusal(variable: &str, why: String, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Usage, format!("cannot use {variable}"), why, fix)
}

/// The items of a list with commas.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Sets each size that `list`, the value of `variable`, names.
pub fn apply<'a>(
    variable: &str,
    list: &str,
    numbers: &mut [Size<'a>],
    powers_of_two: &mut [Size<'a>],
) -> Result<()> {
    let names = Vec::from_iter(numbers.iter().chain(&*powers_of_two).map(|size| size.0));
    for item in items(list) {
        let (name, text) = item.split_once('=').unwrap_or((item, ""));
        let mut sizes =
            numbers.iter_mut().map(|it| (false, it)).chain(powers_of_two.iter_mut().map(|it| (true, it)));
        let Some((is_power, (_, range, size))) = sizes.find(|(_, size)| size.0 == name) else {
            let fix = format!("Use some of {}.", names.join(", "));
            return Err(refusal(variable, format!("{name:?} is not a setting"), fix));
        };
        let suits = |value: &usize| range.contains(value) && (!is_power || value.is_power_of_two());
        **size = text.parse().ok().filter(suits).ok_or_else(|| {
            let kind = if is_power { "a power of two" } else { "a whole number" };
            let fix = format!("Give {kind} from {} to {}.", range.start(), range.end());
            refusal(variable, format!("{name} cannot be {text:?}"), fix)
        })?;
    }
    Ok(())
}
