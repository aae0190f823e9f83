//! `embed` and `rerank`, and the files that they read and write.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{Finish, Outcome, surefoot};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../surefoot/tests/library/fixtures/embedding").join(name)
}

/// What sentence-transformers gives.
fn expected() -> Value {
    serde_json::from_slice(&fs::read(fixture("expected.json")).unwrap()).unwrap()
}

fn texts(expected: &Value) -> Vec<&str> {
    expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

pub fn embed(arguments: &[&str]) -> Command {
    surefoot("embed", fixture("bert_mean"), arguments)
}

/// Runs `embed` in `folder`, on a file of that name and content.
fn embed_file(folder: &Path, name: &str, content: &[u8], arguments: &[&str]) -> Outcome {
    fs::write(folder.join(name), content).unwrap();
    embed(arguments).args(["--input", name]).current_dir(folder).finish()
}

fn flat(vectors: &Value) -> Vec<f32> {
    serde_json::from_value::<Vec<Vec<f32>>>(vectors.clone()).unwrap().concat()
}

#[track_caller]
fn assert_near(got: &[f32], wanted: &[f32]) {
    assert!(
        got.len() == wanted.len() && got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 2e-3),
        "{got:?}"
    );
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn arguments_give_the_vectors_of_sentence_transformers_and_cuts_are_reported() {
    let expected = expected();
    let outcome = embed(&["--json"]).args(texts(&expected)).finish();
    assert!(outcome.err.contains("1 of 7 texts were truncated to 40 tokens"), "{outcome:?}");
    let document = outcome.json();
    assert_near(&flat(&document["embeddings"]), &flat(&expected["bert_mean"]["vectors"]));
    assert_eq!((&document["truncated"], &document["device"]["id"]), (&json!(1), &json!("cpu")));
    embed(&["--json", "--no-truncate"]).args(texts(&expected)).finish().fails(4, &["text 5", "limit is 40"]);

    let mut prompted = surefoot("embed", fixture("qwen3_last"), &["--json", "--prompt-name", "query"]);
    let document = prompted.args(texts(&expected)).finish().json();
    assert_near(&flat(&document["embeddings"]), &flat(&expected["qwen3_last"]["queries"]));
    embed(&["a", "--prompt-name", "query"]).finish().fails(2, &["names no prompts", "--prompt"]);
}

#[test]
fn tables_as_people_save_them_read_the_same() {
    let rows = json!([
        { "id": "007", "text": "café, “un”" }, { "id": "2", "text": "" }, { "id": "3", "text": "two\nlines; \"q\"" }
    ]);
    let clean = "id,text\n007,\"café, “un”\"\n2,\n3,\"two\nlines; \"\"q\"\"\"\n";
    let semicolons = "id;text\n007;café, “un”\n2;\n3;\"two\nlines; \"\"q\"\"\"";
    let tabs = "id\ttext\r\n007\tcafé, “un”\r\n2\t\r\n3\t\"two\r\nlines; \"\"q\"\"\"\r\n";
    let lines: String = rows.as_array().unwrap().iter().map(|row| format!("{row}\r\n\n")).collect();
    let files: [(&str, Vec<u8>, &str); 14] = [
        ("a.csv", clean.into(), "rows: 3"),
        ("a.CSV", format!("\u{feff}{}", clean.replace('\n', "\r")).into(), ""),
        ("a.csv", format!("sep=;\n{semicolons}").into(), ""),
        ("a.tsv", tabs.into(), ""),
        ("a.txt", utf16(&format!("\u{feff}{tabs}"), u16::to_le_bytes), ""),
        ("a.csv", utf16(clean, u16::to_be_bytes), "guessed to be UTF-16BE"),
        ("a.csv", encoding_rs::WINDOWS_1252.encode(semicolons).0.into(), "guessed to be windows-1252"),
        ("a.csv", clean.replace("id,text", " id , text ").into(), ""),
        ("a.csv", format!("Reviews, by date\n\n{clean}").into(), "header on line 3"),
        ("a.csv", format!("Text;\n;\n{semicolons}").into(), "header on line 3"),
        ("a.csv", format!("Text\n{clean}").into(), "header on line 2"),
        ("a.csv", format!("{}\n,\n", clean.replace("2,\n", "\n2,\n , \n")).into(), "left out: 4"),
        ("a.jsonl", format!("\u{feff}{lines}").into(), ""),
        ("no extension", lines.into(), "empty in 1 of 3 rows"),
    ];
    let vectors = embed(&["--json", "café, “un”", "", "two\nlines; \"q\""]).finish().json();
    let mut wanted = rows.as_array().unwrap().clone();
    wanted.iter_mut().enumerate().for_each(|(at, row)| row["embedding"] = vectors["embeddings"][at].clone());
    let folder = tempfile::tempdir().unwrap();
    for (name, content, words) in files {
        let outcome = embed_file(folder.path(), name, &content, &["--column", "TEXT"]).succeeds();
        assert!(objects(&outcome.out) == wanted && outcome.err.contains(words), "{content:?}: {outcome:?}");
    }
}

#[test]
fn a_lone_column_keeps_its_empty_cells_its_commas_and_its_quotations() {
    let folder = tempfile::tempdir().unwrap();
    let texts = |outcome: Outcome, column: &str| -> Vec<Value> {
        objects(&outcome.succeeds().out).iter().map(|row| row[column].clone()).collect()
    };
    let (body, wanted) = ("a, b\r\n\r\n\"c\" d, text\r\n\r\n", ["a, b", "", "\"c\" d, text"]);
    assert_eq!(texts(embed(&[]).fed(body.as_bytes()), "text"), wanted);
    let under = |header, arguments| {
        embed_file(folder.path(), "a.csv", format!("{header}\n{body}").as_bytes(), arguments)
    };
    assert_eq!(texts(under("Text", &[]), "Text"), wanted);
    assert_eq!(texts(under("sentence", &["--column", "sentence"]), "sentence"), wanted);
    // Unless it is named, that could as well be a title above two columns.
    under("sentence", &[]).fails(4, &["no column \"text\"", "--column"]);
    assert_eq!(
        texts(embed_file(folder.path(), "a.csv", b"sentence\na, b\nc\n", &[]), "sentence"),
        ["a, b", "c"]
    );
    let unquoted = embed_file(folder.path(), "a.tsv", b"id\ttext\n1\t\"so\n2\tb\n", &[]);
    assert!(unquoted.err.contains("quotes are taken as text"), "{unquoted:?}");
    assert_eq!(texts(unquoted, "text"), ["\"so", "b"]);
}

#[test]
fn bad_input_names_its_line_or_its_columns_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("out.npy"), "old").unwrap();
    let late = format!("{}{}\n", "a\n".repeat(4100), "a ".repeat(50));
    let cases: [(&str, &[u8], &[&str]); 15] = [
        ("a", b"", &["no texts"]),
        ("a", b"caf\xc3\xa9\ncaf\xe9\n", &["line 2 is not valid UTF-8", "--encoding"]),
        ("a", b"PK\x03\x04", &["workbook"]),
        ("a", late.as_bytes(), &["line 4101 of a", "52 tokens"]),
        ("a.csv", b"Title\nid;body\n1;x\n2;y\n", &["no column \"text\"", "\"id\", \"body\""]),
        ("a.csv", b"id,kind,body\n1,text,x\n2,image,y\n", &["\"id\", \"kind\", \"body\""]),
        ("a.csv", b"Text,TEXT\na,b\n", &["2 of its columns", "\"Text\", \"TEXT\""]),
        ("a.csv", b"one, or two\nanother\n", &["--format lines", "--no-header"]),
        ("a.csv", b"id,text\n1,\"a\nb\"\n2,b,c\n", &["line 4 has 3 cells"]),
        ("a.csv", b"text,id\na,1\nb\n", &["line 3 has 1 cells"]),
        ("a.csv", b"id,text\n1,a\n2,\"b\n3,c\n4,\"d\"\n", &["quote that opens on line 3"]),
        ("a.jsonl", b"{\"text\":\"a\"}\n\n{\"text\":\"b\n", &["line 3 is not a JSON object"]),
        ("a.jsonl", b"{\"text\":\"a\"}\n{\"body\":\"b\",\"id\":2}\n", &["line 2", "\"body\", \"id\""]),
        ("a.jsonl", b"{\"id\":1}\n{\"id\":2,\"text\":\"b\"}", &["line 1", "no column \"text\""]),
        ("a.jsonl", b"{\"text\":[\"a\"]}", &["line 1", "not a text"]),
    ];
    for (name, content, words) in cases {
        embed_file(folder.path(), name, content, &["--output", "out.npy", "--no-truncate"]).fails(4, words);
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
    assert_eq!(fs::read(folder.path().join("out.npy")).unwrap(), b"old");
    embed(&["a", "--output", "out.txt"]).finish().fails(2, &[".npy"]);
    embed(&[]).fed(b"{\"text\":\"a\",\"embedding\":1}").fails(2, &["--output-column"]);
}

#[test]
fn rows_keep_their_order_and_their_columns_across_batches() {
    const ROWS: usize = 4200;
    let (folder, expected) = (tempfile::tempdir().unwrap(), expected());
    let (texts, vectors) = (texts(&expected), flat(&expected["bert_mean"]["vectors"]));
    let pick = |row: usize| [1, 5, 5][row % 3];
    let line = |row| format!("{{\"id\": 12345678901234567890123{row}, \"text\": {}", json!(texts[pick(row)]));
    let input: String = (0..ROWS).map(|row| line(row) + "}\n").collect();
    let wanted: Vec<_> = (0..ROWS).flat_map(|row| &vectors[32 * pick(row)..][..32]).copied().collect();

    embed_file(folder.path(), "a.jsonl", input.as_bytes(), &["--output", "a.npy"]).succeeds();
    let npy = fs::read(folder.path().join("a.npy")).unwrap();
    assert!(String::from_utf8_lossy(&npy[..128]).contains("'shape': (4200, 32)"));
    assert_near(
        &npy[128..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect::<Vec<_>>(),
        &wanted,
    );

    embed_file(folder.path(), "a.jsonl", input.as_bytes(), &["--output", "a.jsonl"]).succeeds();
    let written = fs::read_to_string(folder.path().join("a.jsonl")).unwrap();
    assert!(written.lines().enumerate().all(|(row, written)| written.starts_with(&line(row))));
    assert_near(&flat(&objects(&written).iter().map(|row| row["embedding"].clone()).collect()), &wanted);
}

#[test]
fn rerank_gives_the_best_first() {
    let expected = expected();
    let rerank = |arguments| surefoot("rerank", fixture("bert_rerank"), arguments);
    let (query, scores) = (expected["query"].as_str().unwrap(), &expected["bert_rerank"]["scores"]);
    let score = |at: usize| scores[at].as_f64().unwrap();
    let mut order: Vec<usize> = (0..7).collect();
    order.sort_by(|&a, &b| score(b).total_cmp(&score(a)));

    let document = rerank(&["--json"]).arg(query).args(texts(&expected)).finish().json();
    for (place, &at) in order.iter().enumerate() {
        let result = &document["results"][place];
        assert!(
            result["index"] == at && (result["score"].as_f64().unwrap() - score(at)).abs() < 2e-3,
            "{result}"
        );
    }
    let lines: String =
        texts(&expected).iter().map(|text| format!("{}\n", json!({ "body": text }))).collect();
    let best = rerank(&["--top", "2"]).arg(query).fed(lines.as_bytes()).succeeds().out;
    let indices: Vec<usize> =
        best.lines().map(|line| line.split('\t').nth(1).unwrap().parse().unwrap()).collect();
    assert_eq!(indices, order[..2]);
    surefoot("rerank", fixture("bert_mean"), &["a", "b"]).finish().fails(4, &["cross-encoder"]);
}

#[test]
fn where_only_its_place_names_a_row_an_empty_one_keeps_it() {
    let table = b"id,text\n1,a\n,\n3,b\n";
    let outcome = embed(&["--json"]).fed(table);
    assert!(
        outcome.err.contains("header on line 1, rows: 3, blank rows kept in their places: 1"),
        "{outcome:?}"
    );
    let (document, wanted) = (outcome.json(), embed(&["--json", "a", "", "b"]).finish().json());
    assert_eq!((&document["embeddings"], &document["header_line"]), (&wanted["embeddings"], &json!(1)));
    assert_eq!(embed(&["--json", "--no-header"]).fed(table).json()["rows"], 4);
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(embed_file(folder.path(), "a.csv", table, &["--json", "--output", "a.npy"]).json()["rows"], 3);

    let rerank = |arguments| surefoot("rerank", fixture("bert_rerank"), arguments);
    let wanted = rerank(&["--json", "c", "a", "", "b"]).finish().json();
    assert_eq!(rerank(&["--json", "c"]).fed(table).json()["results"], wanted["results"]);
}

#[test]
fn long_and_empty_objects_are_printed_whole() {
    let rows = json!([{ "text": "a", "note": "é\u{9b}".repeat(50_000) }, {}]);
    let mut printed = objects(&embed(&[]).fed(rows.to_string().as_bytes()).succeeds().out);
    printed.iter_mut().for_each(|row| assert!(row.as_object_mut().unwrap().remove("embedding").is_some()));
    assert!(json!(printed) == rows);
}

#[test]
fn the_name_of_a_file_is_not_embedded_in_place_of_its_texts() {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [("docs.csv", "text\na"), ("notes.md", "a"), ("word", "a"), ("photo.png", "\0")] {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let run = |arguments| embed(arguments).current_dir(&folder).finish();
    for arguments in [&["docs.csv"][..], &["notes.md"], &["./word"], &["docs.csv", "--column", "text"]] {
        run(arguments).fails(2, &["name of a file", "--input"]);
    }
    let mut rerank = surefoot("rerank", fixture("bert_rerank"), &["a", "docs.csv"]);
    rerank.current_dir(&folder).finish().fails(2, &["name of a file", "--input"]);
    for arguments in [&["word"][..], &["photo.png"], &["other.csv"], &["docs.csv", "a"]] {
        assert_eq!(objects(&run(arguments).succeeds().out)[0]["text"], arguments[0]);
    }
    assert!(run(&["docs.csv", "notes.md"]).succeeds().err.contains("--input"));
    run(&["a", "--no-header"]).fails(2, &["--no-header is for a file"]);
}

#[cfg(feature = "parquet")]
mod parquet {
    use ::parquet::file::reader::{FileReader, SerializedFileReader};

    use super::*;

    /// The rows without their vectors, and the vectors.
    fn read(path: &Path) -> (Vec<Value>, Vec<f32>) {
        let reader = SerializedFileReader::new(fs::File::open(path).unwrap()).unwrap();
        let mut rows: Vec<_> =
            reader.get_row_iter(None).unwrap().map(|row| row.unwrap().to_json_value()).collect();
        let vectors =
            rows.iter_mut().filter_map(|row| row.as_object_mut().unwrap().remove("embedding")).collect();
        (rows, flat(&vectors))
    }

    /// pyarrow wrote it with Zstandard in three row groups. It has nested columns and a null text.
    #[test]
    fn columns_of_any_type_pass_through() {
        let (folder, input) = (tempfile::tempdir().unwrap(), fs::read(fixture("texts.parquet")).unwrap());
        embed_file(folder.path(), "a.parquet", &input, &["--output", "a.parquet"]).succeeds();
        let (rows, vectors) = read(&folder.path().join("a.parquet"));
        assert_eq!(rows, read(&fixture("texts.parquet")).0);
        assert_near(&vectors, &flat(&expected()["bert_mean"]["vectors"]));

        assert_eq!(objects(&embed(&[]).fed(&input).succeeds().out)[2]["tags"], json!([0, 1]));
        embed(&["--column", "body"]).fed(&input).fails(4, &["\"id\", \"Text\", \"tags\""]);
        embed(&["--column", "id"]).fed(&input).fails(4, &["row 1", "not a text"]);
        embed(&[]).fed(&input[..input.len() - 9]).fails(4, &["damaged"]);
    }

    #[test]
    fn json_columns_get_a_type_that_loses_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let input = "{\"text\":\"a\",\"n\":1,\"x\":1,\"long\":9007199254740993,\"any\":[1],\"id\":123456789012345678901}\n\
            {\"text\":\"\",\"n\":null,\"x\":0.5,\"long\":0.5,\"any\":\"b\",\"late\":true}";
        embed_file(folder.path(), "a.jsonl", input.as_bytes(), &["--output", "a.parquet"]).succeeds();
        let (rows, vectors) = read(&folder.path().join("a.parquet"));
        let wanted = json!([
            { "text": "a", "n": 1, "x": 1.0, "long": "9007199254740993", "any": "[1]", "late": null,
              "id": "123456789012345678901" },
            { "text": "", "n": null, "x": 0.5, "long": "0.5", "any": "b", "late": true, "id": null },
        ]);
        assert_eq!(json!(rows), wanted);
        let all = &expected()["bert_mean"]["vectors"];
        assert_near(&vectors, &flat(&json!([all[5], all[1]])));
    }
}
