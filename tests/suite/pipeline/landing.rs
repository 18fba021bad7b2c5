//! Tables that are loaded from files or from a log of changes, among the others of a pipeline.

use super::request;
use crate::sandbox::Sandbox;
use dredge_proto::api::Backfill;

/// `bronze` with these options and keys, and the tables `below`.
fn pipeline(lake: &Sandbox, options: &str, keys: &str, below: &str) -> String {
    format!(
        "tables:\n  bronze: {{from: {{path: '{}', format: csv, {options}}}, {keys}}}\n{below}",
        lake.root("landing")
    )
}

fn land(lake: &Sandbox, name: &str, text: &str) {
    lake.root("landing").join(name).put(text.to_string().into()).unwrap();
}

#[test]
fn a_quarantine_can_be_read_before_its_first_row() {
    let mut lake = Sandbox::in_memory();
    let below = "  lines: {sql: SELECT id FROM bronze UNION ALL SELECT -_line FROM bronze_quarantine}";
    let pipeline =
        pipeline(&lake, "on_malformed: quarantine", "properties: {delta.dataSkippingNumIndexedCols: 1}", below);
    land(&lake, "a.csv", "id\n1");
    lake.backfill(&pipeline);
    assert_eq!(lake.rows("SELECT * FROM lines"), ["1"]);
    land(&lake, "b.csv", "id\nsecret");
    assert_eq!(lake.backfill(&pipeline).ways(), "bronze=append bronze_quarantine=append lines=append");
    assert_eq!(lake.rows("SELECT * FROM lines"), ["-2", "1"]);
    assert!(!lake.snapshot("bronze_quarantine").files[0].stats.as_ref().unwrap().contains("secret"));
    let ran = lake.backfill(&pipeline.replace("Cols: 1", "Cols: 0"));
    assert_eq!(ran.ways(), "bronze=layout bronze=none bronze_quarantine=layout lines=none");
}

#[test]
fn a_job_id_covers_every_batch_of_a_run() {
    let mut lake = Sandbox::in_memory();
    let pipeline = pipeline(&lake, "max_files: 1, evolve: true", "", "  silver: {sql: 'SELECT id, late FROM bronze'}");
    land(&lake, "a.csv", "id\n1");
    land(&lake, "b.csv", "id,late\n2,x");
    lake.session.options.job_id = Some("nightly".into());
    for _ in 0..2 {
        assert_eq!(lake.backfill(&pipeline).ways(), "bronze=append bronze=append silver=full");
        assert_eq!(lake.rows("SELECT * FROM silver"), ["1 NULL", "2 x"]);
        land(&lake, "c.csv", "id\n3");
    }
}

#[test]
fn a_restore_undoes_a_load_and_only_a_named_table_is_loaded_again() {
    let mut lake = Sandbox::in_memory();
    let below =
        "  silver: {sql: SELECT * FROM bronze}\n  last: {apply_changes: {from: silver, keys: id, sequence_by: at}}";
    let pipeline = pipeline(&lake, "", "", below);
    for id in 1..3 {
        land(&lake, &format!("{id}.csv"), &format!("id,at\n{id},0"));
        lake.backfill(&pipeline);
    }
    lake.job("RESTORE TABLE bronze TO VERSION AS OF 0");
    assert_eq!(lake.backfill(&pipeline).of("bronze").version, None);
    assert_eq!(lake.rows("SELECT id FROM last"), ["1"]);
    let full = Backfill { full_refresh: true, ..request(&pipeline) };
    assert_eq!(lake.try_backfill(full.clone()).unwrap().ways(), "bronze=none last=full silver=full");
    let named = Backfill { select: vec!["bronze".into()], ..full };
    assert_eq!(lake.try_backfill(named.clone()).unwrap().ways(), "bronze=full last=full silver=full");
    assert_eq!(lake.rows("SELECT id FROM last"), ["1", "2"]);
    lake.job("RESTORE TABLE silver TO VERSION AS OF 0; RESTORE TABLE last TO VERSION AS OF 0");
    assert_eq!(lake.backfill(&pipeline).ways(), "bronze=none last=full silver=full");
    assert_eq!(lake.rows("SELECT id FROM last"), ["1", "2"]);
    lake.root("landing").delete(&["1.csv"]).unwrap();
    assert!(lake.try_backfill(named).unwrap_err().message.contains("1.csv"));
}

#[test]
fn the_layout_follows_the_file() {
    let mut lake = Sandbox::in_memory();
    for (id, (keys, partitions, clustering)) in
        [("cluster_by: a", 0, 1), ("cluster_by: [a, b]", 0, 2), ("zorder_by: b", 0, 0), ("partition_by: a", 1, 0)]
            .into_iter()
            .enumerate()
    {
        land(&lake, &format!("{id}.csv"), &format!("a,b\n{id},1"));
        let pipeline = pipeline(&lake, "", keys, &format!("  silver: {{sql: SELECT * FROM bronze, {keys}}}"));
        lake.backfill(&pipeline);
        let (silver, bronze) = (lake.snapshot("silver"), lake.snapshot("bronze"));
        assert_eq!(silver.definition.metadata.partition_columns.len(), partitions, "{keys}");
        assert_eq!([&silver, &bronze].map(|table| table.definition.clustering.len()), [clustering; 2], "{keys}");
        assert_eq!(silver.files.len(), if partitions == 0 { 1 } else { 4 }, "{keys}");
        assert!(!lake.backfill(&pipeline).has_committed(), "{keys}");
    }
}
