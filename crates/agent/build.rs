//! Compiles the few etcd and CRI calls that the agent makes, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["etcd.proto", "cri.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(descriptors)?)
}
