use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use surefoot_core::Result;
use surefoot_tables::{Format, Quotes, Row, Table, TableOptions};

use crate::{assert_refused, fixture, with_file};

fn positional() -> TableOptions<'static> {
    TableOptions { is_positional: true, ..TableOptions::default() }
}

fn rows(name: &str, content: &str, options: TableOptions) -> Result<Vec<Row>> {
    with_file(name, content, |path| {
        let mut all = vec![];
        Table::open(Some(path), &options)?.each_batch(true, |rows| {
            all.extend(rows);
            Ok(())
        })?;
        Ok(all)
    })
}

fn texts(name: &str, content: &str, options: TableOptions) -> Result<Vec<String>> {
    Ok(rows(name, content, options)?.into_iter().map(|row| row.text).collect())
}

#[test]
fn each_text_has_the_index_that_pandas_gives_it() {
    let tables: Vec<(String, Vec<String>)> =
        serde_json::from_slice(&std::fs::read(fixture("pandas.json")).unwrap()).unwrap();
    assert!(!tables.is_empty());
    for (table, wanted) in tables {
        assert_eq!(texts("a.csv", &table, positional()), Ok(wanted), "{table:?}");
    }
}

#[test]
fn a_row_of_empty_cells_is_left_out_at_the_end_or_where_columns_name_the_rows() {
    let table = "id,text\n1,a\n,\n3,b\n,\n,\n";
    assert_eq!(texts("a.csv", table, positional()).unwrap(), ["a", "", "b"]);
    assert_eq!(texts("a.csv", table, TableOptions::default()).unwrap(), ["a", "b"]);
    let said = with_file("a.csv", table, |path| Table::open(Some(path), &positional()).unwrap().describe());
    let ending = "header on line 1, rows: 3, blank rows kept in their places: 1, blank rows left out: 2";
    assert!(said.ends_with(ending), "{said}");
}

#[test]
fn a_space_after_the_delimiter_is_text_unless_the_header_has_one_too() {
    let rows = "1, one\n2,  two\n3, \" three\"\n";
    let read = |header| texts("a.csv", &format!("{header}\n{rows}"), positional()).unwrap();
    assert_eq!(read("id, text"), ["one", "two", " three"]);
    assert_eq!(read("id,text"), [" one", "  two", " three"]);
}

#[test]
fn two_stray_quotes_swallow_no_rows() {
    for table in [
        "id\ttext\n1\t\"Great phone\n2\tok\n3\tscreen is 5\"\n4\tfine\n",
        "id,text\n17,\"Great phone\n5,ok\n\n9,screen is 5\"\n4,fine\n",
        "text;stars\n\"Great phone;5\nok;3\nscreen is 5\";4\nfine;4\n",
        "who,text\nAda,\"Great phone\nBo,ok\nCy,screen is 5\"\nDi,fine\n",
    ] {
        let read = |quotes| texts("a", table, TableOptions { quotes, ..positional() });
        assert_refused(read(None), &["quotes make one row of lines 2 to", "--quotes"]);
        assert_eq!(read(Some(Quotes::Text)).unwrap(), ["\"Great phone", "ok", "screen is 5\"", "fine"]);
        assert_eq!(read(Some(Quotes::Enclose)).unwrap().len(), 2);
    }
    assert_refused(texts("a.csv", "id,text\n1,\"a\n2,b, c\n3,5\"\n", positional()), &["lines 2 to 4"]);
}

#[test]
fn a_cell_that_says_text_is_not_taken_for_the_header() {
    let kinds = "name,kind\nAda,image\nBo,text\nCy,audio\nDi,video\n";
    assert_refused(texts("a.csv", kinds, positional()), &["\"name\", \"kind\" on line 1"]);
    let words = "word\nimage\ntext\naudio\n";
    assert_refused(texts("a.csv", words, positional()), &["may be line 1", "line 3"]);
    let named = TableOptions { column: Some("word"), ..positional() };
    assert_eq!(texts("a.csv", words, named).unwrap(), ["image", "text", "audio"]);
    for titled in ["Words\n\ntext\na\n", "All words\n\"\"\nBy Ada\ntext\na\n", "From,Ada\nid,text\n1,a\n"] {
        assert_eq!(texts("a.csv", titled, positional()).unwrap(), ["a"]);
    }
}

#[test]
fn a_name_that_tells_nothing_is_a_table_only_with_a_text_column() {
    for table in ["id,text\n1,a\n2,b\n", "Text\na\nb", "Notes\n\ntext|id\na|1\nb|2", "id, text\n1,a\n2,b"] {
        assert_eq!(texts("a.txt", table, positional()).unwrap(), ["a", "b"]);
        for options in [
            TableOptions { no_header: true, ..positional() },
            TableOptions { format: Some(Format::Lines), ..positional() },
        ] {
            assert_eq!(texts("a.txt", table, options).unwrap().join("\n"), table.trim_end());
        }
    }
    for prose in [
        "text",
        "id,body\n1,a",
        "Send image, text, or audio\nThanks",
        "One\nSound, text\nUp, down",
        "image\ntext\naudio",
        "[\"a\"] is a list\n{} is a set",
    ] {
        assert_eq!(texts("a.txt", prose, positional()).unwrap().join("\n"), prose);
    }
    assert_refused(texts("a.txt", "id,text\n1,a,b\n", positional()), &["line 2 has 3 cells"]);
    assert_refused(texts("a.txt", "{\"text\": NaN}\n", positional()), &["line 1", "--format lines"]);
}

#[test]
fn with_no_header_the_first_row_is_data() {
    let headerless = |column| TableOptions { no_header: true, column, ..positional() };
    assert_eq!(texts("a.csv", "text\n\"a\nb\"\nc, d\n", headerless(None)).unwrap(), ["text", "a\nb", "c, d"]);
    assert_eq!(texts("a.csv", "a, b\nc\nd\n", headerless(None)).unwrap(), ["a, b", "c", "d"]);
    assert_eq!(texts("a", "sep=;\n1;a\n;\n3;b\n", headerless(Some("2"))).unwrap(), ["a", "", "b"]);
    assert_eq!(rows("a", "1,a", headerless(Some("2"))).unwrap()[0].record, r#"{"column 1":"1","text":"a"}"#);
    for column in [None, Some("0"), Some("3"), Some("text")] {
        assert_refused(texts("a.csv", "1,a\n2,b\n", headerless(column)), &["from 1 to 2", "--column"]);
    }
    assert_refused(texts("a.csv", "1,a\n2,b\n", positional()), &["--no-header"]);
    assert_refused(texts("a.csv", "A lone text\n", positional()), &["header on line 1", "--no-header"]);
    assert_refused(texts("a", "{\"text\":\"a\"}", headerless(None)), &["JSON", "Leave out --no-header"]);
}

#[test]
fn json_rows_keep_their_places_and_their_spelling() {
    let array = "[\n {\n  \"n\": 1.50,\n  \"text\": \" a \"\n },\n null, {}, {\"text\": null}, \"b\"\n]";
    let read = rows("a", array, positional()).unwrap();
    let read: Vec<_> = read.iter().map(|row| (row.text.as_str(), row.record.as_str())).collect();
    let (first, last) = (r#"{"n": 1.50,"text": " a "}"#, r#"{"text":"b"}"#);
    assert_eq!(read, [(" a ", first), ("", "{}"), ("", "{}"), ("", r#"{"text": null}"#), ("b", last)]);
    assert_eq!(texts("a", "[\"a\", \"b\"]", positional()).unwrap(), ["a", "b"]);
    assert_eq!(texts("a", "{}\n\n{\"body\":\"a\"}", positional()).unwrap(), ["", "a"]);
    let nested = r#"{ "a" : [{"text": "}"}] , "b":1,"t\u0065xt":1.50}"#;
    assert_eq!(texts("a", nested, positional()).unwrap(), ["1.50"]);
    assert_refused(texts("a", r#"{"text":"\ud83e"}"#, positional()), &["line 1", "surrogate"]);
    assert_refused(texts("a", r#"{"text":"a","text":"b"}"#, positional()), &["2 of its columns"]);
    // The first row lacks its text, so its one key is not the column of texts.
    let sparse = "{\"id\":\"a\"}\n{\"id\":\"b\",\"text\":\"c\"}";
    assert_refused(texts("a.jsonl", sparse, positional()), &["line 2", "only \"id\""]);
}

#[test]
fn a_row_past_a_limit_is_refused() {
    let long = "a".repeat(16_000_001);
    for content in
        [format!("a\n{long}"), format!("id,text\n1,{long}"), format!("{{\"text\":\"a\"}}\n\"{long}\"")]
    {
        assert_refused(texts("a", &content, positional()), &["line 2", "limit of 16"]);
    }
    assert_refused(
        texts("a", &format!("id,text\n{}a", ",".repeat(200_000)), positional()),
        &["line 2", "more cells"],
    );
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The padding puts the end of the reader's first piece somewhere among the texts.
    #[test]
    fn texts_come_back_wherever_a_piece_ends(
        wanted in prop::collection::vec("[aé🦀\"\\\\,;\n {}\\[\\]]{0,6}", 1..6),
        padding in 65_480..65_536_usize,
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "\r\r\n"][..]),
    ) {
        let wanted = [vec!["x".repeat(padding)], wanted].concat();
        let quoted: String = wanted.iter().map(|text| format!("7,\"{}\"\n", text.replace('"', "\"\""))).collect();
        let objects = json!(wanted.iter().map(|text| json!({ "text": text })).collect::<Vec<_>>());
        for content in [format!("id,text\n{quoted}"), objects.to_string(), format!("{objects:#}")] {
            prop_assert!(texts("a", &content.replace('\n', line_end), positional())? == wanted);
        }
    }
}
