//! The GPU kernels, which are compiled on first use for the dtype and number of ranks at hand.

use super::cache::DiskCache;
use crate::sys::{Compiler, Cuda, Function, Grid, LoadedModule, Stream};
use parking_lot::Mutex;
use rsccl_core::{DType, Factor, ReduceOp, Result};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt::Debug;

/// Files of `kernels/` that are compiled together. It is known by its address.
pub struct Source {
    pub name: &'static str,
    /// Their text, in order. `common.cuh` comes before it.
    pub files: &'static [&'static str],
    /// Whether it is ever compiled for a dtype.
    pub takes: fn(DType) -> bool,
}

/// The dtypes that `Float` in `kernels/common.cuh` can be.
pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

/// The dtypes that `kernels/arithmetic.cuh` reduces.
pub fn is_arithmetic(dtype: DType) -> bool {
    dtype.real_part().is_none() && dtype.supports(ReduceOp::Sum)
}

/// One compilation of a source, which sees the other two fields as `kDType` and `kRanks`.
#[derive(Clone, Copy)]
pub struct Module {
    pub source: &'static Source,
    pub dtype: DType,
    pub ranks: usize,
}

/// A kernel with its grid. It takes one `#[repr(C)]` struct, by value.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub module: Module,
    pub entry: &'static CStr,
    pub grid: Grid,
}

/// As `Factor` in `kernels/arithmetic.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelFactor {
    on_host: f64,
    on_device: usize,
}

impl From<Factor> for KernelFactor {
    fn from(factor: Factor) -> Self {
        match factor {
            Factor::Host(on_host) => Self { on_host, on_device: 0 },
            Factor::Device(on_device) => Self { on_host: 0.0, on_device },
        }
    }
}

type ModuleKey = (usize, u8, usize);

impl Module {
    /// The whole of what the compiler reads.
    pub fn text(self) -> String {
        let Self { source, dtype, ranks } = self;
        enumeration("DType", DType::ALL)
            + &enumeration("ReduceOp", ReduceOp::ALL)
            + &format!("constexpr DType kDType = DType::{dtype:?};\n")
            + &format!("constexpr unsigned kRanks = {ranks};\n")
            + include_str!("../../kernels/common.cuh")
            + "#line 1\n"
            + &source.files.concat()
    }

    fn key(self) -> ModuleKey {
        (std::ptr::from_ref(self.source).addr(), self.dtype as u8, self.ranks)
    }
}

/// A C++ enumeration with the names and values of a Rust one, so that the two cannot drift.
fn enumeration(name: &str, variants: &[impl Debug]) -> String {
    let variants: Vec<_> = variants.iter().map(|variant| format!("{variant:?}")).collect();
    format!("enum class {name} : unsigned char {{ {} }};\n", variants.join(", "))
}

/// The kernels that one GPU has loaded.
pub struct Kernels {
    cuda: &'static dyn Cuda,
    compiler: &'static dyn Compiler,
    cache: DiskCache,
    /// Held while one is compiled, which does not hold up the launch of those that are loaded.
    modules: Mutex<BTreeMap<ModuleKey, LoadedModule>>,
    functions: Mutex<BTreeMap<(ModuleKey, &'static CStr), Function>>,
}

impl Kernels {
    pub fn new(cuda: &'static dyn Cuda, compiler: &'static dyn Compiler, cache: DiskCache) -> Self {
        Self { cuda, compiler, cache, modules: Mutex::default(), functions: Mutex::default() }
    }

    #[inline]
    pub fn run<T>(&self, stream: Stream, kernel: Kernel, argument: &T) -> Result<()> {
        self.cuda.run(stream, self.load(kernel)?, kernel.grid, std::ptr::from_ref(argument).cast())
    }

    /// Loads a kernel now, if it is not yet. The driver may wait for the whole device to do that.
    pub fn load(&self, Kernel { module, entry, .. }: Kernel) -> Result<Function> {
        if let Some(function) = self.functions.lock().get(&(module.key(), entry)) {
            return Ok(*function);
        }
        let function = self.cuda.function(self.load_module(module)?, entry)?;
        self.functions.lock().insert((module.key(), entry), function);
        Ok(function)
    }

    fn load_module(&self, module: Module) -> Result<LoadedModule> {
        let mut modules = self.modules.lock();
        if let Some(loaded) = modules.get(&module.key()) {
            return Ok(*loaded);
        }
        let (name, capability) = (module.source.name, self.cuda.capability());
        let image = self.cache.compile(self.compiler, name, &module.text(), capability)?;
        let loaded = self.cuda.load_module(&image)?;
        modules.insert(module.key(), loaded);
        Ok(loaded)
    }
}
