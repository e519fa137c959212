//! Compiles the pause program. It needs no library, so the target's own compiler and linker are enough.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=pause/main.rs");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["pause/main.rs", "--edition=2024", "--crate-name=pause", "--target", &env::var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.arg("-Clink-args=-nostartfiles -nostdlib -static");
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join("pause"));
    if rustc.status()?.success() { Ok(()) } else { Err("cannot compile the pause program".into()) }
}
