//! A committed file, as its marker describes it.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{max, max_string, min, min_string};
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};

/// A committed file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// Its published name within the store.
    pub path: String,
    pub(crate) attempt_path: String,
    /// Its size in bytes.
    pub size: usize,
    pub(crate) sha256: String,
    /// What its rows lie within.
    #[serde(default)]
    pub bounds: Bounds,
}

/// The least and the greatest value of the columns that let a query pass over a file without opening it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    /// `None` if it has no such value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<[i64; 2]>,
    /// The least and the greatest rollout id. Ids begin with their run and step, so this serves the tables that have no `step`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout_id: Option<[String; 2]>,
}

impl File {
    /// The table that it belongs to, if any.
    pub fn table(&self) -> Option<&str> {
        self.path.strip_prefix("tables/")?.split('/').next()
    }

    #[doc(hidden)]
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    /// The run whose tokenizer it is, if it is one.
    pub fn tokenizer_of(&self) -> Option<&str> {
        self.path.strip_prefix("policies/")?.strip_suffix("/base/tokenizer.json")
    }
}

impl Bounds {
    pub(crate) fn of(rows: &RecordBatch) -> Self {
        let steps = rows.column_by_name("step").and_then(|column| column.as_primitive_opt::<Int64Type>());
        let ids = rows.column_by_name("rollout_id").and_then(|column| column.as_string_opt::<i32>());
        Self {
            step: steps.and_then(|steps| Some([min(steps)?, max(steps)?])),
            rollout_id: ids.and_then(|ids| Some([min_string(ids)?.to_owned(), max_string(ids)?.to_owned()])),
        }
    }

    pub(crate) fn with(self, other: Self) -> Self {
        fn widest<T: Ord>(a: Option<[T; 2]>, b: Option<[T; 2]>) -> Option<[T; 2]> {
            a.into_iter()
                .chain(b)
                .reduce(|[low, high], [other_low, other_high]| [low.min(other_low), high.max(other_high)])
        }
        Self { step: widest(self.step, other.step), rollout_id: widest(self.rollout_id, other.rollout_id) }
    }
}
