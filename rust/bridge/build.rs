//! Compiles the engine's half of the cxx bridge, and embeds the C++ files that a shim needs to call
//! this very engine. Nothing here depends on torch.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SERVICES: &str = "../../cpp_shim/services.h";

fn main() -> io::Result<()> {
    let services = Path::new(SERVICES);
    let mut build = cxx_build::bridge("src/ffi.rs");
    build.include(services.with_file_name("")).std("c++20").compile("rsccl_bridge");
    println!("cargo::rerun-if-changed=src/ffi.rs");
    println!("cargo::rerun-if-changed={SERVICES}");
    // A shim asks for the engine by this name, and so gets the one that Python has loaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,librsccl_engine.so");

    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let generated = |path| fs::read_to_string(out.join("cxxbridge").join(path));
    let cxx_header = PathBuf::from(env::var_os("DEP_CXXBRIDGE1_HEADER").unwrap());
    let cxx_source = fs::read_to_string(cxx_header.with_file_name("../src/cxx.cc"))?;
    let bindings = [
        ("rust/cxx.h", fs::read_to_string(cxx_header)?),
        ("cxx.cc", cxx_source.replace("../include/cxx.h", "rust/cxx.h")),
        ("rsccl-bridge/src/ffi.rs.h", generated("include/rsccl-bridge/src/ffi.rs.h")?),
        ("ffi.rs.cc", generated("sources/rsccl-bridge/src/ffi.rs.cc")?),
    ];
    let mut hasher = DefaultHasher::new();
    (&bindings, fs::read(services)?).hash(&mut hasher);
    println!("cargo::rustc-env=INTERFACE={:016x}", hasher.finish());
    fs::write(out.join("bindings.rs"), format!("{bindings:?}"))
}
