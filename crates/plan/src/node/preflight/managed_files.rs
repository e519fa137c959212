//! Whether the config's tools and host files can be written where it wants them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use evenkeel_api::{membership::Role, node_state::generations::Generation};

use crate::{
    components::render::ManagedFile,
    host::{checks::Finding, facts::Disk},
};

/// The tools and host files of a node with this role.
pub fn wanted(generation: &Generation, role: Role) -> BTreeMap<PathBuf, ManagedFile> {
    let cluster = &generation.config.cluster;
    let tools = cluster.tools.install.iter().filter(|(_, tool)| role.is(tool.role));
    let tools = tools.map(|(name, _)| (cluster.tools.directory.join(name), ManagedFile::Yields));
    let hosts = [&cluster.host].into_iter().chain(generation.node().map(|node| &node.host));
    let files = hosts.flat_map(|host| &host.files).filter(|(_, file)| role.is(file.role));
    tools.chain(files.map(|(path, _)| (path.clone(), ManagedFile::Replaces))).collect()
}

/// `absent` has the disk of each wanted file that does not exist yet. One that does may need no write.
pub fn check(wanted: &BTreeMap<PathBuf, ManagedFile>, absent: &BTreeMap<PathBuf, Disk>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (path, kind) in wanted {
        let Some(disk) = absent.get(path).filter(|disk| disk.read_only) else { continue };
        let why = format!("it is on a read-only file system, {}", disk.mount_point.display());
        let finding = unwritable(path, *kind, &why);
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings
}

/// Names the setting that has chosen a path which takes no writes.
pub fn unwritable(path: &Path, kind: ManagedFile, why: &str) -> Finding {
    match kind {
        ManagedFile::Yields => Finding::failure(
            format!("tools.folder, {}, takes no tools: {why}", path.parent().unwrap_or(path).display()),
            "set tools.folder to a directory that can be written, such as /opt/bin",
        ),
        ManagedFile::Replaces => Finding::failure(
            format!("{} cannot be written: {why}", path.display()),
            "make that path writable, or move or remove its entry under host.files or host.staticPods",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_only_directory_is_named_once_and_only_for_a_file_that_it_lacks() {
        let tool = |name: &str| (Path::new("/usr/local/bin").join(name), ManagedFile::Yields);
        let wanted = BTreeMap::from([tool("helm"), tool("kubectl"), ("/usr/a.conf".into(), ManagedFile::Replaces)]);
        let on = |read_only| {
            let disk = Disk { mount_point: "/usr".into(), read_only, ..Disk::default() };
            wanted.keys().map(|path| (path.clone(), disk.clone())).collect()
        };
        assert_eq!(
            Vec::from_iter(check(&wanted, &on(true)).into_iter().map(|finding| finding.message)),
            [
                "/usr/a.conf cannot be written: it is on a read-only file system, /usr",
                "tools.folder, /usr/local/bin, takes no tools: it is on a read-only file system, /usr",
            ]
        );
        assert!(check(&wanted, &on(false)).is_empty() && check(&wanted, &BTreeMap::new()).is_empty());
    }
}
