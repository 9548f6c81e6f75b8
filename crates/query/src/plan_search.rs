//! Looking for a kind of expression in a logical plan.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};

/// Whether any part of any expression is `wanted`, in `plan`, its inputs or its subqueries.
pub(crate) fn has_expression(plan: &LogicalPlan, wanted: impl Fn(&Expr) -> bool) -> Result<bool> {
    let searched = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expression| {
            let is_found = expression.exists(|part| Ok(wanted(part)))?;
            Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })
    });
    Ok(searched? == TreeNodeRecursion::Stop)
}
