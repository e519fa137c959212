//! The RPM, made with no `rpmbuild`.

use std::{env, path::Path};

use anyhow::Result;
use rpm::{BuildConfig, CompressionType, Dependency, FileOptions, PackageBuilder, Timestamp};

use super::packages::{DESCRIPTION, RECOMMENDS, SUMMARY, VERSION, ZSH_COMPLETIONS, list};

/// Where Fedora's zsh looks, unlike Debian's.
const ZSH_SITE_FUNCTIONS: &str = "zsh/site-functions/_evenkeel";
/// Erasing the package removes these, and what is in them. All other directories belong to other packages.
const OWN_DIRECTORIES: [&str; 2] = ["/usr/share/evenkeel", "/usr/share/doc/evenkeel"];

/// Packs the tree `usr` into `directory`, and returns the package's file name.
pub fn pack(usr: &Path, directory: &Path, time: u32) -> Result<String> {
    // In an RPM, a dash ends the version, and a tilde marks a pre-release.
    let version = VERSION.replace('-', "~");
    let arch = env::consts::ARCH;
    // The crate's compressors would change how the product's own are built, or need libclang. Version 4 of the format
    // is the one that RHEL 9 reads.
    let config = BuildConfig::v4().compression(CompressionType::None).source_date(Timestamp(time));
    let mut builder = PackageBuilder::new("evenkeel", &version, env!("CARGO_PKG_LICENSE"), arch, SUMMARY);
    builder.using_config(config).description(DESCRIPTION);
    for name in RECOMMENDS {
        builder.recommends(Dependency::any(name));
    }
    for relative in list(usr, "d")? {
        let path = installed_path(&relative);
        if OWN_DIRECTORIES.iter().any(|own| Path::new(&path).starts_with(own)) {
            builder.with_dir_entry(FileOptions::dir(path).permissions(0o755))?;
        }
    }
    for relative in list(usr, "f")? {
        let path = installed_path(&relative);
        let mut options = FileOptions::new(&path);
        // `--excludedocs` keeps the licences.
        if path.ends_with("/LICENSE") || path.ends_with("/copyright") {
            options = options.license();
        } else if path.starts_with("/usr/share/doc/") || path.starts_with("/usr/share/man/") {
            options = options.doc();
        }
        builder.with_file(usr.join(relative), options)?;
    }
    let name = format!("evenkeel-{version}-1.{arch}.rpm");
    builder.build()?.write_file(directory.join(&name))?;
    Ok(name)
}

/// `relative` is as `find .` prints it.
fn installed_path(relative: &str) -> String {
    format!("/usr{}", relative.trim_start_matches('.')).replace(ZSH_COMPLETIONS, ZSH_SITE_FUNCTIONS)
}
