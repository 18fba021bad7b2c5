//! Serialises dredge's plan nodes for Ballista, and leaves all others to Ballista's own codec.

use super::join::{JoinExec, JoinOptions, Notes};
use super::{DredgeExec, Plan};
use crate::Resources;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::Result;
use datafusion::execution::{SessionStateDefaults, TaskContext};
use datafusion::logical_expr::ScalarUDF;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion_proto::physical_plan::{AsExecutionPlan, PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf::PhysicalPlanNode;
use dredge_common::Error;
use std::sync::{Arc, LazyLock};

/// No protobuf message starts with a zero byte. The digit is the format's version.
const MARK: &[u8] = b"\0dredge1";

/// Then the side that is hashed, and DataFusion's form of the hash join.
const JOIN_MARK: &[u8] = b"\0join1";

type ResourcesOf = dyn Fn(&TaskContext) -> Arc<Resources> + Send + Sync;

pub struct Codec {
    resources: Box<ResourcesOf>,
    ballista: BallistaPhysicalExtensionCodec,
}

impl Codec {
    /// `resources` gives what a task's decoded nodes run with.
    pub fn new(resources: impl Fn(&TaskContext) -> Arc<Resources> + Send + Sync + 'static) -> Self {
        Self { resources: Box::new(resources), ballista: BallistaPhysicalExtensionCodec::default() }
    }
}

impl std::fmt::Debug for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("dredge's codec")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        if let Some([build, outline @ ..]) = bytes.strip_prefix(JOIN_MARK) {
            let outline = PhysicalPlanNode::try_decode(outline)?.try_into_physical_plan(context, self)?;
            let join = outline.downcast_ref::<HashJoinExec>().ok_or_else(|| Error::internal("a join is damaged"))?;
            let resources = (self.resources)(context);
            let options = JoinOptions { resources, notes: Notes::default(), may_copy: [false; 2], is_hinted: false };
            return JoinExec::restored(join, inputs.to_vec(), options, usize::from(*build));
        }
        match (bytes.strip_prefix(MARK), inputs) {
            (Some(json), [child]) => Ok(DredgeExec::plan(
                serde_json::from_slice(json).map_err(Error::from)?,
                child.clone(),
                &(self.resources)(context),
            )?),
            _ => self.ballista.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Plan,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        if let Some(join) = node.downcast_ref::<JoinExec>() {
            let (outline, build) = join.outline()?;
            bytes.extend(JOIN_MARK.iter().copied().chain([build as u8]));
            return PhysicalPlanNode::try_from_physical_plan(outline, self)?.try_encode(bytes);
        }
        let Some(ours) = node.downcast_ref::<DredgeExec>() else {
            return self.ballista.try_encode(node, bytes, converter);
        };
        bytes.extend(MARK);
        Ok(serde_json::to_writer(bytes, &ours.work).map_err(Error::from)?)
    }

    /// A function travels by name, and a worker knows Spark's by it. Those of DataFusion's that have the
    /// same name, and that Spark's are built from, are marked.
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        if built_in(function.name()).is_some_and(|built_in| *built_in == *function) {
            bytes.extend(MARK);
        }
        Ok(())
    }

    fn try_decode_udf(&self, name: &str, _: &[u8]) -> Result<Arc<ScalarUDF>> {
        Ok(built_in(name).ok_or_else(|| Error::internal(format!("there is no function {name}")))?)
    }
}

fn built_in(name: &str) -> Option<Arc<ScalarUDF>> {
    static FUNCTIONS: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(SessionStateDefaults::default_scalar_functions);
    FUNCTIONS.iter().find(|function| function.name() == name).cloned()
}
