//! Numbers the chains or sets, so that equal ones exist once, and for as long as something uses them.

use std::{collections::BTreeMap, sync::Arc};

pub(super) struct Shared<K> {
    numbers: BTreeMap<Arc<K>, u64>,
    users: BTreeMap<u64, (Arc<K>, usize)>,
    last_number: u64,
}

impl<K> Default for Shared<K> {
    fn default() -> Self {
        Self { numbers: BTreeMap::new(), users: BTreeMap::new(), last_number: 0 }
    }
}

impl<K: Ord> Shared<K> {
    /// The number of an existing one, which now has one more user.
    pub fn share(&mut self, key: &K) -> Option<u64> {
        let number = *self.numbers.get(key)?;
        self.users.get_mut(&number)?.1 += 1;
        Some(number)
    }

    /// The number of a new one, which has one user.
    pub fn insert(&mut self, key: K) -> u64 {
        let key = Arc::new(key);
        self.last_number += 1;
        self.numbers.insert(key.clone(), self.last_number);
        self.users.insert(self.last_number, (key, 1));
        self.last_number
    }

    /// Takes one user away. Returns the key if that was the last.
    pub fn release(&mut self, number: u64) -> Option<Arc<K>> {
        let (_, users) = self.users.get_mut(&number)?;
        *users -= 1;
        if *users > 0 {
            return None;
        }
        let (key, _) = self.users.remove(&number)?;
        self.numbers.remove(&key);
        Some(key)
    }

    /// In the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&K, u64)> {
        self.numbers.iter().map(|(key, number)| (key.as_ref(), *number))
    }
}
