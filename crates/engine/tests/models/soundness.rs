//! What must hold of any file, however it was changed. The fuzz targets share this with the property tests.

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_models::Checkpoint;

/// Either the model is refused as a model, or both ends of every weight can be read.
pub fn assert_sound(opened: Result<Checkpoint>) {
    let read = |checkpoint: Checkpoint| {
        let (graph, weights) = checkpoint.build(checkpoint.spec().context, None)?;
        let mut bytes = vec![];
        for (index, info) in graph.weights().iter().enumerate() {
            for row in [0, info.rows - 1] {
                weights.read(index, row..row + 1, &mut bytes)?;
                assert_eq!(bytes.len(), info.row_bytes());
            }
        }
        checkpoint.export().map(drop)
    };
    if let Err(error) = opened.and_then(read) {
        assert_blames_the_model(&error);
    }
}

/// The error is not an internal one, and is safe to print on a terminal.
pub fn assert_blames_the_model(error: &Error) {
    assert_eq!(error.kind(), ErrorKind::Model, "{error}");
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}
