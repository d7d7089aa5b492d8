//! Turns the ONNX files into Rust code and weights in `OUT_DIR`.

use burn_onnx::ModelGen;

fn main() {
    import("tiny.onnx");
    if cfg!(feature = "minilm") {
        println!("cargo::rerun-if-env-changed=MINILM_ONNX");
        import(&std::env::var("MINILM_ONNX").expect("MINILM_ONNX is the path of a file called model.onnx"));
    }
}

fn import(path: &str) {
    println!("cargo::rerun-if-changed={path}");
    ModelGen::new().input(path).out_dir("imported/").run_from_script();
}
