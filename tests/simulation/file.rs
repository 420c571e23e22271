//! One simulated file: what readers see, what the disk holds, and the changes between the two.

use rand::RngExt;

use crate::Random;

const SECTOR_SIZE: usize = 512;

#[derive(Clone, Default)]
pub struct File {
    pub cached: Vec<u8>,
    /// It may have blocks beyond its end, up to here.
    pub allocated: usize,
    stored: Vec<u8>,
    unsynced: Vec<Change>,
}

#[derive(Clone)]
enum Change {
    Write { offset: usize, bytes: Vec<u8> },
    Truncate { size: usize },
}

impl File {
    /// How much of the disk it takes.
    pub fn footprint(&self) -> usize {
        self.cached.len().max(self.allocated)
    }

    pub fn write(&mut self, bytes: &[u8], offset: usize) {
        put(&mut self.cached, bytes, offset);
        self.unsynced.push(Change::Write { offset, bytes: bytes.to_vec() });
    }

    pub fn truncate(&mut self, size: usize) {
        resize(&mut self.cached, size);
        self.allocated = 0;
        self.unsynced.push(Change::Truncate { size });
    }

    pub fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            match change {
                Change::Write { offset, bytes } => put(&mut self.stored, &bytes, offset),
                Change::Truncate { size } => resize(&mut self.stored, size),
            }
        }
    }

    /// Each sector of each unsynced write reaches the disk or not, whatever became of the others.
    pub fn lose_unsynced(&mut self, random: &mut Random) {
        let survival = [0.0, 0.0, 0.5, 0.9, 1.0][random.random_range(0..5)];
        for change in self.unsynced.drain(..) {
            match change {
                Change::Write { mut offset, bytes } => {
                    let (head, rest) = bytes.split_at(bytes.len().min(SECTOR_SIZE - offset % SECTOR_SIZE));
                    for sector in [head].into_iter().chain(rest.chunks(SECTOR_SIZE)) {
                        if random.random_bool(survival) {
                            put(&mut self.stored, sector, offset);
                        }
                        offset += sector.len();
                    }
                }
                Change::Truncate { size } if random.random_bool(survival) => resize(&mut self.stored, size),
                Change::Truncate { .. } => {}
            }
        }
        self.cached.clone_from(&self.stored);
    }
}

fn put(contents: &mut Vec<u8>, bytes: &[u8], offset: usize) {
    resize(contents, contents.len().max(offset + bytes.len()));
    contents[offset..][..bytes.len()].copy_from_slice(bytes);
}

/// `Vec::resize` goes byte by byte in a debug build.
fn resize(contents: &mut Vec<u8>, size: usize) {
    contents.truncate(size);
    contents.extend_from_slice(&vec![0; size - contents.len()]);
}
