//! Runs transformer models on the best device in the machine, and never falls back silently.
