//! GGML's numbers for the types of tensors.

use surefoot_core::Format;

/// The number that GGUF files give a format.
pub fn type_code(format: Format) -> u32 {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q4_1 => 3,
        Format::Q5_0 => 6,
        Format::Q5_1 => 7,
        Format::Q8_0 => 8,
        Format::Q2_K => 10,
        Format::Q3_K => 11,
        Format::Q4_K => 12,
        Format::Q5_K => 13,
        Format::Q6_K => 14,
        Format::IQ4_NL => 20,
        Format::IQ4_XS => 23,
        Format::BF16 => 30,
        _ => unreachable!("reading any GGUF file asks for the code of every format"),
    }
}

/// The format with that number, or else a name to refuse it by.
pub(super) fn format(code: u32) -> Result<Format, String> {
    Format::ALL.into_iter().find(|&format| type_code(format) == code).ok_or_else(|| {
        let name = match code {
            9 => "q8_1",
            15 => "q8_k",
            16 => "iq2_xxs",
            17 => "iq2_xs",
            18 => "iq3_xxs",
            19 => "iq1_s",
            21 => "iq3_s",
            22 => "iq2_s",
            24 => "i8",
            25 => "i16",
            26 => "i32",
            27 => "i64",
            28 => "f64",
            29 => "iq1_m",
            34 => "tq1_0",
            35 => "tq2_0",
            39 => "mxfp4",
            40 => "nvfp4",
            41 => "q1_0",
            _ => return format!("GGML type {code}"),
        };
        name.to_owned()
    })
}
