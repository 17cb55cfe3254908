//! Compiled kernels on disk, shared by threads and processes. A cache that fails only costs time.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

#[derive(Clone)]
pub struct Cache(Option<PathBuf>);

impl Cache {
    pub fn locate() -> Self {
        let chosen = std::env::var_os("KERNPROOF_CACHE").map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("kernproof")));
        Self(folder.map(|folder| folder.join("cuda")))
    }

    /// Waits for whoever is making the same entry.
    pub fn read_or_make(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if let Some(code) = self.read(name) {
            return Ok(code);
        }
        let _held = self.lock_file(name).filter(|file| file.lock().is_ok());
        if let Some(code) = self.read(name) {
            return Ok(code);
        }
        make().inspect(|code| drop(self.write(name, code)))
    }

    pub fn is_wanting(&self, name: &str) -> bool {
        self.read(name).is_none()
            && self.lock_file(name).is_some_and(|file| file.try_lock().is_ok())
    }

    fn lock_file(&self, name: &str) -> Option<File> {
        let folder = self.0.as_ref()?.join("locks");
        std::fs::create_dir_all(&folder).ok()?;
        File::create(folder.join(name)).ok()
    }

    /// A file ends with the hash of its code, so a damaged one is compiled again instead of blamed.
    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let file = std::fs::read(self.0.as_ref()?.join(name)).ok()?;
        let (code, hash) = file.split_last_chunk()?;
        (xxh3_128(code).to_le_bytes() == *hash).then(|| code.to_vec())
    }

    fn write(&self, name: &str, code: &[u8]) -> Result<()> {
        let folder = self.0.as_ref().context("no cache folder")?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[code, &xxh3_128(code).to_le_bytes()].concat())?;
        file.persist(folder.join(name))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn an_entry_is_made_once_until_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().join("new")));
        let made = AtomicUsize::new(0);
        let get = || {
            let code = cache.read_or_make("a", || {
                assert!(!cache.is_wanting("a"));
                std::thread::sleep(std::time::Duration::from_millis(20));
                made.fetch_add(1, Ordering::Relaxed);
                Ok(vec![1, 2])
            });
            assert_eq!(code.unwrap(), [1, 2]);
        };
        assert!(cache.is_wanting("a"));
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(get))));
        assert_eq!((made.load(Ordering::Relaxed), cache.is_wanting("a")), (1, false));

        std::fs::write(folder.path().join("new/a"), [0; 18]).unwrap();
        get();
        assert_eq!(made.load(Ordering::Relaxed), 2);
    }

    #[test]
    fn without_a_folder_nothing_is_worth_making_ahead() {
        assert!(!Cache(None).is_wanting("a"));
        assert_eq!(Cache(None).read_or_make("a", || Ok(vec![3])).unwrap(), [3]);
    }
}
