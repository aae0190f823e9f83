//! CSV and JSON, as whole rows and as a column of texts. The first byte picks the name and the options.

#![no_main]

use surefoot_core::ErrorKind;
use surefoot_tables::{Table, TableOptions, members, read_records};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, content @ ..] = bytes else { return };
    let suffix = [".csv", ".json", ".txt", ".tsv"][usize::from(choice & 3)];
    let file = tempfile::Builder::new().suffix(suffix).tempfile().unwrap();
    std::fs::write(&file, content).unwrap();

    if let Err(error) = read_records(file.path(), &["text", "prompt"], &mut |_, _| Ok(())) {
        assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    }
    let options = TableOptions {
        column: [None, None, Some("text"), Some("2")][usize::from(choice >> 2 & 3)],
        no_header: choice & 16 != 0,
        is_positional: choice & 32 != 0,
        ..TableOptions::default()
    };
    // What has been checked can be read, and each record is an object on one line.
    let Ok(table) = Table::open(Some(file.path()), &options) else { return };
    let read = table.each_batch(true, |rows| {
        for row in rows {
            assert!(row.record.starts_with('{') && row.record.ends_with('}') && !row.record.contains('\n'));
            if let Ok(serde_json::Value::Object(record)) = serde_json::from_str(&row.record) {
                assert!(record.keys().all(|key| members(&row.record).any(|(name, _)| name == *key)));
            }
        }
        Ok(())
    });
    read.unwrap();
});
