//! Long chains of `and` or `or`. The engine names every subtree in full, so planning one takes the square of its length.

use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, Value, VisitMut, VisitorMut};

/// A chain up to this long is left as it was written.
const SHORT: usize = 64;

/// Regroups each long chain as a balanced tree, with its operands in the same order.
pub(crate) fn balance(statement: &mut Statement) {
    if let Statement::Statement(statement) = statement {
        _ = statement.visit(&mut Balancer);
    }
}

struct Balancer;

impl VisitorMut for Balancer {
    type Break = ();

    fn pre_visit_expr(&mut self, chain: &mut Expr) -> ControlFlow<()> {
        if let Expr::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } = chain {
            let op = op.clone();
            if std::iter::successors(Some(&*chain), |link| left_of(link, &op)).nth(SHORT).is_some() {
                let taken = std::mem::replace(chain, Expr::value(Value::Null));
                *chain = tree(operands(taken, &op), &op);
            }
        }
        ControlFlow::Continue(())
    }
}

fn left_of<'e>(link: &'e Expr, wanted: &BinaryOperator) -> Option<&'e Expr> {
    match link {
        Expr::BinaryOp { left, op, .. } if op == wanted => Some(left),
        _ => None,
    }
}

fn operands(mut chain: Expr, wanted: &BinaryOperator) -> Vec<Expr> {
    let mut found = Vec::new();
    loop {
        match chain {
            Expr::BinaryOp { left, op, right } if op == *wanted => {
                found.push(*right);
                chain = *left;
            }
            first => {
                found.push(first);
                found.reverse();
                return found;
            }
        }
    }
}

fn tree(mut operands: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if operands.len() == 1 {
        return operands.remove(0);
    }
    let later = operands.split_off(operands.len() / 2);
    Expr::BinaryOp { left: Box::new(tree(operands, op)), op: op.clone(), right: Box::new(tree(later, op)) }
}
