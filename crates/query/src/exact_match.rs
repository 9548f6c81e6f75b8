//! `exact_match`, which is planned as `field_match(...) = 1`, so that a query that asks for both parses each answer once.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::{DataType, Field, Float64Type};
use datafusion::common::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, lit};

/// It holds `field_match`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExactMatch(pub ScalarUDF);

impl ScalarUDFImpl for ExactMatch {
    fn name(&self) -> &str {
        "exact_match"
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn simplify(&self, args: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(ExprSimplifyResult::Simplified(self.0.call(args).eq(lit(1.0))))
    }

    /// Constants are folded before anything is simplified.
    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = args.number_rows;
        let return_field = Arc::new(Field::new("share", DataType::Float64, true));
        let shares = self.0.invoke_with_args(ScalarFunctionArgs { return_field, ..args })?.into_array(rows)?;
        let is_exact = BooleanArray::from_unary(shares.as_primitive::<Float64Type>(), |share| share == 1.0);
        Ok(ColumnarValue::Array(Arc::new(is_exact)))
    }
}
