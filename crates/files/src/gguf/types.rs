//! GGML's numbers for the types of tensors.

use surefoot_core::Format;

/// The format with that number, or else a name to refuse it by.
pub(super) fn format(code: u32) -> Result<Format, String> {
    Format::ALL.into_iter().find(|&format| format.is_in_gguf() && format.ggml_type() == code).ok_or_else(
        || {
            let name = match code {
                9 => "q8_1",
                15 => "q8_k",
                24 => "i8",
                25 => "i16",
                26 => "i32",
                27 => "i64",
                28 => "f64",
                34 => "tq1_0",
                35 => "tq2_0",
                41 => "q1_0",
                43 => "f8_e4m3",
                // A browser lacks these.
                16 => "iq2_xxs",
                17 => "iq2_xs",
                18 => "iq3_xxs",
                19 => "iq1_s",
                21 => "iq3_s",
                22 => "iq2_s",
                29 => "iq1_m",
                39 => "mxfp4",
                40 => "nvfp4",
                42 => "q2_0",
                _ => return format!("GGML type {code}"),
            };
            name.to_owned()
        },
    )
}
