//! A crash or a rival at every write of a run neither loses nor doubles a row.

use super::changes::{apply, merge};
use super::{ingest, land, state_files};
use crate::sandbox::{Sandbox, resources};
use crate::watched::Watched;
use dredge_common::storage::{Memory, Storage, Stores};
use dredge_common::{Error, Kind, Result};
use dredge_coordinator::Options;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

fn on(store: impl Storage + 'static) -> Sandbox {
    let stores = Stores::default();
    stores.mount("memory://shared", Arc::new(store));
    let options = Options { warehouse: "memory://shared/lake".into(), is_simulated: true, ..Options::default() };
    Sandbox::new(options, resources(stores, 1 << 30))
}

/// Runs `case` once for each change that it makes through its second sandbox, calling `meddle` from that change on.
fn at_each_change(meddle: fn(&Memory, bool) -> Result<()>, case: impl Fn(&mut Sandbox, Sandbox)) {
    for first in 0.. {
        let (files, changes) = (Memory::default(), Arc::new(AtomicUsize::new(0)));
        let (shared, counter) = (files.clone(), changes.clone());
        let before = Box::new(move |_: &[String]| match counter.fetch_add(1, SeqCst) {
            change if change < first => Ok(()),
            change => meddle(&shared, change == first),
        });
        case(&mut on(files.clone()), on(Watched { files, before }));
        if changes.load(SeqCst) <= first {
            return assert!(first > 0);
        }
    }
}

fn crash(_: &Memory, _: bool) -> Result<()> {
    Err(Error::new(Kind::Storage, "the process is dead"))
}

fn load(sandbox: &Sandbox) -> Result<()> {
    ingest(sandbox, "csv", &[("schema", "id INT"), ("on_malformed", "quarantine")]).run(&sandbox.session).map(drop)
}

fn land_file(sandbox: &Sandbox, id: u32) {
    land(sandbox, &format!("{id}.csv"), format!("id\n{id}\nbad {id}"));
}

#[track_caller]
fn assert_three_files_arrived(sandbox: &mut Sandbox) {
    load(sandbox).unwrap();
    assert_eq!(sandbox.rows("SELECT id FROM t"), ["1", "2", "3"]);
    assert_eq!(sandbox.rows("SELECT _record FROM t_quarantine"), ["bad 1", "bad 2", "bad 3"]);
    assert_eq!(state_files(sandbox, "t").len(), 1);
}

#[test]
fn a_load_survives_a_crash_at_any_point() {
    for job_id in [None, Some("nightly".to_string())] {
        at_each_change(crash, |sandbox, mut doomed| {
            land_file(sandbox, 1);
            load(sandbox).unwrap();
            land_file(sandbox, 2);
            doomed.session.options.job_id = job_id.clone();
            let _ = load(&doomed);
            land_file(sandbox, 3);
            sandbox.session.options.job_id = job_id.clone();
            load(sandbox).unwrap();
            sandbox.session.options.job_id = None;
            assert_three_files_arrived(sandbox);
        });
    }
}

#[test]
fn a_load_survives_a_rival_at_any_point() {
    let rival = |files: &Memory, is_first: bool| {
        let rival = on(files.clone());
        land_file(&rival, 3);
        if is_first { load(&rival) } else { Ok(()) }
    };
    for is_new in [true, false] {
        at_each_change(rival, |sandbox, slow| {
            land_file(sandbox, 1);
            (!is_new).then(|| load(sandbox).unwrap());
            land_file(sandbox, 2);
            load(&slow).unwrap();
            land_file(sandbox, 3);
            assert_three_files_arrived(sandbox);
        });
    }
}

#[test]
fn a_deletion_is_remembered_through_a_crash_at_any_point() {
    at_each_change(crash, |sandbox, doomed| {
        sandbox.job("CREATE TABLE log AS SELECT 1 AS id, 1 AS seq, 'U' AS op");
        apply(false).run(&sandbox.session).unwrap();
        sandbox.job("INSERT INTO log VALUES (1, 5, 'D')");
        let _ = apply(false).run(&doomed.session);
        sandbox.job("INSERT INTO log VALUES (1, 3, 'U'), (2, 3, 'U')");
        apply(false).run(&sandbox.session).unwrap();
        assert_eq!(sandbox.rows("SELECT * FROM t"), ["2 3"]);
    });
}

#[test]
fn an_insert_does_not_slip_past_a_rivals_deletion() {
    let rival = |files: &Memory| merge(&mut on(files.clone()), "rival.csv", "id,seq,op\na,5,D").map(drop);
    let files = Memory::default();
    on(files.clone()).job("CREATE TABLE t (id STRING, seq INT)");
    let (shared, changes) = (files.clone(), AtomicUsize::new(0));
    let before = Box::new(move |_: &[String]| if changes.fetch_add(1, SeqCst) == 0 { rival(&shared) } else { Ok(()) });
    let mut slow = on(Watched { files, before });
    merge(&mut slow, "slow.csv", "id,seq,op\na,3,U\nb,3,U").unwrap();
    assert_eq!(slow.rows("SELECT * FROM t"), ["b 3"]);
}
