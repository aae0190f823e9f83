//! GGML's numbers for the types of tensors.

use surefoot_core::Format;

/// The format with that number, or else a name to refuse it by.
pub(super) fn format(code: u32) -> Result<Format, String> {
    Format::ALL.into_iter().find(|&format| format.ggml_type() == code).ok_or_else(|| {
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
