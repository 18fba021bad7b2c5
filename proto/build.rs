//! Compiles the gRPC APIs, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for (files, is_served) in [(&["api.proto", "leader.proto"][..], true), (&["etcd.proto"], false)] {
        files.iter().for_each(|file| println!("cargo:rerun-if-changed={file}"));
        tonic_prost_build::configure().build_server(is_served).compile_fds(protox::compile(files, ["."])?)?;
    }
    Ok(())
}
