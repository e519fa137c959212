//! The command line: parse, call, print.

mod cli;
mod cluster;
mod commands;
mod confirm;
mod content;
mod failure;
mod fleet;
mod listing;
mod output;
mod private_file;
mod progress;
mod session;
mod site_files;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_libc;
mod volumes;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_libc::use_built_in_name_services();
    let (command, verbosity) = cli::parse();
    output::set_verbosity(verbosity);
    command.run().unwrap_or_else(failure::Failure::report)
}
