//! Checks that the acknowledged writes are consistent with each other, and with what each etcd member holds.

use std::{collections::HashMap, time::Duration};

/// A write that the API acknowledged. Times count from the start of the load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub name: String,
    pub host: u8,
    pub revision: i64,
    pub sent: Duration,
    pub acknowledged: Duration,
}

/// What one member holds of a write.
pub struct Stored {
    pub revision: i64,
    pub value: Vec<u8>,
}

/// The text that a write's value holds. No other write's does.
pub fn mark(name: &str) -> String {
    format!("<{name}>")
}

/// One etcd cluster gives each revision once, and in the order of time. Two that both take writes soon break that.
pub fn sign_of_two_clusters(writes: &[Write]) -> Option<String> {
    let mut ordered: Vec<_> = writes.iter().collect();
    ordered.sort_by_key(|write| write.revision);
    let mut last_sent = *ordered.first()?;
    for (before, write) in ordered.iter().zip(ordered.iter().skip(1)) {
        if before.revision == write.revision {
            return Some(format!("{} and {} both got revision {}", before.name, write.name, write.revision));
        }
        if write.acknowledged < last_sent.sent {
            return Some(format!(
                "{} got revision {} after {} had got {}",
                last_sent.name, last_sent.revision, write.name, write.revision
            ));
        }
        last_sent = std::cmp::max_by_key(last_sent, write, |write| write.sent);
    }
    None
}

/// What is wrong with the writes that a member does not hold as they were acknowledged.
pub fn losses(writes: &[Write], stored: &HashMap<String, Stored>) -> Vec<String> {
    let flaw = |write: &Write| match stored.get(&write.name) {
        None => Some(format!("{} is missing", write.name)),
        Some(stored) if stored.revision != write.revision => {
            Some(format!("{} has revision {}, not {}", write.name, stored.revision, write.revision))
        }
        Some(stored) if !String::from_utf8_lossy(&stored.value).contains(&mark(&write.name)) => {
            Some(format!("{} has another value", write.name))
        }
        Some(_) => None,
    };
    writes.iter().filter_map(flaw).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(name: &str, revision: i64, sent: u64, acknowledged: u64) -> Write {
        let [sent, acknowledged] = [sent, acknowledged].map(Duration::from_secs);
        Write { name: name.into(), host: 1, revision, sent, acknowledged }
    }

    #[test]
    fn writes_that_overlap_may_take_any_order() {
        assert_eq!(sign_of_two_clusters(&[]), None);
        assert_eq!(sign_of_two_clusters(&[write("a", 7, 0, 5), write("b", 6, 1, 2), write("c", 8, 6, 7)]), None);
    }

    #[test]
    fn a_revision_that_is_given_twice_or_goes_back_shows_a_second_cluster() {
        let twice = [write("a", 7, 0, 5), write("b", 7, 1, 2)];
        assert_eq!(sign_of_two_clusters(&twice).unwrap(), "a and b both got revision 7");
        let back = [write("a", 9, 0, 1), write("slow", 8, 0, 9), write("c", 3, 2, 3)];
        assert_eq!(sign_of_two_clusters(&back).unwrap(), "c got revision 3 after a had got 9");
    }

    #[test]
    fn a_write_is_lost_if_it_is_missing_or_differs() {
        let writes = ["whole", "gone", "again", "altered"].map(|name| write(name, 5, 0, 1));
        let stored = [("whole", 5, "x<whole>x"), ("again", 6, "<again>"), ("altered", 5, "<Xltered>")];
        let stored = stored.map(|(name, revision, value)| (name.into(), Stored { revision, value: value.into() }));
        assert_eq!(
            losses(&writes, &stored.into()),
            ["gone is missing", "again has revision 6, not 5", "altered has another value"]
        );
    }
}
