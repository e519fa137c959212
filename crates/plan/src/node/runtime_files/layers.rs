//! Which unpacked layers must be compared with their blobs. That reads all of both, so a summary decides it.

use serde::{Deserialize, Serialize};

/// A layer's regular files, summed up. A layer never changes once it is unpacked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub files: u64,
    pub bytes: u64,
    /// The sum of the times of modification, in whole seconds.
    pub modified: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LayerStep {
    /// It is sound.
    Record,
    Compare,
    /// Files are short, and only a new snapshot can replace them.
    RebuildStore,
    /// Nothing can be told until an image brings its blob, as when the power was cut during a pull.
    Wait,
}

/// `is_new` says that it was unpacked while the agent watched, so that no power cut has come in between.
pub fn next_step(recorded: Option<Summary>, found: Summary, is_new: bool, has_blob: bool) -> LayerStep {
    match recorded {
        _ if is_new || recorded == Some(found) => LayerStep::Record,
        _ if has_blob => LayerStep::Compare,
        // A virus scanner may have taken a file away, which is no reason to restart all pods.
        Some(recorded) if found.files == recorded.files && found.bytes < recorded.bytes => LayerStep::RebuildStore,
        _ => LayerStep::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::{LayerStep::*, *};

    #[test]
    fn a_layer_is_trusted_only_while_it_is_as_it_was_unpacked() {
        let whole = Summary { files: 2, bytes: 100, modified: 7 };
        let short = Summary { bytes: 40, ..whole };
        assert_eq!(next_step(None, whole, true, true), Record);
        assert_eq!(next_step(Some(whole), whole, false, false), Record);
        assert_eq!(next_step(None, whole, false, true), Compare);
        assert_eq!(next_step(Some(whole), Summary { modified: 8, ..whole }, false, true), Compare);
        assert_eq!(next_step(Some(whole), short, false, true), Compare);
        assert_eq!(next_step(Some(whole), short, false, false), RebuildStore);
        assert_eq!(next_step(Some(whole), Summary { files: 1, ..short }, false, false), Wait);
        assert_eq!(next_step(None, short, false, false), Wait);
    }
}
