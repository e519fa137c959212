//! Developer commands. Each installs what it needs, and uses sudo only for that, the lab and the VM's disk.

mod bench;
mod cargo;
mod conformance;
mod demo;
mod dist;
mod firewalls;
mod image;
mod machine;
mod released;
mod scale;
mod shell;
mod supplies;
mod test;
mod upstream;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "evenkeel's developer commands")]
enum Task {
    /// Bring up a cluster in the lab and run a pod in it
    Demo,
    /// Run the tests
    Test(test::Args),
    /// Prepare what the tests need, and print their environment for a shell to evaluate
    Env,
    /// Make the static binary's tarball, Debian package and RPM, in target/dist
    Dist(dist::Args),
    /// Measure the speed goals, and fail if one is missed
    Bench(bench::Args),
    /// Measure a controller with 5,000 Nodes, and the overlay on 200 hosts
    Scale(scale::Args),
    /// Run upstream's conformance suite against a lab; it needs the internet
    Conformance(conformance::Args),
    /// Run a node through its life on a stock Debian with cgroup v2, and under SELinux, in an emulated machine
    Vm(vm::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test(args) => args.run(),
        Task::Env => test::print_environment(),
        Task::Dist(args) => args.run(),
        Task::Bench(args) => args.run(),
        Task::Scale(args) => args.run(),
        Task::Conformance(args) => args.run(),
        Task::Vm(args) => args.run(),
    };
    if let Err(error) = result {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
