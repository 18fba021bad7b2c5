//! A lambda's parameters are numbered after the columns of its node's input. DataFusion's rules that move an
//! expression to another input do not number them again, so those rules leave a plan with lambdas alone.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::{HigherOrderFunctionExpr, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use std::sync::Arc;

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

#[derive(Debug)]
struct WithoutLambdas(Rule);

pub fn sparing(rules: Vec<Rule>) -> Vec<Rule> {
    let moves = |rule: &Rule| ["ProjectionPushdown", "FilterPushdown"].iter().any(|name| rule.name().starts_with(name));
    rules.into_iter().map(|rule| if moves(&rule) { Arc::new(WithoutLambdas(rule)) as Rule } else { rule }).collect()
}

impl PhysicalOptimizerRule for WithoutLambdas {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let mut find = |expr: &Arc<dyn PhysicalExpr>| {
            let is_found = expr.exists(|part| Ok(part.downcast_ref::<HigherOrderFunctionExpr>().is_some()))?;
            Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        };
        match plan.apply(|node| node.apply_expressions(&mut find))? {
            TreeNodeRecursion::Stop => Ok(plan),
            _ => self.0.optimize(plan, config),
        }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
