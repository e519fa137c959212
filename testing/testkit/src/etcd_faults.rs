//! Faults of a controller's etcd member. Unlike those of a chaos run, each fails if it finds nothing to damage.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use evenkeel_chaos::damage;
use evenkeel_lab::Host;

use crate::{etcdctl, wait::retry_script};

pub const DIRECTORY: &str = "/var/lib/evenkeel/etcd";

/// Overwrites up to `max_bytes` of the database, and kills etcd.
pub fn garble_database(host: &Host, max_bytes: u64) -> Result<()> {
    ensure!(damage::garble_database(host, max_bytes)?, "{} has no database to garble", host.name());
    Ok(())
}

/// Overwrites part of an entry in the write-ahead log, and kills etcd.
pub fn garble_log(host: &Host, timeout: Duration) -> Result<()> {
    // A new segment holds no entry at first.
    retry_script(host, &format!("grep -qa /registry/ $(ls {DIRECTORY}/member/wal/*.wal | tail -n 1)"), timeout)?;
    ensure!(damage::garble_log(host)?, "{} has no log entry to garble", host.name());
    Ok(())
}

pub fn delete_directory(host: &Host) -> Result<()> {
    ensure!(damage::delete_etcd_directory(host)?, "cannot delete etcd's directory on {}", host.name());
    Ok(())
}

/// Removes a member from etcd's member list, as an operator might. `id` is in hexadecimal.
pub fn remove_member(host: &Host, id: &str, timeout: Duration) -> Result<()> {
    let etcdctl = etcdctl::through_balancer(host)?;
    // etcd refuses this for a moment after a member has connected, and a leader that is removed may not answer.
    let script = format!(
        "{etcdctl} member remove {id} && exit
        listed=$({etcdctl} member list)
        case $listed in *{id}*) exit 1; esac"
    );
    retry_script(host, &script, timeout).map(drop)
}

/// A value that lies still in one member's database file, where it can be altered without etcd noticing.
pub struct PlantedValue {
    host: Host,
    /// The value starts with it, and no other value has it.
    mark: String,
}

impl PlantedValue {
    pub const KEY: &str = "/altered";
    /// More than a database page holds.
    const PADDING: usize = 8000;
    const LATER_KEYS: usize = 12;
    /// etcd commits to its file every 100 ms.
    const UNTIL_COMMITTED: Duration = Duration::from_secs(1);

    pub fn plant(host: &Host, timeout: Duration) -> Result<Self> {
        let planted = Self { host: host.clone(), mark: format!("{:016x}", fastrand::u64(..)) };
        let etcdctl = etcdctl::through_balancer(host)?;
        retry_script(host, &format!("{etcdctl} put {} {}", Self::KEY, planted.value()), timeout)?;
        // The page that is still being filled is rewritten from memory, so later keys must take the value's place.
        for number in 0..Self::LATER_KEYS {
            retry_script(host, &format!("{etcdctl} put /later/{number} x"), timeout)?;
        }
        // A linearizable read returns once this member has applied them all.
        retry_script(host, &format!("{} get {}", etcdctl::to_local_member(host)?, Self::KEY), timeout)?;
        thread::sleep(Self::UNTIL_COMMITTED);
        retry_script(host, &format!("grep -qa {} {DIRECTORY}/member/snap/db", planted.mark), timeout)?;
        Ok(planted)
    }

    /// As it was written.
    pub fn value(&self) -> String {
        format!("{}{}", self.mark, "a".repeat(Self::PADDING))
    }

    /// Changes one byte of it in the file of the running member.
    pub fn alter(&self) -> Result<()> {
        ensure!(damage::alter_value(&self.host, &self.mark)?, "the value is gone from {}", self.host.name());
        Ok(())
    }
}

/// The values are those of etcd's `AlarmType`.
#[derive(Clone, Copy)]
pub enum Alarm {
    NoSpace = 1,
    Corrupt = 2,
}

/// Returns a shell command for this host that raises an alarm in the name of a member. etcdctl has no such command.
pub fn alarm_command(host: &Host, alarm: Alarm, member: u64) -> Result<String> {
    host.write("/root/alarm.bin", alarm_request(alarm, member))?;
    Ok(format!(
        "curl -sS --fail --max-time 20 {} {}/etcdserverpb.Maintenance/Alarm --http2 \
         -H 'Content-Type: application/grpc' -H 'TE: trailers' --data-binary @alarm.bin -o /dev/null",
        evenkeel_chaos::etcdctl::credentials(host)?,
        etcdctl::local_url(host)
    ))
}

/// The gRPC frame of an `AlarmRequest` with the action `ACTIVATE`. The member's ID is a varint, padded to ten bytes.
fn alarm_request(alarm: Alarm, member: u64) -> Vec<u8> {
    let mut frame = vec![0, 0, 0, 0, 15, 0x08, 1, 0x18, alarm as u8, 0x10];
    for place in 0..10 {
        let continues = if place < 9 { 0x80 } else { 0 };
        frame.push(((member >> (7 * place)) as u8 & 0x7f) | continues);
    }
    frame
}
