//! Serialises dredge's plan node for Ballista, and leaves all others to Ballista's own codec.

use super::{DredgeExec, Plan};
use crate::Resources;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::Result;
use datafusion::execution::{SessionStateDefaults, TaskContext};
use datafusion::logical_expr::ScalarUDF;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use dredge_common::Error;
use std::sync::Arc;

/// No protobuf message starts with a zero byte. The digit is the format's version.
const MARK: &[u8] = b"\0dredge1";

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
    SessionStateDefaults::default_scalar_functions().into_iter().find(|function| function.name() == name)
}
