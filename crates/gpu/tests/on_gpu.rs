//! Tests that need a GPU, or `.ci/with-emulated-gpu`. Like the binary's, they have `gpu::` in their names.

#![allow(clippy::unwrap_used)]

#[path = "../../model/tests/reference/mod.rs"]
mod reference;
#[path = "../../../tests/support.rs"]
mod support;

mod gpu {
    mod kernels;
    mod reference_models;
}
