//! Hashes the kernels' source. CubeCL's cache knows a kernel only by its name, so each version needs its own folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

fn hash(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if !path.is_dir() {
        return std::fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let mut paths = std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash(path, hasher))
}

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // The lock file stands for burn's kernels.
    for path in ["src", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
        hash(Path::new(path), &mut hasher)?;
    }
    println!("cargo::rustc-env=KERNELS_HASH={:016x}", hasher.finish());
    Ok(())
}
