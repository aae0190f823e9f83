//! config.json, as transformers 4 and 5 write it: the readers from which a family's is built.

mod decoder;
mod object;
mod rope;

pub(crate) use self::decoder::LAYER_TYPES;
pub(crate) use self::object::Config;
