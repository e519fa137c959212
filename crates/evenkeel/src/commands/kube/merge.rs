//! `evenkeel kubeconfig --merge`.

use std::{env, path::PathBuf};

use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::manifest;
use evenkeel_host::files;
use evenkeel_plan::certificates::kubeconfig;
use serde_json::Value;

use crate::{failure::Failure, output, private_file};

pub fn into(issued: &str, file: Option<PathBuf>) -> Result<(), Failure> {
    let path = file.or_else(kubectls_own).ok_or_else(|| Failure::bad_input("HOME is not set; give --merge a file"))?;
    let found = String::from_utf8(files::read_if_present(&path)?.unwrap_or_default());
    let merged = found.map_err(|_| Diagnosis::new("it is not UTF-8 text")).and_then(|found| {
        let found = Some(parse(&found)?).filter(|found| found.as_object().is_none_or(|map| !map.is_empty()));
        kubeconfig::merge(&found.unwrap_or_default(), &parse(issued)?)
    });
    let merged = merged.map_err(|why| {
        let message = format!("cannot merge into {}: {}; nothing was changed", path.display(), why.message);
        Failure::from(Diagnosis { message, ..why }).into_bad_input()
    })?;
    if let Some(directory) = path.parent().filter(|directory| !directory.as_os_str().is_empty() && !directory.exists())
    {
        files::ensure_dir(directory, 0o700)?;
    }
    private_file::write(&path, serde_saphyr::to_string(&merged).map_err(anyhow::Error::from)?.as_bytes())?;
    output::note(format_args!("The current context of {} is now {}.", path.display(), merged["current-context"]));
    Ok(())
}

fn kubectls_own() -> Option<PathBuf> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let first = env::split_paths(&listed).find(|path| !path.as_os_str().is_empty());
    first.or_else(|| Some(env::home_dir()?.join(".kube/config")))
}

/// The parser's message is left out, because it can quote a key.
fn parse(text: &str) -> Result<Value, Diagnosis> {
    manifest::values(text).map(Value::from).map_err(|_| Diagnosis::new("it is not a kubeconfig"))
}
