//! BERT, and the models that are made from it, such as MiniLM, E5 and BGE.

use super::EncoderFamily;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "bert",
    vocabulary: 30_522,
    positions_follow_padding: false,
    prefix: "bert.",
    classifier: ["pooler.dense", "classifier"],
};
