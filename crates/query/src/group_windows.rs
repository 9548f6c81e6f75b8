//! Aggregates over small groups, such as `avg(reward) over (partition by group_id)`, of which advantages are made.
//!
//! DataFusion makes a batch, an accumulator and an array for each group and aggregate, which costs far more than eight
//! numbers do. This operator applies the same kernels to the same runs of rows, so its results have the same bits.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch};
use arrow::compute::{concat_batches, max, min, partition, sum};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, WindowExpr};
use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, apply_expression_roots};
use datafusion::prelude::DataFrame;
use futures::{TryStreamExt, stream};

use crate::plan_search::has_expression;

pub(crate) const NAME: &str = "GroupWindows";

type Expression = Arc<dyn PhysicalExpr>;

/// Plans `frame`, with the operator wherever it can do all of a window's work.
pub(crate) async fn plan_with_group_windows(frame: DataFrame) -> Result<Arc<dyn ExecutionPlan>> {
    let (state, logical) = frame.into_parts();
    let logical = state.optimize(&logical)?;
    let plan = state.query_planner().create_physical_plan(&logical, &state).await?;
    // A physical plan does not tell which of its windows have a `filter`.
    let is_filtered = |part: &Expr| matches!(part, Expr::WindowFunction(window) if window.params.filter.is_some());
    if has_expression(&logical, is_filtered)? {
        return Ok(plan);
    }
    let replaced = plan.transform_up(|node| {
        Ok(match node.downcast_ref().and_then(GroupWindows::instead_of) {
            Some(windows) => Transformed::yes(Arc::new(windows) as _),
            None => Transformed::no(node),
        })
    });
    Ok(replaced?.data)
}

#[derive(Clone, Copy, Debug)]
enum Function {
    Count,
    OfDoubles(fn(&Float64Array) -> Option<f64>),
}

#[derive(Clone, Debug)]
struct Aggregate {
    function: Function,
    argument: Expression,
}

impl Aggregate {
    fn of(window: &dyn WindowExpr, input: &Schema) -> Option<Self> {
        let plain: &PlainAggregateWindowExpr = window.as_any().downcast_ref()?;
        let aggregate = plain.get_aggregate_expr();
        let [argument] = aggregate.expressions().try_into().ok()?;
        let frame = plain.get_window_frame();
        if !frame.start_bound.is_unbounded() || !frame.end_bound.is_unbounded() || aggregate.is_distinct() {
            return None;
        }
        // DataFusion's sums start from 0, which turns −0 into 0.
        let function = match (aggregate.fun().name(), argument.data_type(input).ok()?) {
            ("count", kind) if kind.is_numeric() => Function::Count,
            ("min", DataType::Float64) => Function::OfDoubles(min),
            ("max", DataType::Float64) => Function::OfDoubles(max),
            ("sum", DataType::Float64) => Function::OfDoubles(|values| Some(0.0 + sum(values)?)),
            ("avg", DataType::Float64) => {
                Function::OfDoubles(|values| Some((0.0 + sum(values)?) / count(values) as f64))
            }
            _ => return None,
        };
        Some(Self { function, argument })
    }

    /// Gives each row its group's result.
    fn column(&self, rows: &RecordBatch, groups: &[Range<usize>]) -> Result<ArrayRef> {
        let values = self.argument.evaluate(rows)?.into_array(rows.num_rows())?;
        Ok(match self.function {
            Function::Count => {
                let counted = |group: &Range<usize>| group.clone().filter(|&row| values.is_valid(row)).count() as i64;
                let counts = groups.iter().flat_map(|group| std::iter::repeat_n(counted(group), group.len()));
                Arc::new(Int64Array::from_iter_values(Vec::from_iter(counts)))
            }
            Function::OfDoubles(function) => {
                let values: &Float64Array = values.as_primitive();
                let mut results = Float64Array::builder(values.len());
                for group in groups {
                    match function(&values.slice(group.start, group.len())) {
                        Some(result) => results.append_value_n(result, group.len()),
                        None => results.append_nulls(group.len()),
                    }
                }
                Arc::new(results.finish())
            }
        })
    }
}

fn count(values: &Float64Array) -> usize {
    values.len() - values.null_count()
}

#[derive(Clone, Debug)]
struct GroupWindows {
    input: Arc<dyn ExecutionPlan>,
    keys: Vec<Expression>,
    aggregates: Vec<Aggregate>,
    properties: Arc<PlanProperties>,
}

impl GroupWindows {
    fn instead_of(window: &WindowAggExec) -> Option<Self> {
        let input = window.input().clone();
        let schema = input.schema();
        let keys = Vec::from_iter(window.partition_by_sort_keys().ok()?.into_iter().map(|key| key.expr));
        let are_texts = keys.iter().all(|key| key.data_type(&schema).is_ok_and(|kind| kind.is_string()));
        let aggregates = window.window_expr().iter().map(|each| Aggregate::of(each.as_ref(), &schema));
        let aggregates = aggregates.collect::<Option<_>>().filter(|_| are_texts && !keys.is_empty())?;
        Some(Self { input, keys, aggregates, properties: window.properties().clone() })
    }

    fn with_aggregates(&self, batches: &[RecordBatch]) -> Result<Option<RecordBatch>> {
        let rows = concat_batches(&self.input.schema(), batches)?;
        if rows.num_rows() == 0 {
            return Ok(None);
        }
        let keys = self.keys.iter().map(|key| key.evaluate(&rows)?.into_array(rows.num_rows()));
        let groups = partition(&keys.collect::<Result<Vec<_>>>()?)?.ranges();
        let mut columns = rows.columns().to_vec();
        for aggregate in &self.aggregates {
            columns.push(aggregate.column(&rows, &groups)?);
        }
        Ok(Some(RecordBatch::try_new(self.schema(), columns)?))
    }
}

impl DisplayAs for GroupWindows {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(NAME)
    }
}

impl ExecutionPlan for GroupWindows {
    fn name(&self) -> &str {
        NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let arguments = self.aggregates.iter().map(|aggregate| &aggregate.argument);
        apply_expression_roots(self.keys.iter().chain(arguments).cloned(), visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children[0].clone(), ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let input = self.input.execute(partition, task)?;
        let windows = self.clone();
        let rows = stream::once(async move { windows.with_aggregates(&collect(input).await?) });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows.try_filter_map(async |rows| Ok(rows)))))
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;
    use datafusion::prelude::{SessionConfig, SessionContext};

    use super::*;

    /// Groups of one to forty rows. Some have nulls, some only nulls or −0, and some a NaN or an infinity.
    fn rows() -> RecordBatch {
        let members = (0..120usize).flat_map(|group| (0..=group % 40).map(move |member| (group, member)));
        let value = |(group, member): (usize, usize)| match (group % 7, member % 5) {
            (0, _) | (1, 2) => None,
            (2, _) => Some(-0.0),
            (3, 4) => Some([f64::NAN, f64::INFINITY, f64::NEG_INFINITY][group % 3]),
            _ => Some(((31 * group + member) as f64).sin() * 10f64.powi(member as i32 % 9)),
        };
        let ids = StringArray::from_iter(members.clone().map(|(group, _)| (group > 3).then(|| group.to_string())));
        let values = Float64Array::from_iter(members.map(value));
        RecordBatch::try_from_iter([("id", Arc::new(ids) as ArrayRef), ("x", Arc::new(values))]).unwrap()
    }

    #[test]
    fn it_gives_the_bits_that_datafusion_does_and_leaves_other_windows_alone() {
        let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        context.register_batch("t", rows()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for (columns, is_replaced) in [
            ("count(*) over w, count(x) over w, min(x) over w, max(abs(x)) over w, sum(x) over w, avg(x) over w", true),
            ("avg(x) over (partition by id, left(id, 1))", true),
            ("sum(x) over (partition by id order by x rows between unbounded preceding and unbounded following)", true),
            ("sum(x) over (partition by id order by x)", false),
            ("sum(x) over (partition by id rows between current row and unbounded following)", false),
            ("sum(x) filter (where x > 0) over w", false),
            ("count(distinct x) over w", false),
            ("avg(x) over w, stddev(x) over w", false),
            ("avg(x) over ()", false),
        ] {
            let sql = format!("select id, {columns} from t window w as (partition by id)");
            let frame = runtime.block_on(context.sql(&sql)).unwrap();
            let plans =
                [runtime.block_on(frame.create_physical_plan()), runtime.block_on(plan_with_group_windows(frame))];
            let [theirs, ours] = plans.map(|plan| {
                let plan = plan.unwrap();
                let batches = runtime.block_on(async { collect(plan.execute(0, context.task_ctx())?).await }).unwrap();
                (
                    plan.exists(|node| Ok(node.name() == NAME)).unwrap(),
                    concat_batches(&plan.schema(), &batches).unwrap(),
                )
            });
            // Arrow compares floats by their bytes.
            assert_eq!(ours, (is_replaced, theirs.1), "{sql}");
        }
    }
}
