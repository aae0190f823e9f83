//! Model files, tokenizers and templates. Internal to Surefoot: use the surefoot crate.
