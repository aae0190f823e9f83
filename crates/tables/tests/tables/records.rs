use std::path::Path;

use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_tables::read_records;

use crate::{assert_refused, with_file};

const KNOWN: [&str; 4] = ["messages", "prompt", "completion", "text"];

/// The rows, and their places with commas between them.
fn read_path(path: &Path) -> Result<(Value, String)> {
    let (mut rows, mut places) = (vec![], vec![]);
    read_records(path, &KNOWN, &mut |place, row| {
        rows.push(Value::Object(row));
        places.push(place.to_string());
        Ok(())
    })?;
    Ok((rows.into(), places.join(", ")))
}

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<(Value, String)> {
    with_file(name, content, read_path)
}

#[test]
fn every_layout_gives_the_same_rows_and_their_places() {
    let rows = json!([{ "Prompt": "é \"[{", "Completion": "a\nb\\" }, { "Prompt": "2", "Completion": "" }]);
    let lines = format!("{}\n\u{a0}\n{}\n", rows[0], rows[1]);
    let table = "Prompt ;Completion\n\"é \"\"[{\";\"a\nb\\\"\n;\n\"\";\"\"\n2;\n";
    let utf16: Vec<u8> = format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    let files: [(&str, Vec<u8>, &str); 13] = [
        ("a.jsonl", lines.clone().into(), "line 1, line 3"),
        ("a.csv", lines.replace('\n', "\r").into(), "line 1, line 3"),
        ("a.parquet", lines.replace('\n', "\r\n").into(), "line 1, line 3"),
        ("a", utf16, "line 1, line 3"),
        ("a.txt", lines.replace("\"Prompt", "\" Prompt").into(), "line 1, line 3"),
        ("a.json", rows.to_string().into(), "row 1, row 2"),
        ("a", format!("\u{feff}{rows:#}\n").into(), "line 2, line 6"),
        ("a", format!("{:#}\n{:#}", rows[0], rows[1]).into(), "line 1, line 5"),
        ("a.csv", table.into(), "line 2, line 6"),
        ("a", table.replace(';', "\t").replace('\n', "\r\r\n").into(), "line 2, line 6"),
        ("a.txt", format!("[Export]\n\n{table}").into(), "line 4, line 8"),
        ("a.csv", format!("Made by;Ada\n{table}").into(), "line 3, line 7"),
        ("a.csv", encoding_rs::WINDOWS_1252.encode(table).0.into(), "line 2, line 6"),
    ];
    for (name, content, places) in files {
        assert_eq!(read(name, &content), Ok((rows.clone(), places.into())), "{}", content.escape_ascii());
    }
    for empty in ["", "\n \n", "[]", "[\n]\n"] {
        assert_eq!(read("a", empty).unwrap().0, json!([]));
    }
}

#[test]
fn bad_bytes_are_told_from_another_encoding_and_from_a_replacement_character() {
    let utf16 = |units: &[u16]| -> Vec<u8> {
        "\u{feff}text\na\n".encode_utf16().chain(units.iter().copied()).flat_map(u16::to_le_bytes).collect()
    };
    let last = |content: &[u8]| {
        read("a.csv", content).unwrap().0.as_array().unwrap().last().unwrap()["text"].clone()
    };
    assert_eq!(last(&utf16(&[0xfffd])), "\u{fffd}");
    assert_refused(read("a.csv", utf16(&[0xd83e, 0x61])), &["line 3 is not valid UTF-16LE"]);
    assert_eq!(last(b"text\nna\xefve \xa35"), "naïve £5");
    assert_eq!(last(b"text\ncaf\xe9"), "café");
    assert_refused(read("a.csv", b"text\ncaf\xc3\xa9\ncaf\xe9\n"), &["line 3 is not valid UTF-8"]);
    // The reader's first piece ends within the file's only letter that is not ASCII.
    let cut = "a".repeat(65_530) + "é";
    assert_eq!(last(format!("text\n{cut}").as_bytes()), cut);
}

#[test]
fn a_fault_names_the_file_and_the_place_and_no_flag() {
    let deep = format!("{{\"text\":{}", "[".repeat(200_000));
    let cases: [(&str, &str, &[&str]); 12] = [
        (
            "a.jsonl",
            "{\"text\":\"a\"}\n{\"text\":\"b\n{}",
            &["a.jsonl", "line 2", "not valid JSON at its end"],
        ),
        ("a.jsonl", "{\"text\":\"a\"\n{\"text\":\"b\"}\n", &["line 1", "on line 2"]),
        ("a.jsonl", "{}\nnull", &["line 2 is not a JSON object"]),
        ("a.jsonl", "[{}]\n[{}]", &["line 1", "more follows, on line 2"]),
        ("a", "{'text': 'a'}", &["line 1", "not valid JSON"]),
        ("a", &deep, &["line 1", "nested too deeply"]),
        ("a.json", "[{},3]", &["row 2 is not a JSON object"]),
        ("a.json", "[{}\n{}]", &["comma is missing", "line 2"]),
        ("a.json", "[{},", &["not closed"]),
        ("a.csv", "question,answer\na,b\n", &["\"question\", \"answer\" on line 1", "\"prompt\""]),
        ("a.csv", "prompt,prompt\na,b\n", &["2 of its columns"]),
        ("a.tsv", "prompt\tcompletion\na\t\"b\nc\t5\"\n", &["quotes", "lines 2 to 3"]),
    ];
    for (name, content, words) in cases {
        assert!(!read(name, content).unwrap_err().to_string().contains("--"), "{content}");
        assert_refused(read(name, content), words);
    }
}

#[test]
fn the_callers_error_comes_back_as_it_was() {
    let stop = Error::new(ErrorKind::Cancelled, "a", "b", "C.");
    for content in ["{}", "text\na"] {
        let outcome =
            with_file("a", content, |path| read_records(path, &KNOWN, &mut |_, _| Err(stop.clone())));
        assert_eq!(outcome, Err(stop.clone()));
    }
}

#[test]
fn a_row_may_be_as_long_as_the_file_and_the_file_has_a_limit() {
    let row = json!({ "text": "a".repeat(17_000_000) });
    assert!(read("a.jsonl", row.to_string()).unwrap().0[0] == row);
    with_file("a.jsonl", "", |path| {
        std::fs::File::options().write(true).open(path).unwrap().set_len((1 << 30) + 1).unwrap();
        assert_refused(read_path(path), &["larger than the limit"]);
    });
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_what_pyarrow_reads_back() {
    let wanted: Value =
        serde_json::from_slice(&std::fs::read(crate::fixture("messages.json")).unwrap()).unwrap();
    assert_eq!(
        read_path(&crate::fixture("messages.parquet")),
        Ok((wanted, "row 1, row 2, row 3, row 4".into()))
    );
}

#[cfg(feature = "parquet")]
#[test]
fn a_deep_schema_is_refused_and_overflows_no_stack() {
    // Thrift's compact form: a version, groups with one child each, a number, and no rows.
    for (groups, opening, words) in [
        (199_999, &[0x15, 2, 0x19, 0xfc, 0xc0, 0x9a, 0x0c][..], "nested deeper"),
        (2_000_000, &[0x15, 2, 0x19, 0xfc, 0x81, 0x89, 0x7a], "more columns"),
        (2_000_000, &[0x29, 0xfc, 0x81, 0x89, 0x7a], "more columns"),
    ] {
        let groups = [0x35, 0, 0x18, 0, 0x15, 2, 0].repeat(groups);
        let footer = [opening, &groups, &[0x15, 2, 0x25, 0, 0x18, 0, 0, 0x16, 0, 0x19, 0x0c, 0]].concat();
        let file = [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat();
        assert_refused(read("a.parquet", file), &[words]);
    }
}
