//! `evenkeel certs generate`: adds the secrets that a site lacks to its file of secrets.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use evenkeel_host::files;
use evenkeel_site::{Missing, Site, encryption};

use crate::{
    failure::{Failure, Outcome},
    output, site_files,
};

const PLAIN: &str = "secrets.yaml";
const ENCRYPTED: &str = "secrets.yaml.age";
const HEAD: &str = "# Secrets from `evenkeel certs generate`. Whoever reads them can administer the cluster.\n";

#[derive(clap::Args)]
pub struct Generate {
    /// The site's files and directories
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The file of secrets [default: secrets.yaml or secrets.yaml.age, in or beside the one PATH]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Encrypt the file with a passphrase, from EVENKEEL_PASSPHRASE, EVENKEEL_PASSPHRASE_FILE or the terminal
    #[arg(long)]
    encrypt: bool,
}

impl Generate {
    pub fn run(self) -> Outcome {
        let (old, new) = self.old_and_new_file()?;
        let found =
            old.as_ref().map(|old| site_files::read(old).with_context(|| format!("cannot read {}", old.display())));
        let found = found.transpose()?.unwrap_or_default();
        let was_encrypted = encryption::is_encrypted(&found);
        let files = site_files::gather(&[&self.paths[..], old.as_slice()].concat())?;
        let made = Site::render(&files, Missing::Warn).generate(evenkeel_agent::unix_time());
        let made = made.map_err(|problems| Failure::bad_config(&problems))?;
        made.warnings.iter().for_each(output::warn);
        let name = new.display().to_string();
        let encrypts = self.encrypt || was_encrypted;
        if made.names.is_empty() && (old.is_none() || encrypts == was_encrypted) {
            if let Some(old) = &old
                && !encrypts
            {
                make_private(old)?;
            }
            output::note("The site has all its secrets.");
            return Ok(ExitCode::SUCCESS);
        }

        let kept = site_files::opened(&name, found)?;
        let kept = evenkeel_config::text::decode(&kept)
            .map_err(|error| Failure::bad_input(format!("{name}: {}", error.message)))?;
        let gap = if kept.is_empty() {
            HEAD
        } else if kept.ends_with('\n') {
            ""
        } else {
            "\n"
        };
        let mut text = format!("{kept}{gap}{}", made.yaml.expose());
        if encrypts {
            text = encryption::encrypt(text.as_bytes(), site_files::passphrase(&name, true)?).map_err(Failure::new)?;
        }
        crate::private_file::write(&new, text.as_bytes())?;
        if let Some(plain) = &old
            && *plain != new
        {
            files::remove_file(plain)?;
        }
        for secret in &made.names {
            output::note(format_args!("made {secret}"));
        }
        output::note(if encrypts {
            format!("The secrets are in {name}, encrypted.")
        } else {
            format!("The secrets are in {name}. Keep it out of version control, or run this with --encrypt.")
        });
        if !site_files::leads_to(&self.paths, &new) {
            output::warn(format_args!(
                "the paths given do not lead to {name}: give it too, with every command for this site"
            ));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The existing file of secrets, if any, and the one to write.
    fn old_and_new_file(&self) -> Result<(Option<PathBuf>, PathBuf), Failure> {
        if let Some(output) = &self.output {
            return Ok((Some(output.clone()).filter(|path| path.exists()), output.clone()));
        }
        // Written into a shared base directory, the secrets would belong to every site.
        let [only] = &self.paths[..] else {
            return Err(Failure::bad_input(
                "with several paths, nothing says which is this site's own; nothing was changed",
            )
            .hint("name the file with --output, as in --output SITE/secrets.yaml"));
        };
        let [plain, encrypted] =
            [PLAIN, ENCRYPTED].map(|name| if only.is_dir() { only.join(name) } else { only.with_file_name(name) });
        match (plain.exists(), encrypted.exists()) {
            (true, true) => Err(Failure::bad_input(format!("both {} and {ENCRYPTED} are there", plain.display()))
                .hint("keep one of the two, or name one with --output")),
            (_, true) => Ok((Some(encrypted.clone()), encrypted)),
            (plain_exists, false) => {
                let new = if self.encrypt { encrypted } else { plain.clone() };
                Ok((if plain_exists { Some(plain) } else { None }, new))
            }
        }
    }
}

/// Version control does not keep a file's mode.
fn make_private(path: &Path) -> anyhow::Result<()> {
    let is_open = fs::metadata(path)?.permissions().mode() & 0o077 != 0;
    let outcome = if is_open { fs::set_permissions(path, fs::Permissions::from_mode(0o600)) } else { Ok(()) };
    outcome.with_context(|| format!("cannot make {} private", path.display()))
}
