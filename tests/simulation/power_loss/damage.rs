//! A changed byte is reported or does no harm, and a repair costs only the record that it was in.

use std::collections::BTreeSet;

use shardmq::internals::{
    catalog::Catalog,
    store::{self, Disk},
};

use super::{audit, message::Number, model::Contents, paging, simulation::Simulation};
use crate::disk::SimulatedDisk;

#[test]
fn flipped_byte_is_reported_or_harmless_and_repair_keeps_the_rest() {
    let (mut journals_repaired, mut segments_repaired) = (0, 0);
    for seed in 0..2 {
        let mut simulation = Simulation::new(seed, None);
        simulation.run_and_stop(60);
        let intact = audit::contents(&simulation.disk, &simulation.catalog).unwrap();
        for path in simulation.disk.sizes().keys().filter(|path| !path.starts_with("spill/")) {
            let bytes = simulation.disk.contents(path);
            let repairs = offsets_to_flip(&bytes)
                .filter(|&at| flip(&simulation.disk, &simulation.catalog, path, at, &intact))
                .count();
            if path.ends_with(".journal") {
                journals_repaired += repairs;
            } else {
                segments_repaired += repairs;
            }
        }
    }
    assert!(journals_repaired > 0 && segments_repaired > 0, "{journals_repaired} and {segments_repaired} repairs");
}

#[test]
fn flipped_byte_in_a_pack_costs_one_message_at_most() {
    let (disk, catalog) = paging::folder_with_packs(0);
    let intact = audit::contents(&disk, &catalog).unwrap();
    let path = pack_in(&disk);
    for offset in (0..disk.contents(&path).len()).step_by(5) {
        assert!(flip(&disk, &catalog, &path, offset, &intact), "{path} at {offset}: the damage went unnoticed");
    }
}

#[test]
fn pack_that_overlaps_another_is_reported_and_repaired() {
    let ((disk, catalog), (other, _)) = (paging::folder_with_packs(0), paging::folder_with_packs(7));
    let intact = audit::contents(&disk, &catalog).unwrap();
    let path = pack_in(&other);
    disk.create(&path).and_then(|file| file.write_all_at(&other.contents(&path), 0)).unwrap();
    assert!(audit::contents(&disk, &catalog).is_err_and(|error| error.is_damage()));
    repair_only(&disk, &path);
    assert_eq!(copies(&audit::contents(&disk, &catalog).unwrap()), copies(&intact));
}

#[test]
fn cut_pack_is_said_to_have_lost_messages_that_cannot_be_named() {
    let (disk, _) = paging::folder_with_packs(0);
    let path = pack_in(&disk);
    let size = disk.contents(&path).len() as u64;
    for (kept, has_unnamed_losses) in [(size - 1, false), (size / 2, true)] {
        disk.open(&path).and_then(|file| file.truncate(kept)).unwrap();
        assert_eq!(store::check(&disk).unwrap().damaged[0].has_unnamed_losses, has_unnamed_losses);
    }
}

fn pack_in(disk: &SimulatedDisk) -> String {
    disk.sizes().into_keys().find(|path| path.ends_with(".pack")).expect("there is a pack")
}

#[test]
fn file_that_is_removed_or_cut_after_any_ending_is_reported_or_harmless() {
    let mut reported = 0;
    for seed in 0..12 {
        let mut simulation = Simulation::new(seed, None);
        if seed % 3 == 0 {
            simulation.run_and_stop(200);
        } else {
            simulation.run_and_kill(200);
        }
        let intact = copies(&audit::contents(&simulation.disk, &simulation.catalog).unwrap());
        for (path, size) in simulation.disk.sizes() {
            for kept in [None, Some(0), Some(size as u64 / 2)] {
                let (disk, place) = (simulation.disk.copy(), format!("seed {seed}: {path} cut to {kept:?}"));
                match kept {
                    None => disk.remove(&path).unwrap(),
                    Some(size) => disk.open(&path).and_then(|file| file.truncate(size)).unwrap(),
                }
                match audit::contents(&disk, &simulation.catalog) {
                    Ok(found) => assert!(copies(&found).is_superset(&intact), "{place}: a silent loss"),
                    Err(error) => {
                        assert!(error.is_damage() && error.to_string().contains(&path), "{place}: {error}");
                        repair_only(&disk, &path);
                        audit::contents(&disk, &simulation.catalog).expect(&place);
                        reported += 1;
                    }
                }
            }
        }
    }
    assert!(reported > 0);
}

fn repair_only(disk: &SimulatedDisk, path: &str) {
    let findings = store::check(disk).unwrap();
    let damaged = findings.damaged.iter().map(|damage| &damage.path);
    assert_eq!(Vec::from_iter(damaged.chain(&findings.missing)), [path]);
    store::give_up_missing_files(disk).unwrap();
    for damage in &findings.damaged {
        store::repair(disk, damage).unwrap();
    }
}

/// Both ends in full, where the headers and the last mark are, and a sample of the rest.
fn offsets_to_flip(bytes: &[u8]) -> impl Iterator<Item = usize> {
    (0..bytes.len()).filter(|&at| at < 32 || at + 32 >= bytes.len() || at % if bytes[at] == 0 { 211 } else { 23 } == 0)
}

/// Gives whether that needed a repair.
fn flip(original: &SimulatedDisk, catalog: &Catalog, path: &str, offset: usize, intact: &Contents) -> bool {
    let (disk, place) = (original.copy(), format!("{path} at {offset}"));
    let flipped = disk.contents(path)[offset] ^ 1 << (offset % 8);
    disk.open(path).and_then(|file| file.write_all_at(&[flipped], offset as u64)).unwrap();

    let damaged = store::check(&disk).unwrap().damaged;
    match audit::contents(&disk, catalog) {
        Ok(found) => {
            assert_eq!(&found, intact, "{place}");
            return false;
        }
        Err(error) => assert!(error.is_damage() && error.to_string().contains(path), "{place}: {error}"),
    }
    let [damage] = &damaged[..] else { panic!("{place}: check finds {} damaged files", damaged.len()) };
    assert!(damage.path == path && damage.bytes.iter().any(|bytes| bytes.contains(&(offset as u64))), "{place}");

    let before = disk.contents(path);
    assert!(disk.contents(&store::repair(&disk, damage).unwrap()) == before, "{place}: the file is set aside");
    assert!(store::check(&disk).unwrap().damaged.is_empty(), "{place}");
    // One record may hold the body for several queues. A lost settlement brings messages back, which is allowed.
    let kept = copies(&audit::contents(&disk, catalog).unwrap());
    let lost: BTreeSet<_> = copies(intact).difference(&kept).map(|(_, number)| *number).collect();
    assert!(lost.len() <= 1, "{place}: the repair lost {lost:?}");
    true
}

fn copies(contents: &Contents) -> BTreeSet<(u64, Number)> {
    contents.iter().flat_map(|(&queue, messages)| messages.iter().map(move |&(number, _)| (queue, number))).collect()
}
