//! What table features and properties do to files and to the log. Their rows are checked in `tests/slt`.

use crate::sandbox::Sandbox;
use dredge_coordinator::log::{Commit, Log, conflict};
use dredge_proto::{Action, Filter};
use dredge_worker::read::{Prefetch, footer};
use serde_json::{Value, json};

fn commit(sandbox: &Sandbox, version: u64) -> Commit {
    Log::new(&sandbox.root("t")).commits([version]).next().unwrap().unwrap()
}

/// Commits the table's metadata as another engine might change it.
fn alter(sandbox: &Sandbox, change: impl FnOnce(&mut dredge_proto::Metadata, &mut dredge_proto::Protocol)) {
    let snapshot = sandbox.snapshot("t");
    let (mut metadata, mut protocol) = (snapshot.definition.metadata.clone(), snapshot.definition.protocol.clone());
    change(&mut metadata, &mut protocol);
    let actions = vec![
        Action { meta_data: Some(metadata.into()), ..Action::default() },
        Action { protocol: Some(protocol), ..Action::default() },
    ];
    assert!(Commit { version: snapshot.version + 1, actions }.create(&snapshot.log).unwrap());
}

/// The path and field id of each leaf column of a Parquet file of the table.
fn leaves(sandbox: &Sandbox, path: &str) -> Vec<(String, Option<i32>)> {
    let file = sandbox.root("t").join(path);
    let metadata = footer(&file, file.stat().unwrap().unwrap().size, Prefetch::Footer).unwrap().0;
    let leaf = |leaf: &parquet::schema::types::ColumnDescPtr| {
        let info = leaf.self_type().get_basic_info();
        (leaf.path().string(), info.has_id().then(|| info.id()))
    };
    metadata.parquet_schema().columns().iter().map(leaf).collect()
}

fn stores(sandbox: &Sandbox, text: &str) -> bool {
    let holds = |path: &str| String::from_utf8_lossy(&sandbox.root("t").join(path).read().unwrap()).contains(text);
    sandbox.snapshot("t").files.iter().any(|add| holds(&add.path))
}

#[test]
fn a_purge_erases_deleted_rows_and_dropped_columns() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE t (k BIGINT, p BIGINT, name STRING, s STRUCT<a: INT, note: STRING>) PARTITIONED BY (p) TBLPROPERTIES (
            'delta.enableDeletionVectors' = 'true', 'delta.columnMapping.mode' = 'name', 'delta.parquet.compression.codec' = 'none');
        INSERT INTO t SELECT id, id % 3, concat('person-', id, '.'), named_struct('a', 1, 'note', 'secret') FROM range(300);
        DELETE FROM t WHERE k IN (30, 31)",
    );
    assert!(stores(&sandbox, "person-30.") && stores(&sandbox, "person-31."));
    assert_eq!(sandbox.job("REORG TABLE t WHERE p = 0 APPLY (PURGE)").files_removed, 1);
    assert!(!stores(&sandbox, "person-30.") && stores(&sandbox, "person-31."));
    let result = sandbox.job("REORG TABLE t APPLY (PURGE)");
    assert_eq!((result.operation.as_str(), result.files_removed), ("REORG", 1));
    assert!(!stores(&sandbox, "person-31.") && commit(&sandbox, 4).adds().all(|add| !add.data_change));
    assert_eq!(sandbox.job("REORG TABLE t APPLY (PURGE)").version, None);

    alter(&sandbox, |metadata, _| {
        let mut schema: Value = serde_json::from_str(&metadata.schema_string).unwrap();
        schema["fields"][3]["type"]["fields"].as_array_mut().unwrap().pop();
        metadata.schema_string = schema.to_string();
    });
    assert_eq!(sandbox.job("REORG TABLE t APPLY (PURGE)").files_removed, 3);
    assert!(!stores(&sandbox, "secret"));
    assert_eq!(sandbox.rows("SELECT count(name), sum(s.a) FROM t"), ["298 298"]);
}

#[test]
fn the_feed_tells_what_a_new_deletion_vector_hides_or_shows() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE t TBLPROPERTIES ('delta.enableDeletionVectors' = 'true') AS SELECT id FROM range(100000);
        DELETE FROM t WHERE id IN (1, 2); DELETE FROM t WHERE id = 99999",
    );
    alter(&sandbox, |metadata, _| {
        metadata.configuration.insert("delta.enableChangeDataFeed".into(), Some("true".into()));
    });
    // Back to the first vector, and on to the second again, with no change files.
    let [first, second] = [1, 2].map(|version| commit(&sandbox, version).adds().next().unwrap().clone());
    for (version, old, new) in [(4, &second, &first), (5, &first, &second)] {
        let actions = vec![
            Action { remove: Some(old.removal(0, true).into()), ..Action::default() },
            Action { add: Some(new.clone()), ..Action::default() },
        ];
        assert!(Commit { version, actions }.create(&Log::new(&sandbox.root("t"))).unwrap());
    }
    let changes = sandbox.rows("SELECT _commit_version, id, _change_type FROM table_changes('t', 3)");
    assert_eq!(changes, ["4 99999 insert", "5 99999 delete"]);
}

#[test]
fn a_filter_on_a_column_skips_the_partitions_generated_from_it() {
    let layouts = [
        "p DATE GENERATED ALWAYS AS (CAST(at AS DATE))) PARTITIONED BY (p)",
        "p STRING GENERATED ALWAYS AS (date_format(at, 'yyyy-MM'))) PARTITIONED BY (p)",
        "p TIMESTAMP GENERATED ALWAYS AS (date_trunc('DAY', at))) PARTITIONED BY (p)",
        "y INT GENERATED ALWAYS AS (year(at)), m INT GENERATED ALWAYS AS (month(at))) PARTITIONED BY (y, m)",
    ];
    for layout in layouts {
        let mut sandbox = Sandbox::in_memory();
        // The writer's zone puts the second row in another day, month and year than the reader's would.
        sandbox.job(&format!(
            "CREATE TABLE t (k INT, at TIMESTAMP, {layout} TBLPROPERTIES ('delta.dataSkippingNumIndexedCols' = '0');
            SET TIME ZONE '+13:00';
            INSERT INTO t (k, at) VALUES (1, TIMESTAMP '2029-03-15 00:00:00Z'), (2, TIMESTAMP '2029-12-31 20:00:00Z'),
                (3, TIMESTAMP '2030-06-15 00:00:00Z');
            SET TIME ZONE 'UTC'"
        ));
        let mut picked = |predicate: &str| {
            let result = sandbox.job(&format!("CREATE OR REPLACE TABLE picked AS SELECT k FROM t WHERE {predicate}"));
            (result.num_inserted_rows, result.files_skipped)
        };
        assert_eq!(picked("at = TIMESTAMP '2029-12-31 20:00:00'"), (1, 2), "{layout}");
        assert_eq!(picked("at >= TIMESTAMP '2029-11-01 00:00:00'"), (2, 1), "{layout}");
        assert_eq!(picked("at < TIMESTAMP '2029-12-31 21:00:00'"), (2, 1), "{layout}");
        assert_eq!(picked("at IS NULL"), (0, 3), "{layout}");
        let merge = "MERGE INTO t USING (SELECT TIMESTAMP '2029-12-31 20:00:00' AS at) s ON t.at = s.at WHEN MATCHED THEN DELETE";
        let result = sandbox.job(merge);
        assert_eq!((result.num_deleted_rows, result.files_skipped), (1, 2), "{layout}");
    }
}

#[test]
fn auto_compaction_follows_a_write_to_a_crowded_partition() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE t (k INT, p INT) PARTITIONED BY (p) TBLPROPERTIES ('delta.autoOptimize.autoCompact' = 'true');
        INSERT INTO t VALUES (1, 0), (1, 1); INSERT INTO t VALUES (2, 0), (2, 1); INSERT INTO t VALUES (3, 0), (3, 1);
        SET spark.databricks.delta.autoCompact.minNumFiles = 3",
    );
    assert_eq!(sandbox.snapshot("t").files.len(), 6);
    assert_eq!(sandbox.job("INSERT INTO t VALUES (4, 1)").version, Some(4));
    assert_eq!(commit(&sandbox, 5).info()["operationParameters"]["auto"], "true");
    assert_eq!(sandbox.snapshot("t").files.len(), 4);
    sandbox.job("SET spark.databricks.delta.autoCompact.enabled = false; INSERT INTO t VALUES (4, 0)");
    assert_eq!(sandbox.snapshot("t").version, 6);
    assert_eq!(sandbox.rows("SELECT count(*), sum(k) FROM t"), ["8 20"]);
}

#[test]
fn an_optimized_write_gives_each_partition_one_file() {
    let files = |property: bool| {
        let mut sandbox = Sandbox::in_memory();
        sandbox.job(&format!(
            "CREATE TABLE t (k BIGINT, p BIGINT) PARTITIONED BY (p) TBLPROPERTIES ('delta.autoOptimize.optimizeWrite' = '{property}')"
        ));
        sandbox.session.options.job_id = Some("resumable".into());
        sandbox.job("INSERT INTO t SELECT id, id DIV 1000 % 2 FROM range(1100000) WHERE id % 1000 = 0").files_added
    };
    assert_eq!((files(false), files(true)), (4, 2));
}

#[test]
fn write_serializable_lets_only_blind_appends_pass() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE t (k INT) TBLPROPERTIES ('delta.isolationLevel' = 'WriteSerializable');
        INSERT INTO t VALUES (1); INSERT INTO t SELECT k + 1 FROM t",
    );
    assert_eq!(commit(&sandbox, 2).info()["isolationLevel"], "WriteSerializable");
    let (table, everything) = (sandbox.snapshot("t").definition.clone(), Filter::EVERYTHING);
    let passes = |passes_blind_appends, version| {
        let premises = conflict::Premises {
            shape: &table.shape,
            creates_table: false,
            filter: Some(&everything),
            passes_blind_appends,
            files: Default::default(),
            app_ids: Vec::new(),
            domains: Vec::new(),
        };
        conflict::check(&premises, &commit(&sandbox, version)).is_ok()
    };
    assert_eq!([passes(true, 1), passes(true, 2), passes(false, 1)], [true, false, false]);
}

#[test]
fn every_commit_has_a_checksum_that_a_replay_bears_out() {
    let mut sandbox = Sandbox::in_memory();
    let statements = [
        "CREATE TABLE t TBLPROPERTIES ('delta.enableDeletionVectors' = 'true', 'delta.enableRowTracking' = 'true')
            AS SELECT id FROM range(10)",
        "DELETE FROM t WHERE id < 2",
        "INSERT WITH SCHEMA EVOLUTION INTO t SELECT 10, 'new' AS note",
        "OPTIMIZE t",
    ];
    for (version, statement) in statements.into_iter().enumerate() {
        sandbox.job(statement);
        let table = sandbox.snapshot("t");
        let stored: Value =
            serde_json::from_slice(&table.log.folder.join(&format!("{version:020}.crc")).read().unwrap()).unwrap();
        let replayed = [
            ("numFiles", json!(table.files.len())),
            ("tableSizeBytes", json!(table.files.iter().map(|add| add.size).sum::<u64>())),
            ("numDeletedRecordsOpt", json!(table.files.iter().map(|add| add.deleted_rows()).sum::<u64>())),
            ("domainMetadata", json!(table.domains.values().collect::<Vec<_>>())),
            ("metadata", json!(table.definition.metadata)),
            ("protocol", json!(table.definition.protocol)),
        ];
        replayed.into_iter().for_each(|(name, value)| assert_eq!(stored[name], value, "{name} after {statement}"));
    }
}

#[test]
fn a_checkpoint_can_hold_its_statistics_only_as_a_struct() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE t (p DATE, d DECIMAL(30,2), s STRUCT<at: TIMESTAMP, text: STRING>, l ARRAY<INT>) PARTITIONED BY (p)
        TBLPROPERTIES ('delta.checkpointInterval' = '2', 'delta.checkpoint.writeStatsAsJson' = 'false');
        INSERT INTO t VALUES (DATE '2030-01-01', 1234567890123456789012.01, named_struct('at', TIMESTAMP '2030-01-01 00:00:00.0001', 'text', 'a'), NULL);
        INSERT INTO t VALUES (NULL, 2, NULL, array(1))",
    );
    let columns: Vec<String> =
        leaves(&sandbox, &format!("_delta_log/{:020}.checkpoint.parquet", 2)).into_iter().map(|leaf| leaf.0).collect();
    let has = |name: &str| columns.iter().any(|column| column == name);
    assert!(
        has("add.stats_parsed.maxValues.s.at") && has("add.partitionValues_parsed.p") && !has("add.stats"),
        "{columns:?}"
    );
    for predicate in ["d = 1234567890123456789012.01", "s.at > TIMESTAMP '2030-01-01 00:00:00'", "s.text = 'a'"] {
        let result = sandbox.job(&format!("CREATE OR REPLACE TABLE picked AS SELECT d FROM t WHERE {predicate}"));
        assert_eq!((result.num_inserted_rows, result.files_skipped), (1, 1), "{predicate}");
    }
}

#[test]
fn iceberg_compatibility_numbers_elements_keys_and_values() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t (k INT) TBLPROPERTIES ('delta.columnMapping.mode' = 'name', 'delta.feature.icebergCompatV2' = 'supported')");
    alter(&sandbox, |metadata, _| {
        _ = metadata.configuration.insert("delta.enableIcebergCompatV2".into(), Some("true".into()))
    });
    sandbox.job("INSERT WITH SCHEMA EVOLUTION INTO t SELECT 1, map('a', array(2)) AS m");
    let table = sandbox.snapshot("t");
    let ids: Vec<_> = leaves(&sandbox, &table.files[0].path).into_iter().map(|(_, id)| id).collect();
    assert_eq!(ids, [Some(1), Some(3), Some(5)]);
    assert_eq!(table.definition.metadata.configuration["delta.columnMapping.maxColumnId"].as_deref(), Some("5"));
    sandbox.job("INSERT INTO t VALUES (2, NULL); UPDATE t SET k = 3 WHERE k = 1; OPTIMIZE t");
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["2 NULL", "3 {a: [2]}"]);
}

#[test]
fn writers_side_by_side_never_share_an_identity_value() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t (k INT, id BIGINT GENERATED ALWAYS AS IDENTITY)");
    let warehouse = &sandbox.session.options.warehouse.clone();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            let insert = || Sandbox::at(warehouse).job(&"INSERT INTO t VALUES (1), (2);".repeat(3));
            std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(threads, insert).unwrap();
        }
    });
    assert_eq!(sandbox.rows("SELECT count(*), count(DISTINCT id), max(id) FROM t"), ["18 18 18"]);
}
