//! Serialises dredge's plan node for Ballista, and leaves all others to Ballista's own codec.

use super::{DredgeExec, Plan};
use crate::Resources;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use dredge_common::Error;
use std::sync::Arc;

/// No protobuf message starts with a zero byte. The digit is the format's version.
const MARK: &[u8] = b"\0dredge1";

#[derive(Debug)]
pub struct Codec {
    /// What decoded nodes run with.
    resources: Arc<Resources>,
    ballista: BallistaPhysicalExtensionCodec,
}

impl Codec {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { resources, ballista: BallistaPhysicalExtensionCodec::default() }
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
                &self.resources,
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
}
