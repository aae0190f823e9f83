//! RoBERTa and XLM-RoBERTa: BERT with positions that start later, and another head.

use super::EncoderFamily;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "roberta",
    vocabulary: 50_265,
    positions_follow_padding: true,
    prefix: "roberta.",
    classifier: ["classifier.dense", "classifier.out_proj"],
};

pub const XLM: EncoderFamily = EncoderFamily { name: "xlm-roberta", vocabulary: 30_522, ..FAMILY };
