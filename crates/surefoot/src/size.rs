//! Sizes as people write them.

/// Reads a number of bytes with its unit, such as `20GB` or `1.5GiB`. Only 0 needs none.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let (prefix, base) = match unit.strip_suffix("ib") {
        Some(prefix) => (prefix, 1024_f64),
        None => (unit.strip_suffix('b').unwrap_or(&unit), 1000.0),
    };
    let power = ["", "k", "m", "g", "t"].into_iter().zip(0..).find(|&(name, _)| name == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some((_, power))) if number == 0.0 || number > 0.0 && !unit.is_empty() => {
            Ok((number * base.powi(power)) as u64)
        }
        _ => Err("give a size with its unit, such as 500MB, 20GB or 8GiB".into()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_size_needs_a_unit() {
        let sizes =
            [("0", 0), ("7B", 7), ("150MB", 150_000_000), ("1.5 GiB", 3 << 29), ("20g", 20_000_000_000)];
        for (text, bytes) in sizes {
            assert_eq!(super::size(text), Ok(bytes), "{text}");
        }
        for text in ["", "20", "GB", "-1GB", "1XB", "1e3MB", "inf", "1,5GB"] {
            assert!(super::size(text).is_err(), "{text}");
        }
    }
}
