//! Keeps compiled kernels on disk, so that only a machine's first job pays for NVRTC.
//!
//! A file is named by a hash of all that the code depends on, and holds the code's own hash and then
//! the code. One that is damaged counts as absent.

use crate::sys::Compiler;
use rsccl_core::Result;
use rsccl_os::path::from_env;
use std::io::Write;
use std::path::{Path, PathBuf};

/// It changes with the layout of the files.
const FOLDER: &str = "kernels-1";

/// rsccl's folder in the user's cache.
pub fn user_cache() -> Option<PathBuf> {
    let cache = from_env("XDG_CACHE_HOME").or_else(|| Some(from_env("HOME")?.join(".cache")));
    Some(cache?.join("rsccl"))
}

/// Without a folder, it keeps nothing.
pub struct DiskCache(pub Option<PathBuf>);

impl DiskCache {
    pub fn of_user() -> Self {
        Self(user_cache().map(|cache| cache.join(FOLDER)))
    }

    /// As [`Compiler::compile`]. A cache that cannot be written costs time, and nothing else.
    pub fn compile(
        &self,
        compiler: &dyn Compiler,
        name: &str,
        source: &str,
        capability: i32,
    ) -> Result<Vec<u8>> {
        let Some(folder) = &self.0 else { return compiler.compile(name, source, capability) };
        let key = blake3::hash(format!("{}\n{source}", compiler.identity()?).as_bytes());
        let path = folder.join(format!("{name}-sm{capability}-{}", &key.to_hex()[..32]));
        if let Some(image) = read(&path) {
            return Ok(image);
        }
        let image = compiler.compile(name, source, capability)?;
        if let Err(error) = write(folder, &path, &image) {
            tracing::info!("could not keep a compiled kernel in {}: {error}", folder.display());
        }
        Ok(image)
    }
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (hash, image) = file.split_first_chunk()?;
    (blake3::hash(image).as_bytes() == hash).then(|| image.to_vec())
}

/// Ranks that start together all write. Each file appears whole, and they are alike.
fn write(folder: &Path, path: &Path, image: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&[blake3::hash(image).as_bytes(), image].concat())?;
    Ok(draft.persist(path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    struct Counting(&'static str, AtomicUsize);

    impl Compiler for Counting {
        fn identity(&self) -> Result<String> {
            Ok(self.0.into())
        }

        fn compile(&self, _: &str, source: &str, capability: i32) -> Result<Vec<u8>> {
            self.1.fetch_add(1, Relaxed);
            Ok(format!("{source} for {capability} by {}", self.0).into())
        }
    }

    /// Whether a new process would have had to compile.
    fn compiles(folder: &Path, version: &'static str, source: &str, capability: i32) -> bool {
        let compiler = Counting(version, 0.into());
        let image = DiskCache(Some(folder.into())).compile(&compiler, "k", source, capability);
        assert_eq!(image.unwrap(), format!("{source} for {capability} by {version}").as_bytes());
        compiler.1.into_inner() > 0
    }

    #[test]
    fn code_is_kept_under_its_source_compiler_and_architecture() {
        let folder = tempfile::tempdir().unwrap();
        let cases = [("13.0", "a", 90), ("13.1", "a", 90), ("13.0", "b", 90), ("13.0", "a", 80)];
        let round = || cases.map(|(v, source, sm)| compiles(folder.path(), v, source, sm));
        assert_eq!([round(), round()], [[true; 4], [false; 4]]);
    }

    #[test]
    fn a_damaged_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let compiles = || compiles(folder.path(), "13.0", "a", 90);
        assert!(compiles());
        let path = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&[][..], &whole[..whole.len() - 1], &[&whole[..], b"x"].concat()] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!([compiles(), compiles()], [true, false]);
        }
    }

    #[test]
    fn ranks_that_start_together_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let fresh = folder.path().join("a/b");
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| compiles(&fresh, "13.0", "a", 90));
            }
        });
        assert_eq!(fresh.read_dir().unwrap().count(), 1);
        assert!(!compiles(&fresh, "13.0", "a", 90));
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_costs_time() {
        assert!(compiles(Path::new("/dev/null/cache"), "13.0", "a", 90));
    }
}
