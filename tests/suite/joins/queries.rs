//! How joins adapt, follow hints and skip files.

use super::{Ended, KINDS, SHUFFLE, Site, always, expected, query};
use crate::sandbox::{Sandbox, resources};
use dredge_coordinator::Outcome;
use std::time::Duration;

const SPLIT: &str = "split a skewed partition";

#[test]
fn a_shuffled_join_coalesces_splits_and_broadcasts_by_its_real_sizes() {
    let mut site = Site::new(2, "1gb");
    let left = site.table("l", 40_000, "CASE WHEN id % 10 < 8 THEN 7 WHEN id % 100 = 9 THEN NULL ELSE id END");
    let right = site.table("r", 6_000, "CASE WHEN id % 50 = 0 THEN NULL ELSE id DIV 2 + 5 END");
    for kind in KINDS {
        let ran = site.sql(&format!("{SHUFFLE} {}", query(kind, "", "")));
        assert_eq!(ran.sums(), expected(kind, &left, &right, always), "{kind}");
        // Splitting copies the other side, which would repeat those of its rows that match nothing.
        assert_eq!(ran.errors.contains(SPLIT), !matches!(kind, "RIGHT" | "FULL"), "{kind}: {ran:?}");
    }

    let ran = site.sql(&format!("SET spark.sql.autoBroadcastJoinThreshold = -1; {}", query("FULL", "", "")));
    assert_eq!(ran.noted("coalesced 16 partitions into ").sums(), expected("FULL", &left, &right, always));

    // No estimate knows that there are just ten groups.
    let groups = "CREATE TEMPORARY VIEW r AS SELECT id % 10 AS k, min(id) AS id FROM l GROUP BY id % 10;";
    let ran =
        site.sql(&format!("SET spark.sql.autoBroadcastJoinThreshold = 16384; {groups} {}", query("LEFT", "", "")));
    let groups = Vec::from_iter((0..10).map(|id| (id, Some(id))));
    assert_eq!(ran.noted("broadcast a side of").sums(), expected("LEFT", &left, &groups, always));
}

#[test]
fn a_small_side_and_a_join_without_keys_give_each_unmatched_row_once_on_a_cluster() {
    let mut site = Site::new(2, "1gb");
    let (left, right) = (site.table("l", 100, "nullif(3 * id, 6)"), site.table("r", 3_000, "id DIV 20"));
    for kind in KINDS {
        let wanted = expected(kind, &left, &right, always);
        let keyed = query(kind, "", "");
        assert_eq!(
            site.sql(&format!("SET spark.sql.autoBroadcastJoinThreshold = 8192; {keyed}")).sums(),
            wanted,
            "{kind}"
        );
        assert_eq!(site.sql(&keyed.replace("l.k = r.k", "l.k - r.k = 0")).sums(), wanted, "{kind}");
    }
    assert_eq!(site.sql("SELECT count(*) AS n FROM r WHERE k NOT IN (SELECT k FROM l)").sums(), [0; 3]);
    assert_eq!(site.sql("SELECT count(*) AS n FROM l WHERE k NOT IN (SELECT k FROM r)").sums(), [50, 0, 0]);
}

#[test]
fn every_task_sees_the_same_rows_of_a_side_that_could_be_any() {
    let mut site = Site::new(2, "1gb");
    site.table("l", 3_200, "id % 2");
    let any = "(SELECT id, id % 2 AS k FROM l LIMIT 1) r";
    let random = "(SELECT CAST(rand() * 1e15 AS BIGINT) AS id) r";
    for from in [format!("l JOIN {any} ON l.k = r.k"), format!("l CROSS JOIN {any}"), format!("l CROSS JOIN {random}")]
    {
        let ran = site.sql(&format!("SELECT /*+ BROADCAST(r) */ count(DISTINCT r.id) AS n FROM {from}"));
        assert_eq!(ran.sums(), [1, 0, 0], "{from}");
    }
    for limited in ["SELECT * FROM VALUES (1), (2), (3) AS v(id) LIMIT 2", "SELECT id FROM l LIMIT 2"] {
        assert_eq!(site.sql(limited).rows.len(), 2, "{limited}");
        assert_eq!(site.sql(&format!("SELECT id, count(*) FROM ({limited}) GROUP BY id")).rows.len(), 2, "{limited}");
    }
}

#[test]
fn a_large_scan_is_more_tasks_than_there_are_slots() {
    let mut site = Site::new(2, "1gb");
    site.table("t", 3_200, "id");
    let small = "SET spark.sql.adaptive.advisoryPartitionSizeInBytes = 1;";
    let ran = site.sql(&format!("{SHUFFLE} {small} DELETE FROM t WHERE k % 3 = 0"));
    // The edges of the four slots' shares may each cut a file.
    assert!((32..36).any(|tasks| ran.errors.contains(&format!("stored by {tasks} tasks"))), "{ran:?}");
    assert_eq!(site.sandbox.rows("SELECT count(*), min(k % 3) FROM t"), ["2133 1"]);
}

#[test]
fn hints_choose_the_strategy_and_change_no_row() {
    for workers in [0, 2] {
        let mut site = Site::new(workers, "1gb");
        let (left, right) = (site.table("l", 2_000, "nullif(id % 700, 3)"), site.table("r", 500, "2 * id"));
        // With the side that is hashed, which is the first child. Left alone, that would be `r`.
        let hints = [
            ("BROADCAST(l)", "mode=CollectLeft", Some("/l")),
            ("repartition(4), MapJoin(`L`)", "mode=CollectLeft", Some("/l")),
            ("SHUFFLE_HASH(l)", "mode=Partitioned", Some("/l")),
            ("MERGE(r)", "SortMergeJoin", None),
            ("SHUFFLE_REPLICATE_NL(r)", "NestedLoopJoin", None),
            ("MERGE(l) BROADCAST(r)", "mode=CollectLeft", Some("/r")),
        ];
        for (hint, node, first) in hints {
            let sql = format!("{SHUFFLE} EXPLAIN {}", query("INNER", &format!("/*+ {hint} */"), ""));
            let plan = site.sql(&sql).plan();
            let scan = plan.lines().find(|line| line.contains("DredgeExec: scan")).unwrap();
            assert!(plan.contains(node) && first.is_none_or(|table| scan.ends_with(table)), "{hint}:\n{plan}");
            assert_eq!(
                site.sql(&sql.replace("EXPLAIN", "")).sums(),
                expected("INNER", &left, &right, always),
                "{hint}"
            );
        }
        for (kind, hint) in KINDS[1..6].iter().flat_map(|kind| ["BROADCAST(r)", "MERGE(l)"].map(|hint| (*kind, hint))) {
            let ran = site.sql(&format!("{SHUFFLE} {}", query(kind, &format!("/*+ {hint} */"), "AND l.id > r.id")));
            assert_eq!(ran.sums(), expected(kind, &left, &right, |l, r| l > r), "{kind} {hint}");
            let is_impossible = hint == "BROADCAST(r)" && matches!(kind, "RIGHT" | "FULL");
            assert_eq!(ran.errors.contains("ignored a hint"), is_impossible, "{kind} {hint}");
        }
        let view = "CREATE TEMPORARY VIEW v AS SELECT /*+ MERGE(x) */ * FROM (SELECT id AS k FROM r) x;";
        assert!(site.sql(&format!("{view} EXPLAIN SELECT * FROM l JOIN v USING (k)")).plan().contains("SortMergeJoin"));
        site.sql(&query("INNER", "/*+ BROADCAST(nobody) MERGE( */", "")).noted("ignored the hint broadcast(nobody)");
    }
}

#[test]
fn a_filtered_dimension_skips_the_files_of_the_facts() {
    for workers in [0, 2] {
        let mut site = Site::new(workers, "1gb");
        site.sandbox.job(
            "CREATE TABLE f PARTITIONED BY (shop) AS SELECT id, CAST(id % 40 AS INT) AS shop, id DIV 10000 AS day FROM range(10000);
             INSERT INTO f SELECT id, id % 40, id DIV 10000 FROM range(10000, 20000);
             CREATE TABLE shops AS SELECT id AS shop, id % 10 AS region FROM range(40);
             CREATE TABLE days AS SELECT id AS day, concat('d', id) AS name FROM range(2)",
        );
        let created = |name: &str, from: &str| {
            let result = site.sql(&format!("CREATE TABLE {name} AS SELECT id FROM {from}")).rows.remove(0);
            ["num_affected_rows", "files_skipped", "bytes_read"].map(|field| result[field].as_u64().unwrap())
        };
        let [rows, skipped, all_bytes] = created("whole", "f JOIN shops s ON f.shop = s.shop");
        assert_eq!([rows, skipped], [20_000, 0]);
        let [rows, skipped, bytes] = created("tenth", "f JOIN shops s ON f.shop = s.shop WHERE region = 3");
        assert_eq!([rows, skipped], [2_000, 72]);
        assert!(bytes < all_bytes / 5, "{bytes} of {all_bytes}");
        let star = "f JOIN shops s ON f.shop = s.shop JOIN days d ON f.day = d.day WHERE region = 3 AND name = 'd1'";
        assert_eq!(created("star", star)[..2], [1_000, 76]);
        assert_eq!(created("semi", "f WHERE shop IN (SELECT shop FROM shops WHERE region = 3)")[..2], [2_000, 72]);
        let totals = "(SELECT shop, count(*) AS id FROM f GROUP BY shop) JOIN shops USING (shop) WHERE region = 3";
        assert_eq!(created("grouped", &format!("{totals} AND id = 500"))[..2], [4, 72]);
        assert_eq!(created("nothing", "f JOIN shops s ON f.shop = s.shop WHERE region * region = 2")[..2], [0, 80]);
        // These need the rows that match nothing.
        let some = "(SELECT shop AS other FROM shops WHERE region = 3) s ON shop = other";
        assert_eq!(created("kept", &format!("f LEFT JOIN {some}"))[..2], [20_000, 0]);
        assert_eq!(created("others", &format!("f LEFT ANTI JOIN {some}"))[..2], [18_000, 0]);
        // The skipped files keep their numbers, by which the changes find their way.
        site.sql("UPDATE f SET day = -1 WHERE shop IN (SELECT shop FROM shops WHERE region = 3)")
            .noted("ran a filtered side");
        assert_eq!(
            site.sandbox.rows("SELECT count(*), min(shop % 10), max(shop % 10) FROM f WHERE day = -1"),
            ["2000 3 3"]
        );
    }
}

#[test]
fn wide_rows_are_gathered_into_small_batches() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job(
        "CREATE TABLE t AS SELECT id, repeat(md5(CAST(id AS STRING)), 8192) AS body FROM range(400);
         CREATE TABLE s AS SELECT id FROM range(400)",
    );
    let options = sandbox.session.options.clone();
    let mut sandbox = Sandbox::new(options, resources(Default::default(), 64 << 20));
    for query in ["SELECT * FROM t WHERE id % 100 > 0", "SELECT t.* FROM t JOIN s ON t.id = s.id AND s.id % 100 > 0"] {
        let mut sizes = Vec::new();
        let take = |outcome, _| {
            if let Outcome::Rows(_, batches) = outcome {
                sizes.extend(batches.map(|batch| batch.unwrap().num_rows()));
            }
            Ok(())
        };
        sandbox.session.run(query, take).unwrap();
        // 32 of these rows are an eighth of the memory.
        assert!(sizes.iter().sum::<usize>() == 396 && sizes.iter().all(|rows| *rows <= 32), "{query}: {sizes:?}");
    }
}

#[test]
fn a_join_gives_each_row_once_when_a_worker_leaves_in_the_middle() {
    let mut site = Site::new(2, "1gb");
    let (left, right) = (site.table("l", 20_000, "id % 5000"), site.table("r", 10_000, "id"));
    let many = "SET spark.sql.shuffle.partitions = 64; SET spark.sql.adaptive.advisoryPartitionSizeInBytes = 1024;";
    let mut client = site.start(&["sql", &format!("{SHUFFLE} {many} {}", query("INNER", "", ""))]);
    // A shuffle file lies in worker/job/stage/…, and the third stage is the join.
    let cluster = site.cluster.as_ref().unwrap();
    let spill = site.sandbox.session.resources.stores.locate(cluster.spill.path().to_str().unwrap()).unwrap();
    let joined =
        || spill.list("").unwrap_or_default().iter().filter(|file| file.name.split('/').nth(2) == Some("3")).count();
    while joined() < 8 && client.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(2));
    }
    cluster.workers[0].signal(libc::SIGTERM);
    let ran = Ended::from(client);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    assert_eq!(ran.sums(), expected("INNER", &left, &right, always));
}
