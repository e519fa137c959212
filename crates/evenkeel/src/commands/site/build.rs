//! `evenkeel site build`: one file for each node.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use base64::{prelude::BASE64_STANDARD, write::EncoderWriter};
use evenkeel_host::files;
use evenkeel_plan::site::{
    bootstrap,
    script::{self, Binary},
};
use url::Url;

use super::{Paths, Upload};
use crate::{
    commands::{config::refusal, fetch::SourceFlags},
    failure::Outcome,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    site: Paths,
    /// The directory for the files, NAME.sh for each node
    #[arg(long, value_name = "FOLDER")]
    output: PathBuf,
    /// Also write each as cloud-init's user data, NAME.user-data
    #[arg(long)]
    cloud_init: bool,
    #[command(flatten)]
    source: SourceFlags,
    /// The evenkeel for the hosts, of this same version [default: this one]
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where the hosts download that very binary, so that the files are small
    #[arg(long = "program-url", value_name = "URL", value_parser = web_address)]
    binary_url: Option<Url>,
}

fn web_address(text: &str) -> Result<Url, &'static str> {
    Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or("give https://HOST/PATH")
}

impl Args {
    pub fn run(self) -> Outcome {
        let (site, hosts) = self.site.load()?;
        let (binaries, bundle) = super::binaries(&self.source)?;
        let own = Upload::binary(self.binary.as_deref())?;
        let instructions_for_hosts = bootstrap::instructions_for_hosts(&site.config, &hosts, binaries)
            .map_err(|problems| refusal(problems, &site.origins))?;
        let binary = self.binary_url.as_ref().map_or(Binary::Attached(own.payload), |url| Binary::At(url, own.payload));
        if !self.output.is_dir() {
            files::ensure_dir(&self.output, 0o700)?;
        }
        for (host, mut instructions) in hosts.iter().zip(instructions_for_hosts) {
            if let Some(bootstrap) = &mut instructions.bootstrap {
                bootstrap.content = site.content.clone();
            }
            let bundle = if instructions.bootstrap.is_some() { bundle.as_ref() } else { None };
            let head = script::head(&instructions, binary, bundle.map_or(0, |bundle| bundle.payload.size));
            let head = head.context("cannot write the config")?;
            let named = |ending| self.output.join(format!("{}.{ending}", host.name.as_deref().unwrap_or("node")));
            files::replace(&named("sh"), 0o700, |file| {
                file.write_all(head.as_bytes())?;
                if let Some(bundle) = bundle {
                    bundle.copy_to(file)?;
                }
                if self.binary_url.is_none() {
                    own.copy_to(file)?;
                }
                Ok(())
            })?;
            if self.cloud_init {
                files::replace(&named("user-data"), 0o600, |file| write_user_data(&named("sh"), file))?;
            }
            let first = if instructions.bootstrap.is_some() { "first " } else { "" };
            output::note(format_args!("{}: the {first}{}", named("sh").display(), host.role));
        }
        output::note(
            "Run each as root on its host, in any order. They hold secrets: the first one, all of the site's.",
        );
        Ok(ExitCode::SUCCESS)
    }
}

fn write_user_data(built: &Path, file: &mut File) -> io::Result<()> {
    file.write_all(script::USER_DATA.as_bytes())?;
    let mut encoder = EncoderWriter::new(BufWriter::new(file), &BASE64_STANDARD);
    io::copy(&mut File::open(built)?, &mut encoder)?;
    let mut file = encoder.finish()?;
    file.write_all(b"\n").and_then(|()| file.flush())
}
