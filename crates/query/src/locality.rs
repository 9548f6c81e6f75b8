//! Whether a script treats each group of rollouts on its own, so that it gives the same rows on many steps as on each alone.
//!
//! The plan is read from its tables up. Whatever is not known to keep groups apart is taken to mix them. That holds to the last
//! bit: a window sorts its rows, ties in a sort fall as all its rows decide, and a sum follows its order. So a window passes only
//! where its rows are sorted already, and an aggregate that follows its rows' order only where that order is steady.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};

use crate::plan_search::has_expression;

/// What a column is known to hold, in every row.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Rollout,
    Group,
    Task,
    /// The name or the version of the one reward that the script sees.
    Reward,
}

/// What each row of a relation depends on.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Nothing,
    /// A stage sees only the tasks that its rollouts attempt, so these must be joined to those.
    OneTask,
    OneGroup,
}

struct Relation {
    source: Source,
    /// Each column has one.
    keys: Vec<Option<Key>>,
    /// Whether its rows follow those of `rollouts`, whose groups come in the order of their ids.
    is_in_order: bool,
    /// Whether the rows of one source keep their order among themselves, wherever the batches are cut.
    is_steady: bool,
}

const OF_ROLLOUTS: [&str; 8] =
    ["rollouts", "messages", "tool_calls", "turns", "routes", "rewards", "current_rewards", "verdicts"];

/// `plan` is optimised, and reads plain tables.
pub(crate) fn keeps_groups_apart(plan: &LogicalPlan, sees_one_reward: bool) -> bool {
    if has_expression(plan, is_subquery).unwrap_or(true) {
        return false;
    }
    let id = plan.schema().index_of_column_by_name(None, "rollout_id");
    read(plan, sees_one_reward)
        .zip(id)
        .is_some_and(|(result, id)| result.source == Source::OneGroup && result.keys[id] == Some(Key::Rollout))
}

impl Relation {
    fn key(&self, schema: &DFSchema, expression: &Expr) -> Option<Key> {
        match expression {
            Expr::Alias(alias) => self.key(schema, &alias.expr),
            Expr::Column(column) => self.keys[schema.maybe_index_of_column(column)?],
            _ => None,
        }
    }

    /// Whether rows that agree in `expressions` have one source.
    fn is_parted_by(&self, schema: &DFSchema, expressions: &[Expr]) -> bool {
        let mut keys = expressions.iter().filter_map(|expression| self.key(schema, expression));
        self.source == Source::Nothing
            || keys.any(|key| match self.source {
                Source::OneTask => key == Key::Task,
                _ => matches!(key, Key::Rollout | Key::Group),
            })
    }
}

fn is_subquery(part: &Expr) -> bool {
    matches!(part, Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_) | Expr::SetComparison(_))
}

fn ignores_order(aggregate: &Expr) -> bool {
    let Expr::AggregateFunction(function) = aggregate.clone().unalias_nested().data else { return false };
    matches!(function.func.name(), "count" | "min" | "max" | "bool_and" | "bool_or")
}

fn read(plan: &LogicalPlan, sees_one_reward: bool) -> Option<Relation> {
    let relation = |input: &LogicalPlan| read(input, sees_one_reward);
    let mut found = match plan {
        LogicalPlan::EmptyRelation(_) | LogicalPlan::Values(_) => {
            Relation { source: Source::Nothing, keys: Vec::new(), is_in_order: false, is_steady: true }
        }
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
            let source = match scan.table_name.table() {
                "tasks" => Source::OneTask,
                table => OF_ROLLOUTS.contains(&table).then_some(Source::OneGroup)?,
            };
            let keys = plan.schema().fields().iter().map(|field| match field.name().as_str() {
                "rollout_id" => Some(Key::Rollout),
                "group_id" => Some(Key::Group),
                "task_id" => Some(Key::Task),
                "reward_name" | "reward_version" if sees_one_reward => Some(Key::Reward),
                _ => None,
            });
            Relation {
                source,
                keys: keys.collect(),
                is_in_order: scan.table_name.table() == "rollouts",
                is_steady: true,
            }
        }
        LogicalPlan::SubqueryAlias(alias) => relation(&alias.input)?,
        LogicalPlan::Filter(filter) => relation(&filter.input)?,
        LogicalPlan::Projection(projection) => {
            let input = relation(&projection.input)?;
            Relation {
                keys: projection.expr.iter().map(|column| input.key(projection.input.schema(), column)).collect(),
                ..input
            }
        }
        LogicalPlan::Aggregate(aggregate) => {
            let input = relation(&aggregate.input)?;
            let is_plain = !aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
            (is_plain && input.is_parted_by(aggregate.input.schema(), &aggregate.group_expr)).then_some(())?;
            (input.is_steady || aggregate.aggr_expr.iter().all(ignores_order)).then_some(())?;
            let keys = aggregate.group_expr.iter().map(|key| input.key(aggregate.input.schema(), key)).collect();
            Relation { keys, is_in_order: false, ..input }
        }
        LogicalPlan::Window(window) => {
            let input = relation(&window.input)?;
            let is_parted = |expression: &Expr| {
                let Expr::WindowFunction(function) = expression.clone().unalias_nested().data else { return false };
                let mut keys = function.params.partition_by.iter().map(|key| input.key(window.input.schema(), key));
                function.params.order_by.is_empty()
                    && keys.next() == Some(Some(Key::Group))
                    && keys.all(|key| key == Some(Key::Reward))
            };
            (input.is_in_order && input.is_steady && window.window_expr.iter().all(is_parted)).then_some(input)?
        }
        LogicalPlan::Unnest(unnest) => {
            let input = relation(&unnest.input)?;
            Relation { keys: unnest.dependency_indices.iter().map(|&column| input.keys[column]).collect(), ..input }
        }
        LogicalPlan::Union(union) => {
            let inputs = union.inputs.iter().map(|input| relation(input).filter(|own| own.source == Source::OneGroup));
            inputs.collect::<Option<Vec<_>>>()?.into_iter().reduce(|all, next| {
                let keys = all.keys.into_iter().zip(next.keys).map(|(one, other)| one.filter(|_| one == other));
                Relation { keys: keys.collect(), is_in_order: false, is_steady: false, ..next }
            })?
        }
        LogicalPlan::Join(join) => joined(join, relation(&join.left)?, relation(&join.right)?)?,
        _ => return None,
    };
    found.keys.resize(plan.schema().fields().len(), None);
    Some(found)
}

fn joined(join: &Join, left: Relation, right: Relation) -> Option<Relation> {
    use JoinType::*;
    use Source::*;
    let is_on = |wanted: &[Key]| {
        join.on.iter().any(|(one, other)| {
            let key = left.key(join.left.schema(), one);
            key == right.key(join.right.schema(), other) && key.is_some_and(|key| wanted.contains(&key))
        })
    };
    let follows_left = matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark);
    let follows_right = matches!(join.join_type, Inner | Right | RightSemi | RightAnti | RightMark);
    let source = match (left.source, right.source) {
        (Nothing, Nothing) => Nothing,
        (source, Nothing) if follows_left => source,
        (Nothing, source) if follows_right => source,
        (OneTask, OneTask) if is_on(&[Key::Task]) => OneTask,
        (OneGroup, OneGroup) if is_on(&[Key::Rollout, Key::Group]) => OneGroup,
        (OneGroup, OneTask) if follows_left && is_on(&[Key::Task]) => OneGroup,
        (OneTask, OneGroup) if follows_right && is_on(&[Key::Task]) => OneGroup,
        _ => return None,
    };
    // An inner hash join goes through its right side row by row. Other joins give some rows at the end of each batch.
    let goes_row_by_row = join.join_type == Inner && !join.on.is_empty();
    let is_in_order = goes_row_by_row && right.is_in_order;
    let is_steady = goes_row_by_row && left.is_steady && right.is_steady;
    // A side that may find no partner has nulls for its keys.
    let unknown = |side: &Relation| vec![None; side.keys.len()];
    let keys = match join.join_type {
        Inner => [left.keys, right.keys].concat(),
        Left | LeftSemi | LeftAnti | LeftMark => left.keys,
        Right => [unknown(&left), right.keys].concat(),
        RightSemi | RightAnti | RightMark => right.keys,
        Full => Vec::new(),
    };
    Some(Relation { source, keys, is_in_order, is_steady })
}
