//! The task nodes that the in-process runner executes also run, unchanged, on Ballista.

use crate::sandbox::Sandbox;
use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::PhysicalPlanNode;
use dredge_common::settings::Settings;
use dredge_proto::Task;
use dredge_worker::node::{self, Codec};
use futures::TryStreamExt;
use std::sync::Arc;

#[test]
fn compaction_tasks_run_once_each_on_an_executor() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t (id BIGINT)");
    (0..6).for_each(|part| _ = sandbox.job(&format!("INSERT INTO t SELECT id + {part}000 FROM range(100)")));
    let (table, resources) = (sandbox.snapshot("t"), sandbox.session.resources.clone());
    let tasks: Vec<Task> =
        table.files.chunks(2).map(|files| Task::Compact { files: files.to_vec(), tag: String::new() }).collect();
    let output = table.definition.output(&Settings::default(), "ballista").unwrap();
    let plan = node::tasks(&resources, &output, &tasks.iter().enumerate().collect::<Vec<_>>()).unwrap();

    let batches: Vec<_> = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let codec = Arc::new(Codec::new(move |_| resources.clone()));
        let config = SessionConfig::new_with_ballista().with_ballista_physical_extension_codec(codec.clone());
        let state = SessionStateBuilder::new().with_config(config.clone()).with_default_features().build();
        let url = format!(
            "http://{}",
            ballista_scheduler::standalone::new_standalone_scheduler_from_state(&state).await.unwrap()
        );
        let scheduler = SchedulerGrpcClient::connect(url.clone()).await.unwrap();
        ballista_executor::new_standalone_executor_from_state(scheduler, 2, &state).await.unwrap();
        let rows = execute_physical_plan::<PhysicalPlanNode>(
            url,
            &config.ballista_config(),
            plan,
            &*codec,
            state.session_id().into(),
            config,
        )
        .await;
        rows.unwrap().try_collect().await.unwrap()
    });

    let mut reports: Vec<_> = batches.iter().flat_map(|batch| node::reports(batch).unwrap()).collect();
    reports.sort_by_key(|(number, _)| *number);
    assert_eq!(
        reports.iter().map(|(number, outcome)| (*number, outcome.added.len())).collect::<Vec<_>>(),
        [(0, 1), (1, 1), (2, 1)]
    );
    let written = sandbox.rows(&format!("SELECT id FROM parquet.`{}/*-ballista-*`", sandbox.root("t")));
    assert_eq!(written, sandbox.rows("SELECT id FROM t"));
}
