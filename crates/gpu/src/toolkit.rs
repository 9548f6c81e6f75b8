//! Finds the driver, the GPUs and what compiles kernels for them, and sets CubeCL up. Without these, CubeCL would panic.

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cudarc::driver::result as driver;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};

use crate::failure;

const INSTALL: &str = "Install the CUDA toolkit, or from conda-forge cuda-nvrtc, cuda-cudart-dev, cuda-cccl and \
                       cuda-crt-dev_linux-64. Set CUDA_PATH to the folder that holds `include` and `lib`, and put \
                       that `lib` on LD_LIBRARY_PATH";

/// Why no GPU can be used.
#[derive(Clone, Debug)]
pub enum Lack {
    /// The machine has none that works.
    Gpu(String),
    /// It has one, and kernels cannot be compiled for it.
    Toolkit(String),
}

impl fmt::Display for Lack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(cause) => formatter.write_str(cause),
            Self::Toolkit(cause) => write!(formatter, "{cause}. {INSTALL}"),
        }
    }
}

impl std::error::Error for Lack {}

/// The compute capability of each GPU, such as 90 for an H100.
pub fn find() -> Result<&'static [i32], Lack> {
    static FOUND: OnceLock<Result<Vec<i32>, Lack>> = OnceLock::new();
    let found = FOUND.get_or_init(|| {
        let capabilities = capabilities()?;
        configure(&capabilities, &compiler_version()?);
        Ok(capabilities)
    });
    found.as_deref().map_err(Lack::clone)
}

fn capabilities() -> Result<Vec<i32>, Lack> {
    // SAFETY: this loads NVIDIA's own library, as CubeCL is about to.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(Lack::Gpu("this machine has no NVIDIA driver".to_owned()));
    }
    let of_gpu = |number| {
        let gpu = driver::device::get(number)?;
        // SAFETY: the driver has just named this device.
        unsafe { Ok(10 * driver::device::get_attribute(gpu, MAJOR)? + driver::device::get_attribute(gpu, MINOR)?) }
    };
    let found = driver::init().and_then(|()| (0..driver::device::get_count()?.max(1)).map(of_gpu).collect());
    found.map_err(|error| Lack::Gpu(format!("the NVIDIA driver found no usable GPU: {:?}", error.0)))
}

fn compiler_version() -> Result<String, Lack> {
    // SAFETY: as for the driver.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(Lack::Toolkit("NVRTC, which compiles the kernels, was not found".to_owned()));
    }
    let no_toolkit = || Lack::Toolkit("CUDA's headers were not found".to_owned());
    let include = cubecl::cuda::install::cuda_path().ok_or_else(no_toolkit)?.join("include");
    // One from each package. CCCL has had a folder of its own since CUDA 13.
    for header in ["cuda_runtime.h", "cuda_bf16.h", "mma.h", "crt/host_config.h", "nv/target"] {
        if !include.join(header).exists() && !include.join("cccl").join(header).exists() {
            return Err(Lack::Toolkit(format!("CUDA's header {header} is not in {}", include.display())));
        }
    }
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library is there, and both are places for its answer.
    unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    Ok(format!("{major}.{minor}"))
}

fn configure(capabilities: &[i32], compiler: &str) {
    failure::catch_panics();
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    // With a stream for each thread, each would have its own pools of memory too.
    config.streaming.max_streams = 1;
    // CubeCL has one cache for all GPUs, and does not note which a kernel was compiled for.
    let is_uniform = capabilities.iter().all(|&capability| capability == capabilities[0]);
    let name = format!("{}-sm{}-nvrtc{compiler}", env!("KERNELS_HASH"), capabilities[0]);
    config.compilation.cache = is_uniform.then(|| cache_folder(&name)).flatten().map(CacheConfig::File);
    *CubeClRuntimeConfig::storage().lock() = Some(config.into());
}

/// `None` if it cannot be written, as in a container with a read-only home.
fn cache_folder(name: &str) -> Option<PathBuf> {
    let caches = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("rollbook/kernels").join(name);
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join("last-used"), "")).ok()?;
    Some(folder)
}
