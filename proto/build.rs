//! Compiles the gRPC API, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=api.proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(["api.proto"], ["."])?)?)
}
