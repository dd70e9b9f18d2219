//! Compiles `cpp_shim/` against the torch in `RSCCL_TORCH_DIR`, or else the one that Python finds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn ask_python(code: &str, wanted: &str) -> PathBuf {
    let python = variable("PYO3_PYTHON").unwrap_or_else(|| "python3".into());
    match Command::new(&python).args(["-c", code]).output() {
        Ok(output) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).trim().into()
        }
        _ => panic!("{python} could not find {wanted}"),
    }
}

/// Such as "2.11.0", without the build's local label.
fn torch_version(torch: &Path) -> String {
    let file = torch.join("version.py");
    println!("cargo::rerun-if-changed={}", file.display());
    let text = fs::read_to_string(&file).expect("the torch folder has no version.py");
    let line = text.lines().find(|line| line.starts_with("__version__"));
    let version = line.and_then(|line| line.split(['\'', '"', '+']).nth(1));
    version.expect("torch's version.py names no version").into()
}

/// One file that includes all of the shim, because most of a compilation goes on torch's headers.
fn unite(shim: &Path) -> PathBuf {
    let files = fs::read_dir(shim).expect("cpp_shim is missing").flatten().map(|e| e.file_name());
    let mut sources: Vec<_> = files.filter_map(|name| name.into_string().ok()).collect();
    sources.retain(|name| name.ends_with(".cpp"));
    sources.sort();
    let united = PathBuf::from(env::var("OUT_DIR").unwrap()).join("shim.cpp");
    let includes: String = sources.iter().map(|name| format!("#include \"{name}\"\n")).collect();
    fs::write(&united, includes).unwrap();
    united
}

fn main() {
    let torch = variable("RSCCL_TORCH_DIR").map(PathBuf::from).unwrap_or_else(|| {
        let code =
            "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)";
        ask_python(code, "torch; install it, or name its folder in RSCCL_TORCH_DIR")
    });
    let headers =
        ask_python("import sysconfig; print(sysconfig.get_path('include'))", "its headers");
    assert!(
        headers.join("Python.h").exists(),
        "Python.h is not in {}; install Python's headers (python3-dev on Debian and Ubuntu)",
        headers.display()
    );
    println!("cargo::rustc-env=RSCCL_TORCH_VERSION={}", torch_version(&torch));

    let shim = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../cpp_shim");
    let mut build = cxx_build::bridge("src/ffi.rs");
    for include in [torch.join("include"), torch.join("include/torch/csrc/api/include"), headers] {
        build.flag("-isystem").flag(include);
    }
    build.include(&shim).file(unite(&shim)).std("c++20").debug(false);
    build.flag("-fvisibility=hidden").flag("-Wno-missing-field-initializers");
    build.define("NDEBUG", None).compile("rsccl_shim");

    println!("cargo::rerun-if-changed=src/ffi.rs");
    println!("cargo::rerun-if-changed={}", shim.display());
    // No run path: torch is imported first, so its libraries are loaded already.
    println!("cargo::rustc-link-search=native={}", torch.join("lib").display());
    for library in ["c10", "torch_cpu", "torch_python"] {
        println!("cargo::rustc-link-lib=dylib={library}");
    }
}
