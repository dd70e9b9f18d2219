fn main() {
    // Where pip puts NCCL and NVRTC, seen from rsccl/_lib. Without torch nothing else loads them.
    let folders =
        ["nccl", "cu13", "cuda_nvrtc"].map(|name| format!("$ORIGIN/../../nvidia/{name}/lib"));
    println!("cargo::rustc-link-arg-cdylib=-Wl,--enable-new-dtags,-rpath,{}", folders.join(":"));
    // Not NCCL's name, so that a program which links to NCCL still loads it, and dlopen finds it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,librsccl_nccl.so");
    // Its threads outlive a dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
