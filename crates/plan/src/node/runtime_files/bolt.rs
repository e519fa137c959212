//! Reads a bbolt database that may be damaged. It checks what `bbolt check` does, and goes on past a bad page.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind, Read, Seek, SeekFrom},
};

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;
const BRANCH: u16 = 0x01;
const LEAF: u16 = 0x02;
const FREELIST: u16 = 0x10;
const NO_FREELIST: u64 = u64::MAX;
/// The size of a page's header, of each of its elements, and of a bucket's header.
const HEADER: usize = 16;
const MAX_DEPTH: usize = 100;

/// Gets each key, after the names of the buckets that it is in, and its value.
pub type Visit<'a> = dyn FnMut(&[&[u8]], &[u8]) + 'a;

/// The last transaction. While it stays the same, no page that [`read`] looks at is written.
pub fn transaction(file: &mut (impl Read + Seek)) -> io::Result<Option<u64>> {
    Ok(newest_meta(file)?.map(|meta| meta.transaction))
}

/// Visits all that can be reached, and returns the first damage. A file of an unknown version counts as sound.
pub fn read(file: &mut (impl Read + Seek), visit: &mut Visit) -> io::Result<Option<String>> {
    let Some(meta) = newest_meta(file)? else { return Ok(Some("neither of its meta pages is valid".into())) };
    if meta.version != VERSION {
        return Ok(None);
    }
    let length = file.seek(SeekFrom::End(0))?;
    let mut reader = Reader { file, length, meta, visit, reached: BTreeSet::new(), damage: None };
    reader.tree(meta.root, &[], &mut Order::default(), 0)?;
    if meta.freelist != NO_FREELIST
        && let Some(page) = reader.page(meta.freelist)?
        && reader.check_freelist(&page).is_none()
    {
        reader.note("its freelist is not valid".into());
    }
    Ok(reader.damage)
}

/// Decodes one of Go's unsigned varints, and returns what follows it too.
pub fn uvarint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let (number, rest) = bytes.split_at(length);
    Some((number.iter().rev().fold(0, |value, byte| (value << 7) | u64::from(byte & 0x7f)), rest))
}

#[derive(Clone, Copy)]
struct Meta {
    version: u32,
    page_size: u64,
    root: u64,
    freelist: u64,
    pages: u64,
    transaction: u64,
}

fn newest_meta(file: &mut (impl Read + Seek)) -> io::Result<Option<Meta>> {
    let first = meta_at(file, 0)?;
    // Without the first, the page size is unknown.
    let offsets = first.map_or_else(|| (10..=16).map(|power| 1 << power).collect(), |meta| vec![meta.page_size]);
    let mut found = Vec::from_iter(first);
    for offset in offsets {
        found.extend(meta_at(file, offset)?.filter(|meta| meta.page_size == offset));
    }
    Ok(found.into_iter().max_by_key(|meta| meta.transaction))
}

fn meta_at(file: &mut (impl Read + Seek), offset: u64) -> io::Result<Option<Meta>> {
    let parse = |bytes: Vec<u8>| {
        let meta = Meta {
            version: u32_at(&bytes, 4)?,
            page_size: u32_at(&bytes, 8)?.into(),
            root: u64_at(&bytes, 16)?,
            freelist: u64_at(&bytes, 32)?,
            pages: u64_at(&bytes, 40)?,
            transaction: u64_at(&bytes, 48)?,
        };
        let is_valid = u32_at(&bytes, 0)? == MAGIC && u64_at(&bytes, 56)? == fnv1a(bytes.get(..56)?);
        (is_valid && meta.page_size > 0).then_some(meta)
    };
    Ok(bytes_at(file, offset + HEADER as u64, 64)?.and_then(parse))
}

struct Reader<'a, 'v, F> {
    file: &'a mut F,
    length: u64,
    meta: Meta,
    visit: &'a mut Visit<'v>,
    reached: BTreeSet<u64>,
    damage: Option<String>,
}

impl<F: Read + Seek> Reader<'_, '_, F> {
    fn note(&mut self, damage: String) {
        self.damage.get_or_insert(damage);
    }

    /// The page with its overflow, unless it is damaged.
    fn page(&mut self, id: u64) -> io::Result<Option<Vec<u8>>> {
        let Meta { page_size, pages, .. } = self.meta;
        let pages_in_file = self.length / page_size;
        if id >= pages_in_file {
            self.note(format!("page {id} lies beyond the end of the file"));
            return Ok(None);
        }
        let header = bytes_at(self.file, id * page_size, HEADER as u64)?.unwrap_or_default();
        let count = u64::from(u32_at(&header, 12).unwrap_or_default()) + 1;
        let is_valid = u64_at(&header, 0) == Some(id) && id >= 2 && id + count <= pages.min(pages_in_file);
        if !is_valid || !(id..id + count).all(|id| self.reached.insert(id)) {
            self.note(format!("page {id} is not valid"));
            return Ok(None);
        }
        bytes_at(self.file, id * page_size, count * page_size)
    }

    fn tree(&mut self, id: u64, path: &[&[u8]], order: &mut Order, depth: usize) -> io::Result<()> {
        match self.page(id)? {
            Some(page) => self.node(id, &page, path, order, depth),
            None => Ok(()),
        }
    }

    /// `page` is the page `id`, or a bucket that is inline in it.
    fn node(&mut self, id: u64, page: &[u8], path: &[&[u8]], order: &mut Order, depth: usize) -> io::Result<()> {
        let Some(elements) = elements(page).filter(|_| depth < MAX_DEPTH) else {
            self.note(format!("page {id} is not valid"));
            return Ok(());
        };
        for (key, element) in elements {
            if !order.accepts(key, matches!(element, Element::Child(_))) {
                self.note(format!("the keys of page {id} are out of order"));
            }
            let inner = [path, &[key]].concat();
            match element {
                Element::Child(child) => self.tree(child, path, order, depth + 1)?,
                Element::Bucket(root) => self.tree(root, &inner, &mut Order::default(), depth + 1)?,
                Element::InlineBucket(page) => self.node(id, page, &inner, &mut Order::default(), depth + 1)?,
                Element::Value(value) => (self.visit)(&inner, value),
            }
        }
        Ok(())
    }

    /// A page that is both free and in use would be overwritten.
    fn check_freelist(&mut self, page: &[u8]) -> Option<()> {
        let (count, start) = match u16_at(page, 10)? {
            u16::MAX => (usize::try_from(u64_at(page, HEADER)?).ok()?, HEADER + 8),
            count => (count.into(), HEADER),
        };
        for index in 0..count {
            let id = u64_at(page, start + index * 8)?;
            if id < 2 || id >= self.meta.pages || !self.reached.insert(id) {
                return None;
            }
        }
        (u16_at(page, 8)? == FREELIST).then_some(())
    }
}

/// The keys of a bucket rise. That of a branch may be repeated as the first below it.
#[derive(Default)]
struct Order {
    last: Vec<u8>,
    may_repeat: bool,
}

impl Order {
    fn accepts(&mut self, key: &[u8], is_branch: bool) -> bool {
        let is_in_order = key > self.last.as_slice() || (self.may_repeat && key == self.last);
        *self = Self { last: key.into(), may_repeat: is_branch };
        is_in_order
    }
}

enum Element<'a> {
    Child(u64),
    Bucket(u64),
    InlineBucket(&'a [u8]),
    Value(&'a [u8]),
}

fn elements(page: &[u8]) -> Option<Vec<(&[u8], Element<'_>)>> {
    let kind = u16_at(page, 8).filter(|kind| [BRANCH, LEAF].contains(kind))?;
    let mut elements = Vec::new();
    for index in 1..=usize::from(u16_at(page, 10)?) {
        let element = page.get(index * HEADER..)?;
        let field = |number: usize| usize::try_from(u32_at(element, number * 4)?).ok();
        if kind == BRANCH {
            elements.push((element.get(field(0)?..)?.get(..field(1)?)?, Element::Child(u64_at(element, 8)?)));
            continue;
        }
        let (key, rest) = element.get(field(1)?..)?.split_at_checked(field(2)?)?;
        let value = rest.get(..field(3)?)?;
        let content = match field(0)? {
            0 => Element::Value(value),
            1 if u64_at(value, 0)? == 0 => Element::InlineBucket(value.get(HEADER..)?),
            1 => Element::Bucket(u64_at(value, 0)?),
            _ => return None,
        };
        elements.push((key, content));
    }
    Some(elements)
}

/// Absent if the file ends before.
fn bytes_at(file: &mut (impl Read + Seek), offset: u64, length: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; usize::try_from(length).map_err(io::Error::other)?];
    file.seek(SeekFrom::Start(offset))?;
    match file.read_exact(&mut bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => read.map(|()| Some(bytes)),
    }
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

#[cfg(test)]
pub(super) mod tests {
    use std::{collections::BTreeMap, io::Cursor};

    use proptest::prelude::*;

    use super::*;

    const PAGE: usize = 4096;

    /// A database with one page for each bucket, the root last. Spaces divide the names in a path.
    pub fn database(values: &[(&str, &[u8])]) -> Cursor<Vec<u8>> {
        let mut file = vec![0; 2 * PAGE];
        let root = add_bucket(&mut file, values);
        let pages = (file.len() / PAGE) as u64;
        for transaction in 0..2 {
            let mut meta = [MAGIC, VERSION, PAGE as u32, 0].map(u32::to_ne_bytes).concat();
            meta.extend([root, 0, NO_FREELIST, pages, transaction].map(u64::to_ne_bytes).concat());
            meta.extend(fnv1a(&meta).to_ne_bytes());
            file[transaction as usize * PAGE + HEADER..][..64].copy_from_slice(&meta);
        }
        Cursor::new(file)
    }

    fn add_bucket(file: &mut Vec<u8>, values: &[(&str, &[u8])]) -> u64 {
        let mut entries = BTreeMap::new();
        let mut buckets = BTreeMap::<_, Vec<_>>::new();
        for &(path, value) in values {
            match path.split_once(' ') {
                Some((bucket, rest)) => buckets.entry(bucket).or_default().push((rest, value)),
                None => _ = entries.insert(path, (0, value.to_vec())),
            }
        }
        for (name, values) in buckets {
            entries.insert(name, (1, [add_bucket(file, &values), 0].map(u64::to_ne_bytes).concat()));
        }
        let id = (file.len() / PAGE) as u64;
        let mut page = id.to_ne_bytes().to_vec();
        page.extend([LEAF, entries.len() as u16, 0, 0].map(u16::to_ne_bytes).concat());
        let mut data = Vec::new();
        for (index, (key, (flags, value))) in entries.iter().enumerate() {
            let position = (entries.len() - index) * HEADER + data.len();
            page.extend([*flags, position, key.len(), value.len()].map(|field| (field as u32).to_ne_bytes()).concat());
            data.extend(key.bytes().chain(value.iter().copied()));
        }
        page.extend(data);
        page.resize(PAGE, 0);
        file.extend(page);
        id
    }

    fn after(damage: impl FnOnce(&mut Vec<u8>)) -> (Option<String>, Vec<u8>) {
        let mut file = database(&[("a one", b"1"), ("a two", b"2"), ("b three", b"3")]);
        damage(file.get_mut());
        let mut values = Vec::new();
        (read(&mut file, &mut |_, value| values.extend(value)).unwrap(), values)
    }

    #[test]
    fn one_meta_page_is_enough() {
        assert_eq!(after(|_| {}), (None, b"123".into()));
        assert_eq!(after(|file| file[..PAGE].fill(0)), (None, b"123".into()));
        assert_eq!(after(|file| file[PAGE..2 * PAGE].fill(7)), (None, b"123".into()));
        assert_eq!(after(|file| file[..2 * PAGE].fill(0)).0.unwrap(), "neither of its meta pages is valid");
    }

    #[test]
    fn damage_is_named_and_the_rest_is_read() {
        assert_eq!(after(|file| file[2 * PAGE..3 * PAGE].fill(0)), (Some("page 2 is not valid".into()), b"3".into()));
        assert_eq!(after(|file| file.truncate(4 * PAGE + 9)).0.unwrap(), "page 4 lies beyond the end of the file");
        assert_eq!(after(|file| file[2 * PAGE + 3 * HEADER] = b'z').0.unwrap(), "the keys of page 2 are out of order");
    }

    #[test]
    fn numbers_are_decoded_as_go_encodes_them() {
        assert_eq!(fnv1a(b"a"), 0xaf63_dc4c_8601_ec8c);
        assert_eq!(uvarint(&[0xac, 0x02, 9]), Some((300, &[9][..])));
        assert_eq!(uvarint(&[0x80]), None);
    }

    proptest! {
        #[test]
        fn no_damage_makes_it_panic(page in 2..5_usize, offset in 0..90_usize, bytes in any::<[u8; 3]>()) {
            let (damage, values) = after(|file| file[page * PAGE + offset..][..3].copy_from_slice(&bytes));
            prop_assert!(offset >= 8 || damage.is_some() || values == b"123");
        }
    }
}
