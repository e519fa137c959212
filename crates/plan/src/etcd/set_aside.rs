//! The copies that are kept of an etcd member's earlier data.

/// Names are `NUMBER-TIME`. The number orders them, because a clock can go back. Any other name is the operator's.
fn number(name: &str) -> Option<u64> {
    let (number, time) = name.split_once('-')?;
    let is_a_time = time.replace(|c: char| c.is_ascii_digit(), "0") == "00000000T000000Z";
    if is_a_time { number.parse().ok() } else { None }
}

/// Those of `names` that are ours, oldest first.
pub fn in_order<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
    let mut ours: Vec<_> = names.into_iter().filter(|name| number(name).is_some()).collect();
    ours.sort_by_key(|name| number(name));
    ours
}

/// `time` is in RFC 3339.
pub fn next_name<'a>(names: impl IntoIterator<Item = &'a String>, time: &str) -> String {
    let last = names.into_iter().filter_map(|name| number(name)).max().unwrap_or(0);
    format!("{}-{}", last.saturating_add(1), time.replace(['-', ':'], ""))
}

/// The copies to delete. The newest is always kept.
pub fn surplus<'a>(names: impl IntoIterator<Item = &'a String>, keep: u32) -> Vec<&'a String> {
    let mut all = in_order(names);
    all.truncate(all.len().saturating_sub(keep.max(1) as usize));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_is_known_by_its_number_and_outlasts_any_bound() {
        let names = ["9-20270101T000000Z", "10-19700101T000000Z", "2-20260101T000000Z", "notes"].map(String::from);
        assert_eq!(next_name(&names, "2026-12-25T10:00:00Z"), "11-20261225T100000Z");
        assert_eq!(surplus(&names, 2), [&names[2]]);
        assert_eq!(surplus(&names, 0), [&names[2], &names[0]]);
        assert!(surplus(&names, 3).is_empty());
    }

    #[test]
    fn an_operators_copy_is_never_surplus() {
        let names = ["1-copy", "2026-01-01", "3-20270101T000000Z.kept", "4-20270101T000000Z"].map(String::from);
        assert_eq!(in_order(&names), [&names[3]]);
    }
}
