//! Files as people save them give the rows of clean ones, or a message that names the cause.

use super::{columns, ingest, land};
use crate::sandbox::{Sandbox, resources};
use dredge_common::Result;
use dredge_coordinator::Session;

const SCHEMA: (&str, &str) = ("schema", "id BIGINT, name STRING, day DATE, amount DOUBLE");
const ROWS: [&str; 2] = ["1 Byron, Ada 2030-01-25 1234.5", "2 Zoë 2030-02-03 -7.25"];
const CSV: &str = "id,name,day,amount\n1,\"Byron, Ada\",2030-01-25,1234.5\n2,Zoë,2030-02-03,-7.25\n";
const JSON: &str = "{\"id\": 1, \"name\": \"Byron, Ada\", \"day\": \"2030-01-25\", \"amount\": 1234.5}\n\
                    {\"id\": 2, \"name\": \"Zoë\", \"day\": \"2030-02-03\", \"amount\": -7.25}\n";

fn loaded(format: &str, contents: impl AsRef<[u8]>, options: &[(&str, &str)]) -> Result<Sandbox> {
    let sandbox = Sandbox::in_memory();
    land(&sandbox, "file", contents);
    ingest(&sandbox, format, options).run(&sandbox.session).map(|_| sandbox)
}

#[track_caller]
fn assert_clean(format: &str, contents: &[u8], options: &[(&str, &str)]) {
    let shown = String::from_utf8_lossy(contents);
    for options in [options.to_vec(), [options, &[SCHEMA]].concat()] {
        let mut sandbox = loaded(format, contents, &options).unwrap_or_else(|error| panic!("{shown}\n{error}"));
        assert_eq!(sandbox.rows("SELECT * FROM t"), ROWS, "{shown}");
    }
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn dated(first: &str, second: &str) -> String {
    CSV.replace("2030-01-25", first).replace("2030-02-03", second)
}

#[test]
fn csv_is_read_however_it_was_saved() {
    let with = |separator: &str| CSV.replace(',', separator).replace(&format!("Byron{separator}"), "Byron,");
    let same = [
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        CSV.replace('\n', "\r"),
        with("\t"),
        with(", "),
        format!("sep=;\n{}", with(";")),
        CSV.replace('\n', ",\n"),
        CSV.replace("\n2", "\n\n,,,\n  \n2"),
        format!("Sales, January\n\n{}", with(";")),
        format!("Sales,,,\nExported,2030-03-01,,\n,,,\n{CSV}"),
        format!("# Exported: 2030-03-01\n# Source: shop\n{CSV}"),
        CSV.replace("id,name", "ID , Name"),
        CSV.replace("1234.5", "1.2345E+03").replace("-7", "−7"),
        dated("25.01.2030", "03.02.2030"),
        dated("2030/01/25", "2030/2/3"),
        dated("25 Jan 2030", "\"February 3, 2030\""),
    ];
    same.iter().for_each(|text| assert_clean("csv", text.as_bytes(), &[]));
    assert_clean("csv", &utf16(CSV), &[]);
    assert_clean("csv", dated("1/25/2030", "2/3/2030").as_bytes(), &[("date_order", "mdy")]);
    assert_clean("csv", with(";").replace('.', ",").as_bytes(), &[("decimal_comma", "true")]);
    assert_clean("csv", &CSV.chars().map(|c| c as u8).collect::<Vec<_>>(), &[("encoding", "latin1")]);
    assert_clean("csv", format!("a,b,c,d,e\n{CSV}").as_bytes(), &[("skip_rows", "1")]);
    assert_clean("csv", CSV.split_once('\n').unwrap().1.as_bytes(), &[("header", "false")]);
}

#[test]
fn json_is_read_however_it_was_saved() {
    let same = [
        JSON.replace('\n', "\r\n\r\n"),
        JSON.replace('\n', ""),
        format!("[\n{}]", JSON.replacen("}\n", "},\n", 1).replace(", \"", ",\n  \"")),
        JSON.replacen("\"id\"", "\"ID\"", 1).replace('ë', "\\u00eb"),
    ];
    same.iter().for_each(|text| assert_clean("json", text.as_bytes(), &[]));
    assert_clean("json", &utf16(JSON), &[]);
}

#[test]
fn a_time_without_a_zone_is_in_the_sessions() {
    let mut sandbox = Sandbox::in_memory();
    let times = ["2030-07-01 12:00:00", "1.7.2030 12:00", "2030-07-01T10:00:00Z", "1 Jul 2030 11:00+01:00"];
    land(&sandbox, "a.csv", format!("at,wall\n{}", times.map(|time| format!("{time},2030-07-01 12:00\n")).concat()));
    sandbox.job("SET TIME ZONE 'Europe/Paris'");
    ingest(&sandbox, "csv", &[("schema", "at TIMESTAMP, wall TIMESTAMP_NTZ")]).run(&sandbox.session).unwrap();
    assert_eq!(sandbox.rows("SELECT hour(at), hour(wall) FROM t"), ["12 12"; 4]);
}

#[test]
fn gzip_is_read_and_a_cut_one_is_never_loaded_in_part() {
    // One stored block.
    let gzip = [&b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x01\x04\0\xfb\xff"[..], b"n\n7\n", b"\xd0\x93\xf8\x87", b"\x04\0\0\0"]
        .concat();
    assert_eq!(loaded("csv", &gzip, &[]).unwrap().rows("SELECT n FROM t"), ["7"]);
    let error = loaded("csv", &gzip[..18], &[("on_malformed", "quarantine")]).err().unwrap();
    assert_eq!(error.kind.exit_code(), 4, "{error}");
}

#[test]
fn a_refusal_names_the_file_the_line_and_the_cause() {
    let cases = [
        ("csv", dated("25/01/2030", "03/02/2030"), "line 3: column `day`: '03/02/2030' may have the day or the month"),
        ("csv", CSV.replace('\n', "\r\n\r\n").replace("-7.25", "n/a"), "line 5: column `amount`: 'n/a'"),
        ("csv", CSV.replace('\n', "\r").replace("2,Z", "2.5,Z"), "line 3: column `id`: '2.5' does not fit BIGINT"),
        ("csv", CSV.replace("Byron, ", "Byron\n").replace("Zoë,", ""), "line 4: it has 3 fields"),
        ("csv", CSV.replace("Ada\"", "Ada"), "line 2: a quote is never closed"),
        ("csv", CSV.replace("amount", "amont"), "line 2: the table has no column `amont`"),
        ("csv", CSV.split_once('\n').unwrap().1.into(), "names no column of the table"),
        ("csv", dated("2030-01-25 10:00", ""), "line 2: column `day`: '2030-01-25 10:00' does not fit DATE"),
        ("json", format!("{JSON}\n{{\"id\": 3,\n{JSON}"), "line 4: it is not JSON"),
        ("json", format!("{JSON}{{\"id\": 3, \"ID\": 4}}"), "line 3: it has the key `ID` twice"),
        ("json", JSON.replace("-7.25", "NaN"), "line 2: it is not JSON: expected value at 'NaN}'"),
        ("json", format!("[{JSON}"), "it ends within its array"),
    ];
    for (format, text, cause) in cases {
        let error = loaded(format, &text, &[SCHEMA]).err().unwrap_or_else(|| panic!("{text} was loaded"));
        let is_named = error.message.contains("landing/file") && error.message.contains(cause);
        assert!(is_named && error.kind.exit_code() == 4, "{text}\n{error:?}");
    }
    let error = loaded("csv", format!("Sales,,,\n{CSV}"), &[]).err().unwrap();
    assert!(error.message.contains("skip_rows"), "{error}");
}

#[test]
fn a_column_of_odd_numbers_becomes_text_with_a_warning() {
    let mut sandbox = Sandbox::in_memory();
    let (sender, warnings) = std::sync::mpsc::channel();
    let (options, resources) = (sandbox.session.options.clone(), resources(Default::default(), 1 << 30));
    sandbox.session =
        Session::new(options, Default::default(), resources, move |text| sender.send(text).unwrap()).unwrap();
    land(&sandbox, "a.csv", "id;zip;amount;tags\n1;01234;1,5;a,b,c,d,e,f\n2;12345;2,5;a,5,c,d,e,f\nTotal;;4;\n");
    ingest(&sandbox, "csv", &[]).run(&sandbox.session).unwrap();
    assert_eq!(columns(&sandbox, "t"), "(id STRING, zip STRING, amount STRING, tags STRING)");
    let warnings: Vec<String> = warnings.try_iter().collect();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains("'Total' in line 4") && warnings[1].contains("'1,5' in line 2"), "{warnings:?}");
}

#[test]
fn a_bad_record_spoils_no_other() {
    let options = [("schema", "id INT, name STRING"), ("on_malformed", "quarantine")];
    let set_aside = "SELECT _line, _record FROM t_quarantine";
    let mut csv = loaded("csv", b"id,name\n1,\"open\n2,\"b\"\nx,c\n4\n5,\xff\n6,\"two\nlines\"", &options).unwrap();
    assert_eq!(csv.rows("SELECT * FROM t"), ["2 b", "6 two\nlines"]);
    assert_eq!(csv.rows(set_aside), ["2 1,\"open", "4 x,c", "5 4", "6 5,\u{fffd}"]);

    let text =
        "{\"id\":\n{\"id\": 2}\n[INFO] hello\n7\n{\n \"id\": 5 5,\n \"name\": {\"id\": 0}\n}\n{\"id\": 9}\n{\"id\": 1";
    let mut json = loaded("json", text, &options).unwrap();
    assert_eq!(json.rows("SELECT id FROM t"), ["2", "9"]);
    assert_eq!(json.rows("SELECT _line FROM t_quarantine"), ["1", "10", "3", "4", "5"]);
}

#[test]
fn records_cross_the_edges_of_the_window() {
    let long = "x\"\"\n".repeat(100_000);
    let rows = (0..20_000).map(|id| format!("{id},\"{}\"\r\n", if id == 777 { &long } else { "a,\r\nb" }));
    let text = format!("id,s\r\n{}oops", rows.collect::<String>());
    let mut csv = loaded("csv", text, &[("on_malformed", "quarantine")]).unwrap();
    assert_eq!(csv.rows("SELECT count(*), sum(id), sum(length(s)) FROM t"), ["20000 199990000 399995"]);
    assert_eq!(csv.rows("SELECT _line FROM t_quarantine"), ["140001"]);

    let objects: Vec<String> = (0..30_000).map(|id| format!("{{\"id\":{id},\"x\":-1.5e+0}}")).collect();
    let mut json = loaded("json", format!("[{}]", objects.join(",")), &[]).unwrap();
    assert_eq!(json.rows("SELECT count(DISTINCT id), sum(x) FROM t"), ["30000 -45000.0"]);
}

#[test]
fn nested_values_keep_their_shape_or_their_text() {
    let text = r#"{"a": [{"b": 1}, null], "mixed": 1, "none": null, "big": 123456789012345678901234}
                  {"a": [{"c": "x"}], "mixed": {"k": [1]}, "empty": {}}"#;
    let mut sandbox = loaded("json", text, &[]).unwrap();
    let expected =
        "(a ARRAY<STRUCT<b: BIGINT, c: STRING>>, mixed STRING, none STRING, big DECIMAL(38,0), empty STRING)";
    assert_eq!(columns(&sandbox, "t"), expected);
    let rows = ["[{b: 1, c: NULL}, NULL] 1 123456789012345678901234", "[{b: NULL, c: x}] {\"k\": [1]} NULL"];
    assert_eq!(sandbox.rows("SELECT a, mixed, big FROM t"), rows);

    let mut maps =
        loaded("json", r#"{"m": {"1": "0.10", "2": null}}"#, &[("schema", "m MAP<INT, DECIMAL(4,2)>")]).unwrap();
    assert_eq!(maps.rows("SELECT m FROM t"), ["{1: 0.10, 2: NULL}"]);

    let deep = format!("{}1{}", "{\"k\":".repeat(5000), "}".repeat(5000));
    let mut deep = loaded("json", deep, &[]).unwrap();
    assert_eq!(columns(&deep, "t").matches("STRUCT").count(), 31);
    assert_eq!(deep.rows("SELECT count(k) FROM t"), ["1"]);
}
