//! Files and folders. The scheduler's tests drive the whole.

use std::fs;
use std::io::ErrorKind::InvalidData;

use super::disk::Disk;
use super::format::{self, Listing};
use super::lru::Use;
use super::name::{Chain, Kind, Name};
use crate::scheduler::Scope;

fn name(kind: Kind) -> Name {
    Chain::new(&[7; 32], Scope::default(), &[1; 64]).name(1, kind)
}

/// The expected bytes come from Python's hashlib and xxhash, by the description in docs/prompt-cache.md.
#[test]
fn a_name_and_a_file_are_as_the_format_says() {
    let (text, mut file) = (name(Kind::Page(2)).to_string(), vec![]);
    assert_eq!(
        text,
        "0707070707070707-46113394b43530707ad9f991986d4bf647e670631f39dedf6cb63631d67d94a3.page2"
    );
    format::write(&mut file, &text, b"content").unwrap();
    let header =
        [&b"surefoot prompt cache 1\n"[..], &7u64.to_le_bytes(), &0x382c_a6f6_f990_1a73_u64.to_le_bytes()];
    assert_eq!(file, [&header.concat()[..], b"content"].concat());
}

#[test]
fn only_our_own_spelling_is_a_name() {
    for kind in [Kind::Page(0), Kind::State, Kind::Tokens] {
        let text = name(kind).to_string();
        assert_eq!(Name::parse(&text), Some(name(kind)));
        let others = [
            text.to_uppercase(),
            text.replace("page", "page0") + ".bak",
            text[1..].into(),
            format!("é{text}"),
        ];
        assert!(others.iter().all(|other| Name::parse(other).is_none()));
    }
}

#[test]
fn a_file_is_refused_with_any_bit_changed_at_any_other_length_or_under_another_name() {
    let (listing, mut file) = (Listing { scope: Scope::default(), tokens: Vec::from_iter(0..64) }, vec![]);
    format::write(&mut file, "name", &listing.to_bytes()).unwrap();
    let read = |file: &[u8], name| format::read(file, name, 0..=1000).map_err(|error| error.kind());
    assert_eq!(Listing::from_bytes(&read(&file, "name").unwrap()), Some(listing));
    assert_eq!(read(&file, "other"), Err(InvalidData));
    assert_eq!(read(&[&file[..], &[0]].concat(), "name"), Err(InvalidData));
    for bit in 0..8 * file.len() {
        let mut changed = file.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(
            [&changed, &file[..bit / 8]].map(|it| read(it, "name")),
            [Err(InvalidData), Err(InvalidData)]
        );
    }
}

#[test]
fn only_blocks_and_dead_drafts_are_ever_removed() {
    let parent = tempfile::tempdir().unwrap();
    let (disk, own) = (Disk::open(parent.path(), 100).unwrap(), parent.path().join("surefoot-prompts"));
    assert!(disk.write(name(Kind::State), Use::now(0).end, &[0; 50]));
    let others = [
        parent.path().join(name(Kind::State).to_string()),
        own.join("notes.txt"),
        own.join(".surefoot-draft-1-1"),
    ];
    for path in others.iter().chain([&own.join(".surefoot-draft-2-2")]) {
        fs::write(path, [0; 200]).unwrap();
    }
    let live = fs::File::open(&others[2]).unwrap();
    live.lock().unwrap();
    Disk::open(parent.path(), 1).unwrap().scan();
    assert!(others.iter().all(|path| path.exists()));
    assert_eq!(own.read_dir().unwrap().count(), 2);
}

#[test]
fn a_folder_that_was_removed_is_made_again_and_one_that_cannot_be_is_a_miss() {
    let parent = tempfile::tempdir().unwrap();
    let (disk, own) = (Disk::open(parent.path(), 100).unwrap(), parent.path().join("surefoot-prompts"));
    let write = || disk.write(name(Kind::State), Use::now(0).end, b"state");
    fs::remove_dir(&own).unwrap();
    assert!(write() && disk.read(name(Kind::State), 5..=5).is_some());
    fs::remove_dir_all(&own).unwrap();
    fs::write(&own, "").unwrap();
    assert!(!write() && disk.read(name(Kind::State), 5..=5).is_none());
    assert!(Disk::open(parent.path(), 100).is_err());
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_what_is_stored_and_a_folder_that_exists_keeps_its_rights() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let root = tempfile::tempdir().unwrap();
    let [new, old, linked] = ["new", "old", "linked"].map(|name| root.path().join(name));
    fs::create_dir_all(old.join("surefoot-prompts")).unwrap();
    for folder in [&old, &old.join("surefoot-prompts")] {
        fs::set_permissions(folder, PermissionsExt::from_mode(0o755)).unwrap();
    }
    for (parent, rights) in [(&new, 0o700), (&old, 0o755)] {
        assert!(Disk::open(parent, 100).unwrap().write(name(Kind::State), Use::now(0).end, b"state"));
        let own = parent.join("surefoot-prompts");
        let paths = [parent.clone(), own.clone(), own.join(name(Kind::State).to_string())];
        assert_eq!(
            paths.map(|it| it.metadata().unwrap().permissions().mode() & 0o777),
            [rights, 0o700, 0o600]
        );
    }
    fs::create_dir(&linked).unwrap();
    symlink(&old, linked.join("surefoot-prompts")).unwrap();
    assert!(Disk::open(&linked, 100).is_err());
}
