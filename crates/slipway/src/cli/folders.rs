//! Which files `-f` stands for.

use std::path::{Path, PathBuf};

use slipway_core::text::{list, printable};
use walkdir::{DirEntry, WalkDir};

use crate::args::Files;

/// Past this many entries a folder was probably not meant.
const MAX_ENTRIES: usize = 100_000;

#[derive(Default)]
pub struct Listing {
    pub files: Vec<PathBuf>,
    pub errors: Vec<String>,
    /// The subfolders that have such files and were not read.
    skipped: Vec<String>,
    /// Links that lead nowhere. Each may stand for a subfolder.
    dangling: Vec<String>,
}

/// A folder's entries in name order, without the hidden ones.
fn walk(folder: &Path, depth: usize) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).follow_links(true).sort_by_file_name();
    walk.into_iter().filter_entry(|entry| !is_hidden(entry.path()))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn has_spec_name(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    !is_hidden(path) && ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn holds_specs(folder: &Path) -> bool {
    let mut entries = walk(folder, usize::MAX).take(MAX_ENTRIES).flatten();
    entries.any(|entry| !entry.file_type().is_dir() && has_spec_name(entry.path()))
}

impl Listing {
    pub fn of(given: &Files) -> Listing {
        let mut listing = Listing::default();
        for path in &given.files {
            if path.is_dir() {
                listing.add_folder(path, given.recursive);
            } else {
                listing.files.push(path.clone());
            }
        }
        // A subfolder may have been named as well.
        let files = &listing.files;
        listing.skipped.retain(|folder| !files.iter().any(|file| file.starts_with(folder)));
        listing
    }

    fn add_folder(&mut self, folder: &Path, is_recursive: bool) {
        for (number, entry) in walk(folder, if is_recursive { usize::MAX } else { 1 }).enumerate() {
            if number == MAX_ENTRIES {
                self.errors.push(format!("{} holds more than {MAX_ENTRIES} files", folder.display()));
                self.files.clear();
                return;
            }
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {
                    if !is_recursive && holds_specs(entry.path()) {
                        self.skipped.push(entry.path().display().to_string());
                    }
                }
                Ok(entry) if has_spec_name(entry.path()) => self.files.push(entry.into_path()),
                Ok(_) => {}
                Err(error) => match error.path().filter(|path| !path.exists() && !has_spec_name(path)) {
                    // An editor's lock file is a hidden link that leads nowhere.
                    Some(path) if is_hidden(path) => {}
                    Some(path) => self.dangling.push(path.display().to_string()),
                    None => self.errors.push(format!("cannot read all of {}: {error}", folder.display())),
                },
            }
        }
    }

    /// A file of no bytes is what a generator that has failed leaves behind.
    pub fn blank_file(&self) -> Option<String> {
        let is_blank = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
        let path = self.files.iter().find(is_blank)?;
        Some(printable(&format!("{} is empty; remove it if that is meant", path.display())))
    }

    /// Says what the listing leaves out, if anything: a link that leads nowhere, or subfolders.
    pub fn omission(&self) -> Option<String> {
        if let Some(link) = self.dangling.first() {
            return Some(printable(&format!("the link {link} leads nowhere")));
        }
        let folders = printable(&list(&self.skipped, 5));
        (!self.skipped.is_empty())
            .then(|| format!("the files in {folders} are left out; -R reads subfolders"))
    }
}
