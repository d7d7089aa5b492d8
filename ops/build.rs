//! Builds the empty libraries by which Burn finds NVRTC and NCCL. `src/devices/libraries.rs` has the reason.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
        for (name, version) in [("libnccl.so", 2), ("libnvrtc.so", 12), ("libnvrtc.so", 13)] {
            let mut compiler = cc::Build::new().get_compiler().to_command();
            compiler.args([
                "-shared",
                "-nostdlib",
                "-x",
                "c",
                "/dev/null",
                &format!("-Wl,-soname,{name},-F,{name}.{version}"),
            ]);
            compiler.arg("-o").arg(folder.join(format!("to-{name}.{version}")));
            assert!(compiler.status().unwrap().success(), "the C compiler has failed");
        }
    }
}
