//! What can happen to an etcd member.

use std::{fs, os::unix::fs::FileExt};

use evenkeel_config::Component::Etcd;

use crate::{
    harness::{Node, eventually},
    writers::Writers,
};

pub const DIRECTORY: &str = "/var/lib/evenkeel/etcd";
/// The key whose value [`alter_a_value`] changes, and the letter of which that value consists.
pub const ALTERED: (&str, &str) = ("/altered", "a");

pub fn garble_the_database(node: &Node) {
    garble(node, &format!("{DIRECTORY}/member/snap/db"), "bs=4096 seek=2 count=$(($(stat -c %s $file) / 4096 - 2))");
}

/// Within one entry. Damage to the frames around it can pass for a torn write, which etcd cuts off by itself.
pub fn garble_the_log(node: &Node) {
    let file = node.sh(&format!("ls {DIRECTORY}/member/wal/*.wal | tail -n 1"));
    let place = node.until(&format!("grep -abo -m 1 /registry/ {file} | sed -n '1s/:.*//p'"));
    garble(node, &file, &format!("bs=1 seek={place} count=8"));
}

/// As a power cut on a bad disk would: the process does not get to write over the damage.
fn garble(node: &Node, file: &str, place: &str) {
    let pid = node.pid(Etcd);
    node.sh(&format!(
        "kill -STOP {pid}; file={file}
        dd if=/dev/urandom of=$file {place} conv=notrunc status=none
        kill -KILL {pid}"
    ));
}

/// Changes one byte in the file of the running member, which notices nothing.
pub fn alter_a_value(node: &Node, writers: &Writers) {
    let (key, letter) = ALTERED;
    let mark = format!("{:016x}", fastrand::u64(..));
    let value = format!("{mark}{}", letter.repeat(8000));
    node.until(&format!("{} put {key} {value}", node.etcdctl()));
    // A page that is still being filled is written anew from memory.
    writers.await_more();
    node.until(&format!("{} get {key}", node.etcdctl_of_own_member()));
    let file = node.host.path(format!("{DIRECTORY}/member/snap/db"));
    let places = eventually("the value to reach the file", || {
        let bytes = fs::read(&file).unwrap();
        let places = bytes.windows(mark.len()).enumerate().filter(|(_, window)| *window == mark.as_bytes());
        Some(Vec::from_iter(places.map(|(at, _)| at + mark.len()))).filter(|all| !all.is_empty()).ok_or("it has not")
    });
    let file = fs::OpenOptions::new().write(true).open(file).unwrap();
    places.into_iter().for_each(|at| file.write_all_at(b"X", at as u64).unwrap());
}

pub fn delete_the_directory(node: &Node) {
    node.sh(&format!("mv {DIRECTORY} /var/lib/evenkeel-doomed && rm -rf /var/lib/evenkeel-doomed"));
}

/// etcd refuses this for a moment after a member has connected, and a leader that goes may not say that it worked.
pub fn remove_by_hand(node: &Node, id: &str) {
    let etcdctl = node.etcdctl();
    node.until(&format!(
        "{etcdctl} member remove {id} && exit; listed=$({etcdctl} member list); [[ $listed != *{id}* ]]"
    ));
}
