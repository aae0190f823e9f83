//! The settings whose names are not the same in every front, for [`setting`](surefoot_core::setting).

use surefoot_core::Spelling;

/// The most tokens of an input to embed or to rank.
pub fn max_tokens() -> &'static str {
    match Spelling::current() {
        Spelling::Rust => "max_tokens",
        Spelling::JavaScript => "context",
        _ => "max_length",
    }
}

/// The most replies that are computed together.
pub fn batch_size() -> &'static str {
    if Spelling::current() == Spelling::Rust { "batch_size" } else { "batch" }
}

/// The tokens that the cache holds.
pub fn cache_tokens() -> &'static str {
    if Spelling::current() == Spelling::Rust { "cache_tokens" } else { "cache" }
}
